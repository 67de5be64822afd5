from django.db import models

from tests.with_django.stack import configure
from tests.world import Step

configure()

from dostavka.django.models import RecordsEvents  # noqa: E402


class Account(RecordsEvents):
    name = models.CharField(max_length=20, unique=True)

    def note(self, n):
        self.record(Step(key=self.name, n=n))
        return self


class Savings(Account):
    def save(self, **options):
        super().save(**options)
        self.note(self.pk + 100)


class Entry(models.Model):
    account = models.ForeignKey(Account, models.CASCADE)


class Pinned(RecordsEvents):
    name = models.CharField(max_length=20)
    note = Account.note

    def save(self):
        super().save(using=self.alias)

    def delete(self):
        super().delete(using=self.alias)
