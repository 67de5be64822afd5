import shlex
import socket

from dostavka import Event, Retry, operations
from dostavka.store import slowdowns
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Other, Step


class Order(Event, type="test.order", key="order", key_space="order"):
    order: int


def journey(message_id, *services):
    (found,) = operations.trace(message_id, *services, by="id").messages
    return found


def wait_in(state, message_id, *services):
    """Wait until the message waits, in its outbox or its one subscription, for this reason."""

    def current():
        found = journey(message_id, *services)
        return found.wait or next((one.wait for one in found.receptions), None)

    return until(lambda: (wait := current()) and wait.state == state and wait, message=lambda: str(current()))


def test_the_printed_fix_frees_a_held_key(world, cli):
    shop, catalog, broken = fragile(world)
    with world.transaction(shop) as work:
        first = work.publish(Step(key="order 42", n=0, note="no stock"), id="-it's; $(odd) APP")
        second = work.publish(Step(key="order 42", n=1))
    world.wait_dead(catalog)
    assert wait_in("held", second, shop, catalog).behind == first
    until(lambda: journey(first, shop).confirmed_at)
    assert not operations.has_handled(catalog, first)
    output = cli("trace", "order 42", shop, catalog).stdout
    (fix,) = {line.partition("fix: ")[2] for line in output.splitlines() if "fix: " in line}
    broken.clear()
    cli(*shlex.split(fix)[1:])
    until(lambda: operations.has_handled(catalog, second))
    done = journey(first, shop, catalog)
    assert done.handled_by("catalog")
    events = ["committed", "confirmed", "received", "attempt", "attempt", "replayed", "handled"]
    assert [step.event for step in done.timeline] == events
    assert [one["id"] for one in cli.json("trace", "--key", "order 42", catalog)["messages"]] == [
        first,
        second,
    ]


def test_a_discarded_message_is_not_handled(local):
    shop, catalog, _ = fragile(local)
    (message_id,) = local.publish(shop, Step(key="a", n=0, note="bad"))
    local.wait_dead(catalog)
    operations.discard(catalog, operations.ALL)
    assert journey(message_id, catalog).receptions[0].state == "discarded"
    assert not operations.has_handled(catalog, message_id)


def test_each_stop_on_the_way_is_named(world):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    (message_id,) = world.publish(shop, Step(key="a", n=0))
    assert wait_in("no_relay", message_id, shop).fix == "dostavka run APP"
    world.start(shop)
    assert "SUBSCRIBER_APP" in wait_in("unrouted", message_id, shop).fix
    catalog.setup()
    assert wait_in("no_worker", message_id, shop, catalog).service == "catalog"
    confirmed = journey(message_id, shop, catalog)
    assert confirmed.confirmed_at
    assert not confirmed.handled_by("catalog")
    operations.pause(catalog)
    world.start(catalog)
    assert wait_in("paused", message_id, shop, catalog).fix == "dostavka resume APP catalog"
    operations.resume(catalog)
    until(lambda: operations.has_handled(catalog, message_id, source="shop"))
    assert not operations.has_handled(catalog, message_id, source="another")
    search = world.subscriber("search")
    search.setup()
    missed = wait_in("missed", message_id, shop, search)
    assert (missed.service, missed.fix.split()[1]) == ("shop", "resend")


def test_retries_delays_and_a_tripped_subscription(local):
    shop, catalog, _ = fragile(local, Retry(delay=600, max_delay=600))
    failing, behind = local.publish(shop, Step(key="a", n=0, note="down"), Step(key="a", n=1))
    with local.transaction(shop) as work:
        later = work.publish(Step(key="b", n=0), delay=3600)
    assert "ValueError: down" in wait_in("retrying", failing, shop, catalog).why
    assert wait_in("held", behind, shop, catalog).due_at
    assert "due in 60 min" in wait_in("scheduled", later, shop).why
    catalog.database.connection().run(slowdowns.begin, catalog.subscription().queue_name, ["test.step"], 3600)
    assert "dependency" in wait_in("tripped", failing, shop, catalog).why


def test_a_relay_that_cannot_reach_its_broker(local):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        local.service("shop").setup()
        shop = local.service("shop", broker=f"amqp://user:never-print@127.0.0.1:{closed.getsockname()[1]}")
        (message_id,) = local.publish(shop, Step(key="a", n=0))
        with shop.start():
            assert "never-print" not in wait_in("blocked", message_id, shop).why


def test_a_chain_is_found_by_its_first_message(world):
    shop, catalog, audit = world.service("shop"), world.service("catalog"), world.subscriber("audit", Other)
    catalog.on(Step)(lambda event, ctx: ctx.publish(Other(key="b", n=0)))
    world.start(audit, catalog, shop)
    (first,) = world.publish(shop, Step(key="a", n=0))
    world.expect(audit, {"b": [0]})
    cause, effect = operations.trace(first, shop, catalog, audit).messages
    assert [one.id for one in cause.caused] == [effect.id]
    assert (effect.causation_id, effect.correlation_id, effect.handled_by("audit")) == (first, first, True)
    assert [one.id for one in operations.trace(first, shop, catalog, limit=1).messages] == [first]


def test_keys_match_whole_in_any_space_and_results_are_bounded(local, cli):
    shop = local.service("shop")
    shop.setup()
    ids = local.publish(shop, Order(order=42), *(Step(key=key, n=0) for key in ("42", "420", "42 ", "42")))
    found = operations.trace(42, shop)
    assert [(one.id, one.key_space) for one in found.messages] == [
        (ids[0], "order"),
        (ids[1], None),
        (ids[4], None),
    ]
    longest_waiting = operations.trace(42, shop, limit=2)
    assert ([one.id for one in longest_waiting.messages], longest_waiting.truncated) == (
        [ids[0], ids[1]],
        True,
    )
    for term in ("4%", "' OR 1=1 --", "\0\udcff"):
        assert "never committed" in cli.error("trace", term, shop)
    cli.error("trace", "--id", "42", shop)


def test_a_message_handled_days_after_it_arrived(local):
    shop, catalog = local.service("shop"), local.subscriber()
    catalog.setup()
    local.start(shop)
    (message_id,) = local.publish(shop, Step(key="a", n=0))
    until(lambda: local.count(catalog, "inbox"))
    catalog.database.dialect.advance(3 * 86_400)
    local.start(catalog)
    until(lambda: operations.has_handled(catalog, message_id))
    (reception,) = journey(message_id, catalog).receptions
    assert (reception.handled_at - reception.received_at).days == 3
