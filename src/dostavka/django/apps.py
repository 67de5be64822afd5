from django.apps import AppConfig
from django.utils.module_loading import autodiscover_modules

from dostavka.django.settings import the_service


class DostavkaConfig(AppConfig):
    name = "dostavka.django"
    label = "dostavka"

    def ready(self) -> None:
        the_service()
        autodiscover_modules("handlers")
