"""Names, results and keys, under the harness."""

import contextlib
import enum
from dataclasses import dataclass
from datetime import UTC, datetime
from decimal import Decimal

import pytest
from pydantic import BaseModel, ConfigDict

from dostavka import Command, Retry, RetryAfter, operations
from dostavka.errors import ContractError, StepError, TransactionError
from dostavka.testing import Harness
from tests.isolation.support import on_stacks
from tests.stacks import STACKS
from tests.steps.support import Providers, step
from tests.testing_kit.conftest import effects, keep
from tests.world import Step, record

NOON = datetime(2027, 1, 1, 12, tzinfo=UTC)


class Label(BaseModel):
    price: Decimal
    at: datetime


class Open(BaseModel):
    model_config = ConfigDict(extra="allow")


@dataclass
class Point:
    x: int


class Colour(enum.StrEnum):
    RED = "red"


class Pay(Command, type="test.pay", owner="billing"):
    pass


def handle_once(service, message=Step(key="a", n=1), **options):  # noqa: B008
    with Harness(service, **options) as harness:
        harness.deliver(message)
        harness.advance(60, raising=False)
        return harness.dead_letters()


@pytest.mark.parametrize(
    ("value", "options", "expected"),
    [
        *((one, {}, one) for one in (None, False, 0, "", "\0é", 2**70, 0.1, {"a": [1, None]})),
        (Colour.RED, {}, "red"),
        (Colour.RED, {"returns": Colour}, Colour.RED),
        (Label(price="1.10", at=NOON), {"returns": Label}, Label(price="1.10", at=NOON)),
        (Open(new=1), {"returns": Open}, Open(new=1)),
        ([Point(1)], {"returns": list[Point]}, [Point(1)]),
        (None, {"returns": Label | None}, None),
    ],
)
def test_every_attempt_gets_the_same_value_of_the_same_type(new_service, value, options, expected):
    billing, calls, seen = new_service("billing"), [], []

    @billing.on(Step)
    def handle(event, ctx):
        seen.append(ctx.step("call", lambda key: calls.append(key) or value, **options))
        if ctx.attempt == 1:
            raise KeyError

    assert handle_once(billing) == []
    assert [(type(one), one) for one in seen] == [(type(expected), expected)] * 2
    assert len(calls) == 1


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


async def awaitable(key):
    return 1


@pytest.mark.parametrize(
    ("arguments", "options", "advice"),
    [
        *(
            (("call", lambda key, one=one: one), {}, "return plain JSON values")
            for one in (
                NOON,
                (1, 2),
                {1: 2},
                {1},
                float("nan"),
                b"x",
                object(),
                Point(1),
                "\ud800",
                nested(5000),
            )
        ),
        (("call", lambda key: {"at": 1}), {"returns": Label}, "cannot be stored as Label"),
        (("call", lambda key: "x" * 2000), {}, "max_size is 1,000"),
        (("call", lambda key: 1), {"returns": Providers}, "returns= of the step"),
        (("call", lambda key: 1), {"returns": [int]}, "returns= of the step"),
        (("call", awaitable), {}, "only an async def handler"),
        (("call", "the result"), {}, "pass a function"),
        *(((one, str), {}, "needs a name") for one in ("", "a\nb", "é" * 128, None, "\ud800")),
    ],
)
def test_what_cannot_work_is_a_dead_letter_at_once_even_if_it_is_caught(
    new_service, arguments, options, advice
):
    billing = new_service("billing", max_size=1000)

    @billing.on(Step)
    def handle(event, ctx):
        with contextlib.suppress(Exception):
            ctx.step(*arguments, **options)
        keep(event, ctx)

    [letter] = handle_once(billing)
    assert isinstance(letter.error, StepError)
    assert advice in str(letter.error)
    assert (letter.attempt, effects(billing)) == (1, [])


def test_a_caught_error_of_the_library_cannot_become_a_refusal(new_service):
    billing = new_service("billing")

    @billing.on(Pay)
    def pay(command, ctx):
        try:
            ctx.step("charge", lambda key: object())
        except Exception:
            ctx.refuse("the card was declined")

    [letter] = handle_once(billing, Pay())
    assert isinstance(letter.error, StepError)


def test_one_name_twice_is_an_error_unless_the_first_call_raised(new_service):
    billing, providers = new_service("billing"), Providers()

    @billing.on(Step)
    def handle(event, ctx):
        with contextlib.suppress(ZeroDivisionError):
            ctx.step("charge", lambda key: providers("failed")(key) and 1 / 0)
        ctx.step("charge", providers("second"))
        ctx.step("charge", providers("third"))

    [letter] = handle_once(billing)
    assert "a step named 'charge' in this attempt already" in str(letter.error)
    assert providers.names == ["failed", "second"]
    assert len({key for _, key in providers.calls}) == 1


def test_steps_may_be_added_removed_and_reordered_between_attempts(new_service):
    billing, providers, seen = new_service("billing"), Providers(), []

    @billing.on(Step)
    def handle(event, ctx):
        names = "abc" if ctx.attempt == 1 else "dca"
        seen.append({name: ctx.step(name, providers(name))["call"] for name in names})
        if ctx.attempt == 1:
            raise KeyError

    handle_once(billing)
    assert seen == [{"a": 1, "b": 2, "c": 3}, {"d": 4, "c": 3, "a": 1}]


def test_a_stored_result_that_no_longer_fits_its_type_names_the_way_out(new_service):
    billing = new_service("billing")

    @billing.on(Step)
    def handle(event, ctx):
        ctx.step("label", lambda key: {"price": "1"}, **({} if ctx.attempt == 1 else {"returns": Label}))
        raise KeyError

    [letter] = handle_once(billing)
    assert "does not fit Label (at: missing)" in str(letter.error)
    assert "--fresh-steps" in str(letter.error)


def test_keys_differ_by_message_subscription_and_name(new_service):
    billing, keys = new_service("billing"), []

    def handle(event, ctx):
        keys.extend([ctx.idempotency_key, ctx.step("1", str), ctx.step("2", str)])

    billing.on(Step)(handle)
    billing.on(Step, subscription="audit")(handle)
    billing.on(Step)(lambda event, ctx: keys.append(ctx.idempotency_key))
    with Harness(billing) as harness:
        for source, message_id in (("shop", "x"), ("shop", "y"), ("till", "x")):
            harness.deliver(Step(key="a", n=1), source=source, id=message_id)
        harness.drain()
    assert len(set(keys)) == len(keys) == 21


def test_a_batch_that_is_split_keeps_each_message_s_steps(new_service):
    billing, providers = new_service("billing"), Providers()

    @billing.on_batch(Step, retry=Retry(attempts=1))
    def handle(events, ctx):
        with pytest.raises(ContractError, match=r"ctx\.each"):
            ctx.step("call", str)
        for one in ctx.each:
            one.step("call", providers(one.key))
            keep(one.message, one)
        assert "c" not in [event.key for event in events]

    with Harness(billing) as harness:
        for n, key in enumerate("abcd"):
            harness.deliver(Step(key=key, n=n))
        harness.drain(raising=False)
    assert (providers.names, sorted(effects(billing))) == (list("abcd"), [0, 1, 3])


def test_a_context_runs_no_step_after_its_attempt(new_service):
    billing, contexts = new_service("billing"), []
    billing.on(Step)(lambda event, ctx: contexts.append(ctx))
    handle_once(billing)
    with pytest.raises(TransactionError, match="has ended"):
        contexts[0].step("late", pytest.fail)


@on_stacks(STACKS, always=("django_postgresql", "aiosqlite"))
def test_hostile_mode_crashes_after_each_step_and_spends_no_attempt(world):
    billing, providers, reached = world.service("billing"), Providers(), []

    @world.on(billing, Step, retry=Retry(attempts=1))
    def handle(event, ctx, work):
        record(event, ctx, work)
        reached.append(0)
        for number in range(12):
            assert step(work, ctx, str(number), providers(number)) == {"call": number + 1}
            reached[-1] += 1

    with Harness(billing, hostile=True, seed=1) as harness:
        message_id = harness.deliver(Step(key="a", n=1))
        harness.drain()
        [reception] = operations.trace(message_id, billing).messages[0].receptions
    assert reached[:13] == list(range(13))
    assert providers.names == [int(one.name) for one in reception.steps] == list(range(12))
    assert world.effects(billing) == {"a": [1]}
    assert world.query(billing, "SELECT * FROM dostavka_steps") == []


def test_a_step_that_asks_to_wait_repeats_no_earlier_one(new_service):
    billing, providers = new_service("billing"), Providers()

    def label(key):
        if providers("label")(key) == {"call": 2}:
            raise RetryAfter(30)

    @billing.on(Step, retry=Retry(attempts=1))
    def handle(event, ctx):
        ctx.step("charge", providers("charge"))
        ctx.step("label", label)

    assert handle_once(billing) == []
    assert providers.names == ["charge", "label", "label"]
