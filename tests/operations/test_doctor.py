import socket

import pika

from dostavka import Service, operations
from tests.waiting import until
from tests.world import Other, Step


def problems(service, **options):
    findings = [one for one in operations.doctor(service, **options) if one.level != "ok"]
    assert all(one.fix for one in findings)
    return {(one.check, one.level) for one in findings}


def test_from_nothing_to_healthy(world, cli):
    shop, catalog = world.service("shop"), world.subscriber()
    assert "dostavka setup apps:catalog" in cli.error("doctor", catalog)
    catalog.setup()
    assert {("relay", "warning"), ("workers", "warning")} <= problems(catalog)
    cli("doctor", catalog)
    cli.error("doctor", catalog, "--strict")
    world.start(shop)
    world.publish(shop, Step(key="a", n=0))
    until(lambda: ("consumers" if world.broker else "workers", "error") in problems(catalog))
    world.start(catalog)
    until(lambda: not problems(catalog))
    assert {finding["level"] for finding in cli.json("doctor", catalog, "--strict")} == {"ok"}


def test_bindings_are_compared_and_left_alone(local):
    local.subscriber().setup()
    changed = local.subscriber("catalog", Other)
    for _ in range(2):
        assert {("bindings", "error"), ("bindings", "warning")} <= problems(changed)


def test_a_queue_that_is_gone_or_different(served, cli):
    catalog = served.subscriber()
    catalog.setup()
    name = catalog.subscription().queue_name
    with pika.BlockingConnection(pika.URLParameters(served.broker)) as connection:
        channel = connection.channel()
        channel.queue_delete(name)
        assert "does not exist" in cli.error("doctor", catalog)
        assert catalog.broker.inspect(name) is None
        channel.queue_declare(name, durable=True)
        assert "other arguments" in cli.error("doctor", catalog)


def test_servers_that_are_down_are_both_reported(cli):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        place = f"user:never-print@127.0.0.1:{closed.getsockname()[1]}"
        service = Service("shop", database=f"postgresql+psycopg://{place}/shop", broker=f"amqp://{place}")
        assert [one["check"] for one in cli.json("doctor", service, code=1)] == ["database", "broker"]


def test_an_alarm_is_an_error(served, monkeypatch):
    shop = served.service("shop")
    shop.setup()
    monkeypatch.setattr(shop.broker, "alarm", lambda: "low on disk")
    assert ("broker", "error") in problems(shop)
