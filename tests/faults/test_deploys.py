"""Old and new code that run `setup` and start in any order."""

import pytest

from dostavka import Command, operations, topology
from dostavka.handling import dispatcher
from tests.faults.checks import drained
from tests.waiting import until
from tests.world import Other, Step, record


@pytest.fixture(params=["rabbitmq", "database"])
def world(request, new_world, monkeypatch):
    monkeypatch.setattr(dispatcher, "_SWEEP", 0.2)
    return new_world(request.getfixturevalue("rabbitmq") if request.param == "rabbitmq" else None)


def mixed(count, start=0):
    return [(Step if n % 2 else Other)(key="a", n=n) for n in range(start, start + count)]


def bound(world, service):
    rows = world.query(service, "SELECT subscription, route FROM dostavka_bindings")
    return {(name.rpartition(".")[2], route.rpartition(".")[2]) for name, route in rows}


@pytest.mark.parametrize("old_code", ["lacks a handler", "has no handlers"])
def test_an_old_setup_after_the_new_one_loses_and_reorders_nothing(world, old_code):
    shop, new = world.service("shop"), world.subscriber("catalog", Step, Other)
    world.start(world.subscriber("audit", Step, Other), shop, new)  # with audit, nothing waits as unrouted

    (world.subscriber() if old_code == "lacks a handler" else world.service("catalog")).setup()
    world.publish(shop, *mixed(20))

    world.expect(new, {"a": list(range(20))}, timeout=15)


@pytest.mark.parametrize("then", ["nothing", "an old process restarts"])
def test_a_dropped_handlers_messages_hold_no_key_and_wait_for_a_rollback(world, then):
    shop, old, new = world.service("shop"), world.subscriber("catalog", Step, Other), world.subscriber()
    old.setup()
    world.start(shop)
    world.publish(shop, *mixed(20))
    drained(world, shop, "outbox")
    new.setup()
    if then != "nothing":
        operations.pause(old)
        old.start().stop()
        operations.resume(old)

    with new.start():
        world.publish(shop, *mixed(20, start=20))
        world.expect(new, {"a": list(range(1, 40, 2))}, timeout=15)
        world.wait_dead(new, 20)

    world.start(old)
    world.expect(old, {"a": [*range(1, 40, 2), *range(0, 40, 2)]})


def test_an_old_setup_after_a_handler_was_dropped_blocks_no_key(world):
    shop, old, new = world.service("shop"), world.subscriber("catalog", Step, Other), world.subscriber()
    old.setup()
    world.start(shop, new)

    old.setup()
    world.publish(shop, *mixed(20))

    world.expect(new, {"a": list(range(1, 20, 2))}, timeout=15)
    world.wait_dead(new, 10)


def test_an_old_setup_after_the_binding_has_expired_blocks_no_key(world):
    shop, old, new = world.service("shop"), world.subscriber("catalog", Step, Other), world.subscriber()
    old.setup()
    new.setup()
    world.query(new, "UPDATE dostavka_retiring SET handled_at = handled_at - 8 * 86400")
    assert topology.setup(new).removed
    world.start(shop, new)

    old.setup()
    world.publish(shop, *mixed(20))

    world.expect(new, {"a": list(range(1, 20, 2))}, timeout=15)
    world.wait_dead(new, 10)


def test_a_binding_that_setup_wants_again_never_expires_until_it_is_marked_again(world):
    old, new = world.subscriber("catalog", Step, Other), world.subscriber()
    for service in (old, new, old):
        service.setup()
    world.query(new, "UPDATE dostavka_retiring SET handled_at = handled_at - 8 * 86400")

    assert topology.setup(old).retiring == []
    changes = topology.setup(new)

    assert ([one.routing_key for one in changes.retiring], changes.removed) == (["test.other"], [])


def test_a_retiring_type_keeps_its_order_while_any_process_handles_it(world):
    shop, old, new = world.service("shop"), world.subscriber("catalog", Step, Other), world.subscriber()
    world.start(shop, old)
    world.start(new)

    world.publish(shop, *[type(event)(key=key, n=event.n) for event in mixed(4) for key in "abcdefgh"])

    world.expect(new, {key: [0, 1, 2, 3] for key in "abcdefgh"})


def test_a_retiring_binding_goes_only_when_nothing_has_handled_it_for_the_retention_period(world):
    old, new = world.subscriber("catalog", Step, Other), world.subscriber()
    a_week_passes = "UPDATE dostavka_retiring SET handled_at = handled_at - 8 * 86400"

    with world.start(old):
        assert [one.routing_key for one in topology.setup(new).retiring] == ["test.other"]
        world.query(new, a_week_passes)
        assert not topology.setup(new).removed
    assert not topology.setup(new).removed
    world.query(new, a_week_passes)
    with new.start():
        until(lambda: bound(world, new) == {("catalog", "step")})

    changes = topology.setup(old)
    assert ([one.routing_key for one in changes.added], changes.retiring) == (["test.other"], [])
    assert bound(world, new) == {("catalog", "step"), ("catalog", "other")}


def test_setup_says_what_it_has_changed(new_world, app):
    world = new_world(None)
    world.subscriber("catalog", Step, Other).setup()

    output = app(world, "catalog").command("setup").output

    assert "catalog has no handler for test.other in this code, so that binding is retiring" in output


class Reindex(Command, type="test.reindex", owner="catalog", key="key"):
    key: str
    n: int


def test_a_command_that_moves_to_another_subscription_is_never_bound_to_both(world):
    old, new = world.service("catalog"), world.service("catalog")
    world.on(old, Reindex, subscription="before")(record)
    world.on(new, Reindex, subscription="after")(record)
    old.setup()

    new.setup()
    old.start().stop()

    assert bound(world, new) == {("after", "reindex")}
