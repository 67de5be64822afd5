"""Waiting for a command's answer, and for all that a message causes."""

import asyncio

import pytest

from dostavka import Command, Event, Refusal, operations
from dostavka.errors import NoAnswer
from tests.conformance.conftest import mostly_in_chaos
from tests.world import Other, Step, record


class Book(Command, type="test.book", owner="catalog", key="key"):
    key: str
    n: int


class Booked(Event, type="test.booked"):
    n: int


@mostly_in_chaos
def test_a_process_that_runs_nothing_gets_answers_and_sees_a_chain_settle(world):
    shop, catalog = world.service("shop"), world.service("catalog")
    # Another instance of the sender, as in a web process: it has no handlers, and is never started.
    web = world.service("shop")
    world.on(shop, Other)(record)

    @world.on(catalog, Book)
    def book(command, ctx, work):
        if command.n == 1:
            ctx.refuse("sold out")
        ctx.reply(Booked(n=command.n))
        ctx.publish(Step(key=command.key, n=command.n))

    @world.on(catalog, Step, subscription="index")
    def index(event, ctx, work):
        ctx.publish(Other(key=event.key, n=event.n))

    world.start(shop, catalog)
    with world.transaction(web) as work:
        booked, refused = [work.call("send", Book(key="a", n=n)) for n in (0, 1)]

    assert web.answer(booked, timeout=30) == Booked(n=0)
    assert asyncio.run(web.answer_async(refused, timeout=30)) == Refusal(
        command_id=refused, command_type="test.book", reason="sold out", owner="catalog"
    )
    with pytest.raises(NoAnswer, match="dostavka trace"):
        web.answer("never sent", timeout=0)

    ends = operations.settled(booked, web, catalog, timeout=30)
    assert world.effects(shop) == {"a": [0]}
    assert [(end.type, end.subscription, end.outcome) for end in ends] == [
        ("test.book", "catalog", "handled"),
        ("test.step", "index", "handled"),
        ("test.other", "shop", "handled"),
    ]
    assert [end.outcome for end in operations.settled(refused, web, catalog)] == ["refused"]
    assert [operations.outcome(catalog, one) for one in (booked, refused, "other")] == [
        "handled",
        "refused",
        "unknown",
    ]
    assert operations.has_handled(catalog, refused)
