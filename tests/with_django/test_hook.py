"""Publishing and recording in Django's transactions."""

import contextlib
import inspect
import pickle

import pytest
from asgiref.sync import async_to_sync
from django.db import IntegrityError, connections, router, transaction
from django.db.models.signals import post_save

from dostavka.errors import ConfigurationError, SchemaError, TransactionError
from tests.with_django.models import Account, Entry, Pinned, Savings
from tests.world import Rollback, Step


@contextlib.contextmanager
def undone(alias):
    with pytest.raises(Rollback), transaction.atomic(alias):
        yield
        raise Rollback


def test_publishing_needs_an_atomic_block_on_the_services_alias(world, service, alias, outbox):
    event, other = Step(key="a", n=1), world.service("other").database.alias
    with pytest.raises(TransactionError, match="no atomic block"):
        service.publish(connections[alias], event)
    with transaction.atomic(other):
        with pytest.raises(TransactionError, match="no atomic block"):
            service.publish(alias, event)
        with pytest.raises(TransactionError, match=f"outbox is on '{alias}'"):
            service.publish(connections[other], event)
    with transaction.atomic(alias):
        with pytest.raises(TransactionError, match=r"pass django\.db\.connection"):
            service.publish(Account(), event)
        service.publish(alias, event)
    assert outbox() == [1]


def test_the_relay_is_woken_once_the_commit_shows(service, alias, outbox, monkeypatch):
    seen = []
    monkeypatch.setattr(service, "wake_relay", lambda: seen.append(outbox()))
    with transaction.atomic(alias):
        Account(name="a").note(1).save()
        service.publish(alias, Step(key="a", n=2))
    assert seen == [[1, 2]]


def test_publishing_alone_replaces_no_method_of_the_connection(service, alias, outbox, monkeypatch):
    seen = []
    monkeypatch.setattr(service, "wake_relay", lambda: seen.append(outbox()))
    with transaction.atomic(alias):
        with undone(alias):
            service.publish(alias, Step(key="a", n=0))
        service.publish(alias, Step(key="a", n=1))
    assert seen == [[1]]
    wrapper = connections[alias]
    assert [name for name in vars(wrapper) if inspect.isfunction(getattr(type(wrapper), name, None))] == []


def test_the_relay_is_woken_by_a_commit_made_by_hand(service, alias, outbox, monkeypatch):
    seen = []
    monkeypatch.setattr(service, "wake_relay", lambda: seen.append(outbox()))
    transaction.set_autocommit(False, alias)
    with transaction.atomic(alias):
        service.publish(alias, Step(key="a", n=1))
    assert seen == []
    transaction.commit(alias)
    assert seen == [[1]]


def test_a_save_whose_message_cannot_be_written_is_undone(world, service, alias):
    world.query(service, "DROP TABLE dostavka_outbox")
    with pytest.raises(SchemaError, match=r"manage\.py migrate"):
        Account(name="alone").note(1).save()
    with transaction.atomic(alias), contextlib.suppress(SchemaError):
        Account(name="hidden").note(1).save()
    assert not Account.objects.exists()


def test_each_way_of_saving_and_deleting_writes_once(service, outbox):
    account = Account(name="a").note(1).note(2)
    account.save()
    account.save()
    account.note(3).save(update_fields=[])
    pickle.loads(pickle.dumps(account.note(4))).save()
    account = Account.objects.get()
    async_to_sync(account.note(5).asave)()
    account.note(6).delete()
    savings = Savings.objects.create(name="b")
    assert outbox() == [1, 2, 3, 4, 5, 6, savings.pk + 100]
    assert Account.save.alters_data and Savings.delete.alters_data


def test_a_signal_may_record_and_its_messages_follow_the_instances_own(service, alias, outbox):
    def saved(instance, **_):
        service.publish(alias, Step(key="a", n=2))
        instance.note(3)

    post_save.connect(saved, Account)
    try:
        Account(name="a").note(1).save()
    finally:
        post_save.disconnect(saved, Account)
    assert outbox() == [1, 2, 3]


def test_a_rollback_gives_the_messages_back_to_the_instance(service, alias, outbox):
    Account.objects.create(name="taken")
    account = Account(name="taken").note(1)
    with pytest.raises(IntegrityError):
        account.save()
    account.name = "a"
    with undone(alias):
        account.save()
    assert outbox() == []
    with transaction.atomic(alias):
        account.save()
        with undone(alias):
            account.note(2).save()
        point = transaction.savepoint(alias)
        account.note(3).save()
        transaction.savepoint_rollback(point, alias)
        account.save()
    account.save()
    assert outbox() == [1, 2, 3]


def test_a_retry_that_records_again_repeats_nothing(service, alias, outbox):
    account = Account.objects.create(name="a")
    with undone(alias):
        account.note(1).note(1).save()
        account.note(2)
    account.note(1).note(1).note(2).save()
    with undone(alias):
        account.note(-1).save()
    account.refresh_from_db()
    account.note(3).save()
    assert outbox() == [1, 1, 2, 3]


def test_a_commit_counts_whatever_its_callbacks_do_and_a_failed_one_does_not(service, alias, outbox):
    account = Account(name="a")
    with pytest.raises(ZeroDivisionError), transaction.atomic(alias):
        transaction.on_commit(lambda: 1 / 0, alias)
        account.note(1).save()
    with pytest.raises(IntegrityError), transaction.atomic(alias):
        account.note(2).save()
        Entry.objects.create(account_id=999)
    with transaction.atomic(alias), contextlib.suppress(Exception), connections[alias].cursor() as cursor:
        account.save()
        cursor.execute("SELECT * FROM nowhere")  # PostgreSQL now answers COMMIT with a rollback
    account.save()
    assert outbox() == [1, 2]


def test_a_save_on_an_alias_without_a_service_is_refused(world, service):
    refused = pytest.raises(ConfigurationError, match="no service is declared")
    with world.stack.database(world.url("bank")) as elsewhere, refused:
        Account(name="a").note(1).save(using=elsewhere.alias)
    assert not Account.objects.exists()


def test_a_model_that_chooses_its_own_alias_is_saved_in_one_transaction(
    world, alias, outbox, new_database, monkeypatch
):
    with world.stack.database(new_database("sqlite")) as routed:
        monkeypatch.setattr(router.routers[0], "db_for_write", lambda *_, **__: routed.alias)
        pinned = Pinned(name="a").note(1)
        pinned.alias = alias
        pinned.save()
        pinned.note(2).delete()
    assert outbox() == [1, 2]


def test_a_recorded_message_has_its_headers(world, service):
    account = Account(name="a")
    account.record(Step(key="a", n=1), headers={"tenant": "acme"})
    account.save()
    assert world.query(service, "SELECT headers FROM dostavka_outbox") == [('{"tenant":"acme"}',)]
