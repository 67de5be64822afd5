from django.apps import AppConfig
from django.db.models.signals import post_migrate
from django.utils.module_loading import autodiscover_modules

from dostavka.django.operations import create_tables_without_migrations
from dostavka.django.settings import the_service


class DostavkaConfig(AppConfig):
    name = "dostavka.django"
    label = "dostavka"

    def ready(self) -> None:
        the_service()
        autodiscover_modules("handlers")
        post_migrate.connect(create_tables_without_migrations, sender=self)
