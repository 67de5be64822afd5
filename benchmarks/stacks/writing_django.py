"""Business transactions on Django. The job's `event` option is as in `writing_sqlalchemy`."""

from django.core.management import call_command
from django.db import connection, models, transaction

from benchmarks.job import Job

from . import django_settings, plain_outbox
from .models import OrderChanged

job = Job.current()
how = job.options["event"]
service = django_settings.set_up(job.producer_url, "producer", broker=job.broker_url, namespace=job.namespace)

from dostavka.django.models import RecordsEvents  # noqa: E402


class Order(RecordsEvents if how == "hook" else models.Model):
    id = models.BigAutoField(primary_key=True)
    key = models.TextField()
    number = models.IntegerField()
    note = models.TextField()

    class Meta:
        app_label = "benchmarks"
        db_table = "orders"


def transact(key, number):
    order = Order(key=key, number=number, note=job.note)
    with transaction.atomic():
        if how == "hook":
            order.record(OrderChanged(key=key, number=number, note=job.note))
        order.save()
        if how == "publish":
            service.publish(connection, OrderChanged(key=key, number=number, note=job.note))
        elif how == "insert":
            with connection.cursor() as cursor:
                cursor.execute("INSERT INTO outbox (body) VALUES (%s)", [plain_outbox.encode(key, number)])


def prepare():
    plain_outbox.create_tables()
    call_command("migrate", verbosity=0)


def fill():
    pass
