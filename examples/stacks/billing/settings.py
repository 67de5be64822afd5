import os
import secrets

import pymysql
from sqlalchemy import make_url

pymysql.install_as_MySQLdb()
_url = make_url(os.environ["BILLING_DATABASE_URL"])

SECRET_KEY = secrets.token_hex()  # the example signs nothing
ALLOWED_HOSTS = ["127.0.0.1", "localhost"]
ROOT_URLCONF = "examples.stacks.billing.urls"
INSTALLED_APPS = ["dostavka.django", "examples.stacks.billing"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.mysql",
        "NAME": _url.database,
        "USER": _url.username,
        "PASSWORD": _url.password,
        "HOST": _url.host,
        "PORT": _url.port,
    }
}
DOSTAVKA = {
    "NAME": "billing",
    "BROKER": os.environ["BROKER_URL"],
    "NAMESPACE": os.environ.get("DEMO_NAMESPACE", "delivery"),
    "PUBLISHES": ["examples.stacks.contracts.InvoiceChanged", "examples.stacks.contracts.ShipOrder"],
}
