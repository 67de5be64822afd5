"""Sinks, upgrades and a saga, on a running service."""

import json

from pydantic import BaseModel

from dostavka import Command, Event
from dostavka.operations import processors as operations
from dostavka.processors import Call, JsonLines, Publish, Tumbling, source
from tests.processors.support import (
    attach,
    expect,
    idle_until,
    piped,
    reading,
    readings,
    results,
    settle,
    spans,
)
from tests.waiting import until
from tests.world import QUICKLY, Step


class Placed(Event, type="order.placed", key="order_id"):
    order_id: str


class Paid(Event, type="order.paid", key="order_id"):
    order_id: str


class Reserve(Command, type="stock.reserve", owner="stock", key="order_id"):
    order_id: str


class Release(Command, type="stock.release", owner="stock", key="order_id"):
    order_id: str


class Refund(Command, type="payment.refund", owner="stock", key="order_id"):
    order_id: str


def checkout(event, ctx):
    if isinstance(event, Placed):
        ctx.state = "unpaid"
        ctx.send(Reserve(order_id=ctx.key))
        ctx.set_timer("payment", after=900)
    elif ctx.cancel_timer("payment"):
        ctx.state = None
    else:
        ctx.send(Refund(order_id=ctx.key))


def give_up(timer, ctx):
    ctx.state = None
    ctx.send(Release(order_id=ctx.key))


def test_a_saga_compensates_the_order_that_timed_out_and_no_other(new_world):
    world = new_world(broker=True)
    service, stock, heard = world.service("orders"), world.service("stock"), []
    saga = source("checkout", Placed, Paid).stateful(str, checkout, on_timer=give_up).to().attach(service)
    stock.on(Reserve, Release, Refund)(lambda command, ctx: heard.append((command.order_id, ctx.type)))
    world.start(stock, service)
    world.publish(service, Placed(order_id="paid"), Placed(order_id="slow"), Paid(order_id="paid"))
    settle(world, service, 3)
    until(lambda: len(heard) == 2 and not world.count(service, "outbox"))
    assert (saga.state(str, "paid"), saga.state(str, "slow")) == (None, "unpaid")

    idle_until(service, 1000, lambda: len(heard) == 3)
    world.publish(service, Paid(order_id="slow"))
    until(lambda: len(heard) == 4)
    assert [what for key, what in heard if key == "paid"] == ["stock.reserve"]
    assert [what for key, what in heard if key == "slow"] == [
        "stock.reserve",
        "stock.release",
        "payment.refund",
    ]
    assert operations.key_states(service, "checkout") == []


def test_a_pipe_prints_what_a_saga_would_send():
    saga = source("checkout", Placed).stateful(str, checkout, on_timer=give_up)
    assert piped(saga, [Placed(order_id="a")]) == [{"send": "stock.reserve", "data": {"order_id": "a"}}]


class Old(BaseModel):
    n: int = 0


class New(BaseModel):
    count: int = 0


def counting(world, model, **options):
    def count(event, ctx):
        ctx.state = ctx.state or model()
        [field] = model.model_fields
        setattr(ctx.state, field, getattr(ctx.state, field) + 1)
        yield ctx.state

    service = world.service("counter")
    attach(world, service, readings().stateful(model, count, **options), retry=QUICKLY)
    return service


def test_state_outlives_a_restart_and_a_changed_model_needs_an_upgrade(world):
    with world.start(service := counting(world, Old)):
        world.publish(service, reading("a", 0), reading("a", 1))
        expect(world, service, [{"n": 1}, {"n": 2}])
    with world.start(service := counting(world, New)):
        world.publish(service, reading("a", 2), reading("b", 2))
        world.wait_dead(service)
        expect(world, service, [{"n": 1}, {"n": 2}, {"count": 1}])
    assert "no longer fits New" in world.query(service, "SELECT error FROM dostavka_inbox")[0][0]
    world.query(service, "UPDATE dostavka_inbox SET state = 0")
    world.start(service := counting(world, New, upgrade=lambda old: New(count=old["n"])))
    expect(world, service, [{"n": 1}, {"n": 2}, {"count": 1}, {"count": 3}])


def test_each_result_is_copied_before_the_next_event_changes_it(world, tmp_path):
    def count(event, ctx):
        ctx.state = ctx.state or Old()
        ctx.state.n += 1
        yield ctx.state

    service, called = world.service("counter"), []
    sinks = JsonLines(tmp_path / "out.jsonl"), Call(lambda state, ctx: called.append((state.n, ctx.id)))
    readings().stateful(Old, count).to(*sinks).attach(service)
    (tmp_path / "out.jsonl").write_text('{"torn')
    service.setup()
    ids = world.publish(service, reading("a", 0), reading("a", 1), reading("a", 2))
    world.start(service)
    settle(world, service, 3)
    assert called == list(zip((1, 2, 3), ids, strict=True))
    torn, *written = (tmp_path / "out.jsonl").read_text().splitlines()
    assert (torn, [json.loads(line)["n"] for line in written]) == ('{"torn', [1, 2, 3])


def test_one_processors_events_feed_another_and_late_ones_go_where_asked(world):
    service, late = world.service("chain"), []
    windows = readings("first").window(
        Tumbling(10), grace=0, late=Call(lambda one, ctx: late.append(one.value))
    )
    windows.count().map(lambda w: Step(key=w.key, n=w.value)).to(Publish()).attach(service)
    attach(world, service, source("p", Step).map(lambda step: step.n))
    world.start(service)
    world.publish(service, reading("a", 0), reading("a", 1), reading("a", 1000), reading("a", 2))
    until(lambda: results(world, service)[:1] == [2] and late)
    assert late == [reading("a", 2)]


def test_a_result_that_no_sink_takes_is_a_dead_letter(world):
    service = world.service("chain")
    readings().map(lambda e: e.key).to(Publish()).attach(service, retry=QUICKLY)
    world.start(service)
    world.publish(service, reading("a", 0))
    world.wait_dead(service)
    assert "no sink of p takes a str" in world.query(service, "SELECT error FROM dostavka_inbox")[0][0]


def test_processors_do_not_hear_each_others_changes_of_key(new_world):
    world = new_world(broker=True)
    service = world.service("twins")
    for name in "pq":
        attach(world, service, spans(readings(name).key_by(lambda e: e.group).window(Tumbling(10)).count()))
    world.start(service)
    world.publish(service, reading("a", 0), reading("b", 1), reading("c", 1000))
    settle(world, service, 6)
    idle_until(service, 12, lambda: all(results(world, service, name) for name in "pq"))
    for name in "pq":
        expect(world, service, [["g", 0, 10, 2]], name)
    routes = world.query(service, "SELECT DISTINCT route FROM dostavka_bindings")
    assert routes == [(f"{world.namespace}\x1ftest.reading",)]
