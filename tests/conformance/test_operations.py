"""Every query of the operations layer, on every stack."""

from pydantic_core import to_json

from dostavka import operations
from dostavka.operations import ALL, Flow, Selection
from dostavka.store import outbox
from dostavka.store.records import Failure, Reason
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Step


def test_a_stuck_key_is_seen_and_repaired(world):
    shop, catalog, broken = fragile(world)
    events = Step(key="ä", n=0, note="bad"), Step(key="ä", n=1), Step(key="b", n=0, note="worse")
    first, second, _ = world.publish(shop, *events)
    world.wait_dead(catalog, 2)
    until(lambda: operations.status(shop).outbox.backlog == 0)

    status = operations.status(catalog)
    assert [(one.backlog, one.held_keys, one.dead) for one in status.subscriptions] == [(1, 2, 2)]
    held = operations.held_keys(catalog)
    assert [(one.key, one.behind) for one in held] == [("ä", 1), ("b", 0)]
    assert operations.held_keys(catalog, "catalog", offset=1) == held[1:]
    (letter,) = operations.dead_letter_details(catalog, Selection(ids=(first,)))
    assert (b'"bad"' in letter.body, [entry.attempt for entry in letter.history]) == (True, [1, 2])
    trace = operations.trace("ä", shop, catalog)
    assert [one.receptions[0].wait.state for one in trace.messages] == ["dead", "held"]
    assert operations.service_map(shop, catalog).flows == (Flow("test.step", "shop", "catalog", "catalog"),)
    assert to_json([status, held, letter, trace, operations.dead_groups(catalog)])

    operations.pause(catalog)
    assert operations.status(catalog).subscriptions[0].paused_at
    operations.resume(catalog)
    broken.clear()
    assert len(operations.discard(catalog, Selection(error="worse")).changed) == 1
    assert len(operations.replay(catalog, Selection(ids=(first,))).changed) == 1
    assert operations.replay(catalog, Selection(ids=(first,))).changed == ()
    until(lambda: operations.has_handled(catalog, second))
    assert operations.resend(shop, "catalog").messages == 3
    assert sum(point.messages for point in operations.series(shop, points=3)) == 3
    assert sum(point.messages for point in operations.series(catalog, "catalog", points=3)) == 2
    world.expect(catalog, {"ä": [0, 1]})


def test_outbox_letters_and_open_transactions(world):
    shop = world.service("shop")
    shop.setup()
    world.publish(shop, Step(key="a", n=0), Step(key="b", n=0))
    for (seq,) in world.query(shop, "SELECT seq FROM dostavka_outbox"):
        shop.database.connection().run(
            outbox.fail, shop.full_name, Failure(seq, None, 1, Reason.REFUSED, "too big")
        )
    assert [one.key for one in operations.dead_letter_details(shop)] == ["a", "b"]
    operations.discard(shop, Selection(key="a"))
    assert [one.key for one in operations.replay(shop, ALL).changed] == ["b"]
    assert operations.status(shop).outbox.backlog == 1

    if world.stack.dialect != "sqlite":
        with world.engine(shop).begin() as connection:
            connection.exec_driver_sql("INSERT INTO effects (n) VALUES (1)")
            until(
                lambda: any(
                    "transaction open" in one.text for one in operations.doctor(shop, old_transaction=0)
                )
            )
