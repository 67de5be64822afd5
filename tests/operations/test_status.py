import json
import socket

from dostavka import Retry, operations
from tests.operations.scenes import fragile
from tests.waiting import until
from tests.world import Other, Step


def test_counts_and_thresholds(world, cli):
    shop, catalog, _ = fragile(world)
    world.publish(shop, Step(key="a", n=0, note="bad"), Step(key="a", n=1), Step(key="b", n=0))
    world.publish(shop, Other(key="c", n=0))
    with world.transaction(shop) as work:
        work.publish(Step(key="d", n=0), delay=3600)
    world.wait_dead(catalog)
    world.expect(catalog, {"b": [0]})
    until(lambda: operations.status(shop).outbox.backlog == 0)
    producer, consumer = cli.json("status", shop, catalog)
    assert (producer["outbox"]["unrouted"], producer["outbox"]["scheduled"]) == (1, 1)
    (found,) = consumer["subscriptions"]
    assert (found["backlog"], found["held_keys"], found["dead"], found["rate"]) == (1, 1, 1, 1 / 60)
    until(lambda: operations.status(catalog).subscriptions[0].processes == 1)
    assert "1 dead letter: `dostavka dead list apps:catalog`" in cli("status", catalog).stdout
    cli("status", shop, catalog, "--max-dead", "1", "--max-backlog", "1", "--max-age", "1h")
    assert "1 dead (limit 0)" in cli.error("status", catalog, "--max-dead", "0", code=3)
    assert "backlog of 1" in cli.error("status", catalog, "--max-backlog", "0", code=3)
    assert "has waited" in cli.error("status", catalog, "--max-age", "0s", code=3)
    assert "like 90s" in cli.error("status", catalog, "--max-age", "soon")


def test_a_retry_is_backlog(local):
    shop, catalog, _ = fragile(local, Retry(delay=600, max_delay=600))
    local.publish(shop, Step(key="a", n=0, note="bad"))
    until(lambda: operations.status(catalog).subscriptions[0].retrying == 1)
    assert operations.status(catalog).subscriptions[0].backlog == 1


def test_what_waits_at_the_broker_raises_alerts_too(served, cli):
    shop, catalog = served.service("shop"), served.subscriber()
    catalog.setup()
    served.start(shop)
    served.publish(shop, Step(key="a", n=0), Step(key="b", n=0))
    until(lambda: operations.status(catalog).subscriptions[0].queued == 2)
    assert "backlog of 2" in cli.error("status", catalog, "--max-backlog", "1", code=3)
    assert "2 at the broker" in cli.error("status", catalog, "--max-age", "0", code=3)


def test_a_silent_broker_does_not_hold_up_the_report(local):
    local.subscriber().setup()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        catalog = local.subscriber(broker=f"amqp://user:never-print@127.0.0.1:{silent.getsockname()[1]}")
        report = operations.status(catalog, broker_timeout=0.1)
    assert "did not answer" in report.subscriptions[0].queue_problem
    assert report.breaches(max_dead=0) == []
    assert "cannot be measured" in report.breaches(max_backlog=100)[0]


def test_missing_tables_name_setup(local, cli):
    assert "`dostavka setup apps:shop`" in cli.error("status", local.service("shop"))


def test_watch_outlasts_a_breach(local, cli, monkeypatch):
    shop, rounds = local.service("shop"), iter([1])
    shop.setup()

    def between(seconds):
        if not next(rounds, None):
            raise KeyboardInterrupt
        local.publish(shop, Step(key="a", n=0))

    local.publish(shop, Step(key="a", n=0))
    monkeypatch.setattr("dostavka.cli.status.sleep", between)
    lines = cli("status", shop, "--watch", "--json", "--max-backlog", "0").stdout.splitlines()
    assert [json.loads(line)[0]["outbox"]["backlog"] for line in lines] == [1, 2]


def test_pause_and_resume(world, cli):
    shop, catalog = world.service("shop"), world.subscriber()
    catalog.setup()
    assert cli.json("pause", catalog) == {"paused": ["catalog"]}
    world.start(shop, catalog)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: operations.status(catalog).subscriptions[0].backlog == 1)
    assert "`dostavka resume apps:catalog catalog`" in cli("status", catalog).stdout
    assert world.effects(catalog) == {}
    assert "it has catalog" in cli.error("resume", catalog, "nobody")
    cli("resume", catalog, "catalog")
    world.expect(catalog, {"a": [0]})
