"""A Django project with no files."""

import django
from django.conf import settings
from sqlalchemy import make_url

import dostavka.django


def set_up(database_url: str, name: str, **options):
    """Return the project's service."""
    url = make_url(database_url)
    settings.configure(
        INSTALLED_APPS=["dostavka.django"],
        DATABASES={
            "default": {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": url.database,
                "USER": url.username,
                "PASSWORD": url.password,
                "HOST": url.host,
                "PORT": url.port,
            }
        },
        DOSTAVKA={"NAME": name} | {option.upper(): value for option, value in options.items()},
    )
    django.setup()
    return dostavka.django.service
