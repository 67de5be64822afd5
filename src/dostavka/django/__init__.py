"""The Django app. `from dostavka.django import service` gives the service that `settings.DOSTAVKA` describes."""

from typing import TYPE_CHECKING

from dostavka.errors import require
from dostavka.service import Service

require("django", "django")

if TYPE_CHECKING:
    service: Service


def __getattr__(name: str) -> Service:
    if name != "service":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import django
    from django.apps import apps

    from dostavka.django.settings import the_service

    if not apps.ready and not apps.loading:  # as under `dostavka run dostavka.django:service`
        django.setup()
    return the_service()
