"""Backlogs and routes that must not hold the rest of the outbox up."""

import json
from datetime import UTC, datetime
from itertools import islice

import pytest

from dostavka import operations
from dostavka.relay.relay import Relay
from dostavka.store import history, outbox
from dostavka.store.records import State
from dostavka.store.sql import Sql
from tests.faults.checks import drained
from tests.test_query_plans import Explaining
from tests.waiting import until
from tests.world import Other, Step


def fill(world, service, count, type="'test.step'", key="'k' || n % 1000", state=State.READY):
    """Write events by plain SQL. `type` and `key` are expressions of the event's number `n`."""
    world.query(
        service,
        "INSERT INTO dostavka_outbox (service, state, id, type, route, message_key, body)"
        f" SELECT :name, {state:d}, gen_random_uuid(), {type}, {type}, {key}, convert_to('' || n, 'UTF8')"
        f" FROM generate_series(0, {count - 1}) n",
        name=service.full_name,
    )


def bind(world, channel, name, *types, **arguments):
    """A plain queue, which no handler has to work through."""
    queue = f"{world.namespace}.{name}"
    channel.queue_declare(queue, durable=True, arguments=arguments)
    for type in types:
        channel.queue_bind(queue, world.namespace, type)
    return queue


def depth(channel, queue):
    return channel.queue_declare(queue, passive=True).method.message_count


def read(channel, queue, count):
    for method, _, body in islice(channel.consume(queue, auto_ack=True, inactivity_timeout=30), count):
        assert method, "too few arrived"
        yield json.loads(body)


@pytest.fixture
def offers(monkeypatch):
    """The routes of each wave that a relay offers to the broker."""
    waves, offer = [], Relay._offer

    def note(relay, messages, then=()):
        waves.append([message.route for message in messages])
        return offer(relay, messages)

    monkeypatch.setattr(Relay, "_offer", note)
    return waves


@pytest.mark.parametrize("hot_keys", [1, 3])
def test_the_backlog_of_a_few_keys_does_not_keep_other_keys_waiting(world, channel, hot_keys):
    shop, catalog = world.service("shop"), world.subscriber("catalog", Other)
    shop.setup()
    world.start(catalog)
    queue = bind(world, channel, "plain", "test.step", **{"x-queue-type": "quorum"})
    fill(world, shop, 20_000, key=f"'hot' || n % {hot_keys}")
    fill(world, shop, 1, type="'nobody.wants'")
    world.publish(shop, Other(key="cold", n=0))

    with shop.start():
        world.expect(catalog, {"cold": [0]})
        assert world.count(shop, "outbox") > 10_000
        until(lambda: depth(channel, queue) > 500 * hot_keys)

    numbers = list(read(channel, queue, 500 * hot_keys))
    for key in range(hot_keys):
        own = [n for n in numbers if n % hot_keys == key]
        assert own == list(range(key, own[-1] + 1, hot_keys))


def test_a_full_queue_is_probed_and_not_flooded_and_later_gets_everything_in_order(world, channel):
    shop, catalog = world.service("shop"), world.subscriber("catalog", Other)
    shop.setup()
    world.start(catalog)
    full = bind(world, channel, "full", "test.step", **{"x-max-length": 1, "x-overflow": "reject-publish"})
    healthy = bind(world, channel, "healthy", "test.step")
    channel.basic_publish("", full, b"-1")
    fill(world, shop, 600, key="'k' || n % 300")
    world.start(shop)

    tried_often = "SELECT count(*) FROM dostavka_outbox WHERE attempts >= 4"
    until(lambda: world.query(shop, tried_often) != [(0,)])
    world.publish(shop, Other(key="free", n=0))
    world.expect(catalog, {"free": [0]})
    assert [one.level for one in operations.doctor(shop) if "test.step" in one.text] == ["error"]
    assert 300 <= depth(channel, healthy) < 340

    channel.queue_delete(full)
    drained(world, shop, "outbox")
    numbers = list(read(channel, healthy, depth(channel, healthy)))
    assert set(numbers) == set(range(600))
    last_copy = {n: place for place, n in enumerate(numbers)}
    assert all(last_copy[n] < numbers.index(n + 300) for n in range(300))


def test_a_message_of_one_unrouted_type_does_not_probe_all_the_others(world, offers):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    fill(world, shop, 100, type="'unwanted.' || n")
    world.start(catalog, shop)
    world.publish(shop, Other(key="k0", n=0), Step(key="k0", n=0))
    world.expect(catalog, {"k0": [0]})
    offers.clear()

    for n in range(1, 11):
        world.publish(shop, Other(key="k0", n=n), Step(key="k0", n=n))
        world.expect(catalog, {"k0": list(range(n + 1))})

    assert len(offers) < 100


SMALL_STATEMENTS = """
CREATE FUNCTION refuse_large() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    IF (SELECT count(*) FROM changed WHERE state = 0) > 1000 THEN RAISE 'too many rows at once'; END IF;
    RETURN NULL;
END $$;
CREATE TRIGGER small AFTER UPDATE ON dostavka_outbox REFERENCING NEW TABLE AS changed
    FOR EACH STATEMENT EXECUTE FUNCTION refuse_large()
"""


@pytest.mark.parametrize(
    ("count", "keys"), [(4000, 97), (2400, 3), pytest.param(600_000, 997, marks=pytest.mark.chaos)]
)
@pytest.mark.timeout(600)
def test_a_first_subscriber_gets_a_backlog_of_two_types_in_order_and_in_small_statements(
    world, channel, count, keys
):
    shop = world.service("shop")
    shop.setup()
    fill(world, shop, count, "'late.' || n % 7 / 5", f"'k' || n % {keys}", State.UNROUTED)
    world.query(shop, SMALL_STATEMENTS)
    world.query(shop, f"ALTER DATABASE {world.engine(shop).url.database} SET statement_timeout = '1s'")
    queue = bind(world, channel, "late", "late.*")

    world.cleanup.enter_context(shop.start())

    last = dict.fromkeys(range(keys), -1)
    for n in read(channel, queue, count):
        assert n > last[n % keys]
        last[n % keys] = n


def most_pages(service, work):
    def measure(sql):
        with sql.transaction(None, *sql.dialect.by_index):
            explaining = Explaining(sql.cursor, sql.dialect, sql.driver, begun=True)
            return work(explaining), explaining.most

    return service.database.connection().run(measure)


@pytest.mark.parametrize("analysed", ["never", "while empty", "while full"])
def test_no_statement_reads_a_whole_backlog_of_unrouted_messages(new_world, monkeypatch, analysed):
    monkeypatch.setattr(history, "TRIMMED_AT_ONCE", 100)
    world = new_world(None)
    shop = world.service("shop")
    shop.setup()
    if analysed == "while empty":
        world.query(shop, "ANALYZE dostavka_outbox")
    fill(world, shop, 510, "'late.0'", state=State.UNROUTED)
    world.query(shop, "UPDATE dostavka_outbox SET created_at = 0, command = (seq <= 500)::int")
    world.query(shop, "CLUSTER dostavka_outbox USING dostavka_outbox_pkey")
    fill(world, shop, 30_000, "'late.' || n / 29000", state=State.UNROUTED)
    if analysed == "while full":
        world.query(shop, "ANALYZE dostavka_outbox")

    def probe_and_reopen(sql):
        heads = outbox.unrouted_heads(sql, shop.full_name)
        outbox.oldest_unrouted(sql, shop.full_name, 100)
        outbox.reopen_route(sql, shop.full_name, "late.1", 10)
        return len(outbox.unrouted(sql, shop.full_name, "shop", [head.seq for head in heads]))

    def expire(sql):
        return history.trim(sql, history.UNROUTED, shop.full_name, 3600)

    for work, result in ((expire, 10), (probe_and_reopen, 1)):
        found, pages = most_pages(shop, work)
        assert found == result
        assert pages < 50, work.__name__


def test_resend_reads_the_history_in_pages_and_keeps_the_order_of_writing(new_world, monkeypatch):
    world = new_world(None)
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    catalog.setup()
    # Every third message was unrouted, and was sent last. Those all have one time of sending.
    world.query(
        shop,
        "INSERT INTO dostavka_sent (service, seq, at, created_at, id, type, body)"
        " SELECT :name, n, CASE WHEN n % 3 = 0 THEN 9000 ELSE n END, n, n, 'test.step', '{}'"
        " FROM generate_series(1, 4000) n",
        name=shop.full_name,
    )
    sizes, rows = [], Sql.rows

    def note(sql, *arguments, **values):
        found = rows(sql, *arguments, **values)
        sizes.append(len(found))
        return found

    monkeypatch.setattr(Sql, "rows", note)
    since, until = (datetime.fromtimestamp(seconds, UTC) for seconds in (10, 3990))
    assert operations.resend(shop, "catalog", since=since, until=until).messages == 3980

    assert max(sizes) <= 1000
    assert world.query(shop, "SELECT id::int FROM dostavka_outbox ORDER BY seq") == [
        (n,) for n in range(10, 3990)
    ]


def test_a_relay_takes_over_though_the_databases_clock_has_been_set_back(world):
    shop, catalog = world.service("shop"), world.subscriber()
    shop.setup()
    # As the dead leader left it, by a clock that was an hour ahead of today's.
    world.query(
        shop, "UPDATE dostavka_services SET relay = 'dead', relay_until = extract(epoch FROM now()) + 3600"
    )
    world.start(catalog, shop)

    world.publish(shop, Step(key="a", n=0))

    world.expect(catalog, {"a": [0]}, timeout=15)
