"""A bulk operation or a cascade writes the messages of the instances that it touches, or is refused."""

import pytest
from django.contrib.admin import AdminSite, ModelAdmin
from django.db import connections, models, transaction
from django.db.models.signals import post_delete, post_save, pre_delete
from django.views.decorators.debug import sensitive_variables

from dostavka.django.models import RecordsEvents, skipping_events
from dostavka.errors import TransactionError
from tests.with_django.models import Account, Savings
from tests.world import Rollback, Step


class Shelf(models.Model):
    pass


class Book(RecordsEvents):
    """Its overrides record nothing."""

    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True)
    objects = models.QuerySet.as_manager()

    def save(self, **options):
        super().save(**options)

    def delete(self):
        return super().delete()


def announce_removal(loan):
    loan.record(Step(key="loan", n=loan.pk))


class Loan(RecordsEvents):
    """Its `delete` records, behind a decorator, a method and a function."""

    shelf = models.ForeignKey(Shelf, models.CASCADE, null=True)

    def delete(self, by_query=False):
        self.close()
        return Loan.objects.filter(pk=self.pk).delete() if by_query else super().delete()

    @sensitive_variables()
    def close(self):
        announce_removal(self)


class LongLoan(Loan):
    pass


@pytest.fixture(autouse=True)
def tables(alias):
    with connections[alias].schema_editor() as editor:
        for model in (Shelf, Book, Loan, LongLoan):
            editor.create_model(model)


@pytest.fixture
def connect(world):
    def until_the_test_ends(signal, receiver, model):
        signal.connect(receiver, model)
        world.cleanup.callback(signal.disconnect, receiver, model)

    return until_the_test_ends


def delete_selected(queryset):
    ModelAdmin(queryset.model, AdminSite()).delete_queryset(None, queryset)


def test_bulk_writes_that_would_drop_messages_are_refused(outbox, connect):
    account = Account(pk=1, name="a").note(1)
    with pytest.raises(TransactionError, match="bulk_create would drop the messages that this Account has"):
        Account.objects.bulk_create([Account(name="plain"), account])
    assert not Account.objects.exists()
    with skipping_events():
        Account.objects.bulk_create([account])
    with pytest.raises(TransactionError, match="bulk_update would drop"):
        Account.objects.bulk_update([account], ["name"])
    account.save()
    Account.objects.bulk_update([account], ["name"])
    assert outbox() == [1]

    with pytest.raises(TransactionError, match=r"Savings\.save records"):
        Savings.objects.bulk_update([Savings(pk=1)], ["name"])
    Book.objects.bulk_create([Book()])
    connect(post_save, lambda instance, **_: instance.record(Step(key="book", n=0)), Book)
    with pytest.raises(TransactionError, match="a receiver of Book's save signals"):
        Book.objects.bulk_create([Book()])


def test_every_kind_of_delete_writes_what_receivers_and_loaded_instances_record(alias, outbox, connect):
    connect(pre_delete, lambda instance, **_: instance.record(Step(key="book", n=instance.pk)), Book)
    connect(post_delete, lambda instance, **_: instance.record(Step(key="book", n=-instance.pk)), Book)
    shelf = Shelf.objects.create()
    Book.objects.bulk_create([Book(pk=1), Book(pk=2), Book(pk=3, shelf=shelf), Book(pk=4)])

    with pytest.raises(Rollback), transaction.atomic(alias):
        Book.objects.all().delete()
        raise Rollback
    loaded = Book.objects.filter(pk=1)
    for book in loaded:
        book.record(Step(key="book", n=100))
    loaded.delete()
    delete_selected(Book.objects.filter(pk=2))
    shelf.delete()
    Book.objects.get().delete()

    assert outbox() == [100, 1, -1, 2, -2, 3, -3, 4, -4]


def test_a_delete_that_would_skip_an_override_that_records_is_refused(outbox):
    shelf = Shelf.objects.create(pk=1)
    loans = [Loan.objects.create(pk=n, shelf=shelf) for n in (1, 2)]
    long_loans = [LongLoan.objects.create(pk=n) for n in (3, 4)]
    for delete in (Loan.objects.all().delete, shelf.delete, lambda: delete_selected(LongLoan.objects.all())):
        with pytest.raises(TransactionError, match=r"Loan\.delete records"):
            delete()
    assert Loan.objects.count() == 4

    loans[0].delete()
    loans[1].delete(by_query=True)
    long_loans[0].delete()
    Loan.objects.get(pk=4).delete()
    Loan.objects.create(pk=5, shelf=shelf)
    with skipping_events():
        shelf.delete()
    assert outbox() == [1, 2, 3, 4]
    assert not Loan.objects.exists()
