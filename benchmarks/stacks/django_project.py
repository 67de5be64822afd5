"""Dostavka with Django handlers, in a project of one file. The job's `handler` option chooses one."""

import time

from django.core.management import call_command
from django.db import models

from benchmarks import tally
from dostavka import Context

from . import django_settings
from .common import WAIT, OrderChanged, consumer_settings, engine, fill, job, publish, relay, run, sender

__all__ = ["consumer", "engine", "fill", "prepare", "publish", "relay"]

receiver = django_settings.set_up(job.consumer_url, "consumer", **consumer_settings)


class Change(models.Model):
    id = models.BigAutoField(primary_key=True)
    key = models.TextField()
    number = models.IntegerField()

    class Meta:
        app_label = "benchmarks"
        db_table = "changes"


class Tally(models.Model):
    key = models.TextField(primary_key=True)
    seen = models.IntegerField()
    first_number = models.IntegerField()
    last_number = models.IntegerField()
    total = models.BigIntegerField()
    disorder = models.IntegerField()

    class Meta:
        app_label = "benchmarks"
        db_table = "tally"


def orm(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    Change.objects.create(key=event.key, number=event.number)


def orm_update(event: OrderChanged, ctx: Context) -> None:
    if WAIT:
        time.sleep(WAIT)
    row, _ = Tally.objects.get_or_create(key=event.key, defaults=tally.empty_row(event.number))
    tally.count(row, event.number)
    row.save()


handler = {"orm": orm, "orm-update": orm_update}[job.options.get("handler", "orm")]
receiver.on(OrderChanged)(handler)


def prepare():
    sender.setup()
    call_command("migrate", verbosity=0)
    receiver.setup()


def consumer():
    run(f"{__name__}:receiver", "handlers")
