"""Handlers declared with no service at hand."""

from typing import Annotated

import pytest
from fastapi import Depends, Header

from dostavka import Command, Context, Event, Router, Service
from dostavka.errors import ConfigurationError
from dostavka.testing import Harness
from tests.world import Other, Step


class Pack(Command, type="parcel.pack", owner="shop"):
    parcel: int


class OldStep(Event, type="test.moved", key="key"):
    key: str


class NewStep(Event, type="test.moved", version=2, key="key"):
    key: str
    n: int


def service_named(name="shop"):
    return Service(name, database="sqlite://")


def test_each_service_that_includes_a_router_runs_its_handlers():
    router, heard = Router(), []

    @router.on(Step)
    def hear(step, ctx: Context[object]):
        heard.append((ctx.subscription_name, step.n, isinstance(ctx, Context)))

    shop, billing = service_named("shop"), service_named("billing")
    shop.include(router)
    billing.include(router)
    with Harness(shop, billing) as harness:
        harness.deliver(Step(key="a", n=1))
        harness.drain()

    assert sorted(heard) == [("billing", 1, True), ("shop", 1, True)]


def test_what_a_router_declares_after_it_is_included_is_not_lost():
    shop, outer, inner, heard = service_named(), Router(), Router(), []
    shop.include(outer)
    outer.include(inner)
    inner.on_batch(Other)(lambda events, ctx: heard.append([event.n for event in events]))
    inner.on_any("test.step", subscription="audit")(lambda raw, ctx: heard.append(raw.type))
    inner.on(NewStep)(lambda step, ctx: heard.append(step.n))
    inner.upcast(OldStep, NewStep)(lambda old: NewStep(key=old.key, n=7))

    with Harness(shop) as harness:
        for message in (Other(key="a", n=1), Step(key="a", n=2), OldStep(key="a")):
            harness.deliver(message)
            harness.drain()

    assert heard == [[1], "test.step", 7]


def test_a_router_that_is_included_twice_or_in_itself_is_refused():
    shop, outer, inner = service_named(), Router(), Router()
    outer.include(inner)
    shop.include(outer)
    with pytest.raises(ConfigurationError, match="include it once"):
        shop.include(inner)
    with pytest.raises(ConfigurationError, match="include it once"):
        inner.include(outer)
    with pytest.raises(ConfigurationError, match="not module"):
        shop.include(pytest)


async def coroutine(message, ctx):
    pass


@pytest.mark.parametrize(
    ("contract", "handler", "names"),
    [(Pack, lambda command, ctx: None, "belongs to shop"), (Step, coroutine, "AsyncEngine")],
)
def test_what_depends_on_the_service_is_refused_by_include(contract, handler, names):
    router = Router()
    router.on(contract)(handler)
    with pytest.raises(ConfigurationError, match=names):
        service_named("billing").include(router)


def as_default(event, ctx, mailer=Depends(dict)):  # noqa: B008
    pass


def in_place_of_the_context(event, mailer: Annotated[dict, Depends(dict)]):
    pass


def in_a_quoted_annotation(event, mailer: "Annotated[dict, Depends(dict)]"):
    pass


def as_a_request_header(event, ctx, *, mailer=Header()):  # noqa: B008
    pass


def required(event, ctx, mailer):
    pass


@pytest.mark.parametrize(
    "handler", [as_default, in_place_of_the_context, in_a_quoted_annotation, as_a_request_header, required]
)
def test_a_parameter_that_nothing_would_fill_is_refused_where_it_is_declared(handler):
    with pytest.raises(ConfigurationError, match="mailer"):
        Router().on(Step)(handler)


def test_an_ordinary_default_and_an_annotation_for_type_checkers_are_accepted():
    def handle(event: "Unimported", ctx, channel="mail"):  # noqa: F821
        pass

    assert Router().on(Step)(handle) is handle
