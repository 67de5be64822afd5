"""What `Limit` and `RetryAfter` refuse, and how places are divided."""

from datetime import timedelta
from functools import partial

import pytest

from dostavka import Limit, RetryAfter, Router
from dostavka.errors import ConfigurationError
from dostavka.handling.limits.reservations import divide_places
from dostavka.store.limits import Holder
from tests.limits.support import Call
from tests.world import Other, Step


async def tenant_of(message, ctx):
    pass


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        *(
            ({"rate": rate}, "rate=. must be a number above 0")
            for rate in (0, -1, "10/s", True, float("nan"))
        ),
        *(({"rate": 1, "every": every}, "every=. must be") for every in (0, "1m", None, timedelta(0))),
        ({"every": 60}, "is the period of rate="),
        *(({"running": running}, "running=. must be a whole number") for running in (0, 2.5, True, "4")),
        *(({"name": name}, "name=. must be up to 100") for name in ("", "a b", "a:b", "x" * 101, 7)),
        ({"per": ["tenant"]}, "takes a field's name, or a function"),
        ({"per": lambda message: 1}, "must take two arguments"),
        ({"per": tenant_of}, "remove async"),
    ],
)
def test_a_limit_refuses_what_cannot_work(arguments, words):
    with pytest.raises(ConfigurationError, match=words):
        Limit(**arguments)


@pytest.mark.parametrize("seconds", ["30", None, True, float("nan"), float("inf"), 1.8e9])
def test_retry_after_refuses_what_is_no_wait(seconds):
    with pytest.raises(ConfigurationError, match="RetryAfter takes a number of seconds"):
        RetryAfter(seconds)


def test_a_time_that_has_passed_is_the_shortest_wait():
    assert RetryAfter(timedelta(seconds=-3)).seconds == RetryAfter(0).seconds == 0.1


@pytest.mark.parametrize(
    ("declare", "words"),
    [
        (lambda router: router.on(Call, limit=10), "limit= takes a Limit"),
        (
            lambda router: router.on(Call, limit=Limit(per="tenent")),
            "no field of Call; did you mean 'tenant'",
        ),
        (lambda router: router.on_batch(Call, Step, limit=Limit(per="tenant")), "no field of Step"),
        (lambda router: router.on_any("test.*", limit=Limit(per="tenant")), "pass a function"),
    ],
)
def test_a_handler_refuses_a_limit_that_does_not_fit(declare, words):
    with pytest.raises(ConfigurationError, match=words):
        declare(Router())(lambda message, ctx: None)


@pytest.mark.parametrize("other", [{"rate": 2}, {"rate": 1, "running": 1}, {"rate": 1, "per": "key"}])
def test_limits_of_one_name_must_agree(new_service, other):
    shop = new_service("shop")
    shop.on(Call, limit=Limit(rate=1, name="api"))(lambda call, ctx: None)
    shop.on(Other, limit=Limit(rate=60, every=60, name="api"))(lambda other, ctx: None)
    with pytest.raises(ConfigurationError, match="two limits are named 'api'"):
        shop.on(Step, subscription="other", limit=Limit(name="api", **other))(lambda step, ctx: None)


def test_two_limited_handlers_cannot_share_a_transaction(new_service):
    shop = new_service("shop")
    shop.on(Call, limit=Limit(rate=1))(lambda call, ctx: None)
    with pytest.raises(ConfigurationError, match="another subscription="):
        shop.on(Call, limit=Limit(rate=2))(lambda call, ctx: None)


def test_a_limit_without_a_name_gets_one_that_every_process_agrees_on(new_service):
    shop = new_service("shop")
    for contract in (Call, Step):
        shop.on(contract, limit=Limit(rate=1))(partial(lambda extra, message, ctx: None, object()))
    assert list(shop.subscription().limits) == ["shop/partial", "shop/partial#2"]


@pytest.mark.parametrize(
    ("total", "wanted", "shares"),
    [
        (4, [9, 9, 9, 9], [1, 1, 1, 1]),
        (2, [9, 9, 9], [1, 1, 0]),
        (12, [99, 1, 99], [6, 1, 5]),
        (100, [3, 0, 5], [3, 0, 5]),
    ],
)
def test_places_are_divided_evenly_and_by_seniority(total, wanted, shares):
    holders = [Holder("", f"p{number}", 0, count, since=number) for number, count in enumerate(wanted)]
    assert list(divide_places(total, holders[::-1]).values()) == shares
