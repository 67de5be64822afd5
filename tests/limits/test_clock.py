"""Limits and `RetryAfter` under the harness's clock, where every start has an exact time."""

import random
from collections import defaultdict
from datetime import timedelta
from itertools import pairwise

import pytest

from dostavka import Limit, Reject, Retry, RetryAfter, operations
from dostavka.errors import ConfigurationError, TransactionError
from dostavka.store import registry
from dostavka.testing import Harness
from tests.limits.support import Call, calls, most_within
from tests.testing_kit.conftest import effects, keep, publish
from tests.world import Other, Step


@pytest.fixture
def shop(new_service):
    return new_service("shop")


class Starts(list):
    """A handler that notes each message, and the second at which it started."""

    def __init__(self):
        self.times = []

    def __call__(self, message, ctx):
        self.append(message)
        self.times.append(ctx.service.database.dialect.offset)

    def seconds(self, **fields):
        return [
            round(time)
            for message, time in zip(self, self.times, strict=True)
            if all(getattr(message, name, None) == value for name, value in fields.items())
        ]

    __hash__, __eq__ = object.__hash__, object.__eq__


def status(service):
    return operations.status(service, broker_timeout=None).subscriptions[0]


def wait_of(service, message_id):
    # A harness has no heartbeat, and without one every message only waits for a worker.
    report = {"subscriptions": [service.full_name]}
    service.database.connection().run(registry.beat, "test", service.full_name, report)
    return operations.trace(message_id, service).messages[0].receptions[0].wait


@pytest.mark.parametrize(("keys", "each"), [(6, 1), (1, 6), (2, 3)])
def test_starts_are_evenly_spread_and_idle_time_saves_none_up(shop, keys, each):
    shop.on(Call, limit=Limit(rate=6, every=timedelta(minutes=1)))(starts := Starts())
    with Harness(shop) as harness:
        harness.advance(1000)
        publish(shop, *(sent := calls(keys, each)))
        harness.drain()
        assert len(starts) == 1
        harness.advance(3600)
    assert starts.seconds() == [1000, 1010, 1020, 1030, 1040, 1050]
    assert list(starts) == sent


@pytest.mark.parametrize("rate", [20, 120])
def test_a_high_rate_is_reached_and_kept(shop, rate):
    shop.on(Call, limit=Limit(rate=rate))(starts := Starts())
    with Harness(shop) as harness:
        publish(shop, *calls(rate * 5 // 4))
        harness.advance(1.25)
    assert len(starts) == rate * 5 // 4
    assert most_within(1, starts.times) <= rate * 1.06
    assert most_within(0.1, starts.times) <= rate * 0.16


def test_a_generous_limit_lets_a_drain_handle_everything(shop):
    shop.on(Call, limit=Limit(rate=1_000_000, running=1, per="key"))(starts := Starts())
    with Harness(shop) as harness:
        publish(shop, *calls(100, 2))
        harness.drain()
    assert len(starts) == 200


@pytest.mark.parametrize("per", ["tenant", lambda call, ctx: (ctx.source, ctx.key.rstrip("0123456789"))])
def test_each_tenant_has_its_own_limit(shop, per):
    shop.on(Call, limit=Limit(rate=1, every=10, per=per))(starts := Starts())
    with Harness(shop) as harness:
        publish(shop, *calls(3, tenant="big"), *calls(2, tenant="small"))
        harness.advance(60)
    assert starts.seconds(tenant="big") == [0, 10, 20]
    assert starts.seconds(tenant="small") == [0, 10]


@pytest.mark.parametrize("subscription", [None, "second"])
@pytest.mark.parametrize(("name", "seconds"), [("carrier", [0, 10, 20, 30]), (None, [0, 0, 10, 10])])
def test_handlers_share_a_limit_by_its_name(shop, subscription, name, seconds):
    limit, starts = Limit(rate=1, every=10, name=name), Starts()
    shop.on(Step, limit=limit)(starts)
    shop.on(Other, limit=limit, subscription=subscription)(starts)
    with Harness(shop) as harness:
        publish(shop, Step(key="a", n=1), Step(key="b", n=2), Other(key="c", n=3), Other(key="d", n=4))
        harness.advance(60)
    assert starts.seconds() == seconds


@pytest.mark.parametrize("seed", range(3))
def test_a_key_keeps_its_order_across_tenants_handlers_and_failures(shop, seed):
    dice, done = random.Random(seed), defaultdict(list)

    def handle(message, ctx):
        if (throw := dice.random()) < 0.1:
            raise RetryAfter(dice.choice([0, 3]), pause_limit=dice.random() < 0.5)
        if throw < 0.15:
            raise RuntimeError
        ctx.on_commit(lambda: done[message.key].append(message.n))

    shop.on(Call, limit=Limit(rate=[0.5, 8, 100][seed], per="tenant"))(handle)
    shop.on(Step)(handle)
    sent, expected = [], defaultdict(list)
    for n in range(45):
        key = f"k{dice.randrange(5)}"
        is_limited = dice.random() < 0.8
        sent.append(Call(key=key, n=n, tenant=dice.choice("ab")) if is_limited else Step(key=key, n=n))
        expected[key].append(n)
    with Harness(shop, hostile=seed == 1, seed=1 if seed == 1 else None) as harness:
        publish(shop, *sent)
        harness.advance(3600, raising=False)
        assert status(shop).backlog == 0
    assert done == expected


def test_a_batch_is_one_start_and_has_one_tenant(shop):
    batches = []

    @shop.on_batch(Call, group=3, limit=Limit(rate=1, every=10, per="tenant"))
    def handle(batch, ctx):
        batches.append((round(shop.database.dialect.offset), [call.key for call in batch]))

    with Harness(shop) as harness:
        publish(shop, *calls(1, tenant="b"), *calls(7, tenant="a"))
        harness.advance(60)
    assert sorted(batches) == [(0, ["a0", "a1", "a2"]), (0, ["b0"]), (10, ["a3", "a4", "a5"]), (20, ["a6"])]


def test_throttled_work_is_no_failure_and_no_stall(shop):
    seen = []

    @shop.on(Call, limit=Limit(rate=1, every=600))
    def handle(call, ctx):
        seen.append((ctx.attempt, status(shop).stalled_for))

    with Harness(shop) as harness:
        ids = publish(shop, *calls(2, 3))
        harness.advance(900)
        found = status(shop)
        assert (found.backlog, found.throttled, found.oldest_age) == (4, 4, pytest.approx(900, abs=1))
        assert (found.retrying, found.held_keys, found.dead, found.stalled_for) == (0, 0, 0, None)
        assert operations.held_keys(shop) == operations.retrying(shop) == harness.failures == []
        assert [wait_of(shop, id).state for id in ids[2:]] == ["throttled"] * 4
    assert seen == [(1, None), (1, None)]


def test_a_dead_letter_under_a_limit_still_shows_as_holding_its_key(shop):
    @shop.on(Call, limit=Limit(rate=1, every=600))
    def handle(call, ctx):
        raise Reject

    with Harness(shop) as harness:
        publish(shop, *calls(2, 3))
        harness.drain(raising=False)
        found = status(shop)
        assert (found.dead, found.held_keys, found.throttled) == (1, 1, 3)
        assert [(one.key, one.behind) for one in operations.held_keys(shop)] == [("acme0", 2)]


def test_retry_after_spends_no_attempt_keeps_the_order_and_undoes_the_run(shop):
    runs = []

    @shop.on(Call, retry=Retry(attempts=1))
    def handle(call, ctx):
        keep(call, ctx)
        runs.append((call.n, ctx.attempt, round(shop.database.dialect.offset)))
        if call.n == 1 and shop.database.dialect.offset < 80:
            raise RetryAfter(timedelta(seconds=30))

    with Harness(shop) as harness:
        first, second, _ = publish(shop, Call(key="a", n=1), Call(key="a", n=2), Call(key="b", n=3))
        harness.advance(70)
        assert effects(shop) == [3]
        report = operations.status(shop, broker_timeout=None)
        assert "has a message that has waited" in report.breaches(max_age=60)[0]
        assert report.subscriptions[0].stalled_for is None
        journey = operations.trace(first, shop).messages[0]
        told = [step.text for step in journey.timeline if step.event == "deferred"]
        assert told == ["its handler asked to run again in 30 s"] * 3
        assert wait_of(shop, first).state == "deferred"
        assert wait_of(shop, second).behind == first
        harness.advance(60)
        assert harness.failures == []
    assert runs == [(1, 1, 0), (3, 1, 0), (1, 1, 30), (1, 1, 60), (1, 1, 90), (2, 1, 90)]
    assert effects(shop) == [3, 1, 2]


def test_retry_after_defers_a_whole_batch_without_splitting_it(shop):
    batches = []

    @shop.on_batch(Call)
    def handle(batch, ctx):
        batches.append(batch)
        if len(batches) == 1:
            raise RetryAfter(30)

    with Harness(shop) as harness:
        publish(shop, *(sent := calls(2, 2)))
        harness.advance(29)
        assert batches == [sent]
        harness.advance(2)
    assert batches[1] + [call for batch in batches[2:] for call in batch] == sent


def test_a_slowed_down_handler_is_not_probed_with_a_message_that_asked_to_wait(shop):
    starts = Starts()

    @shop.on(Call)
    def handle(call, ctx):
        starts(call, ctx)
        raise RetryAfter(500) if call.tenant == "patient" else RuntimeError

    with Harness(shop) as harness:
        publish(shop, *calls(20), *calls(1, tenant="patient"))
        harness.advance(5, raising=False)
        assert status(shop).tripped_at
    assert starts.seconds(tenant="patient") == [0]


@pytest.mark.parametrize("numbers", [{}, {"rate": 10_000}, {"running": 5}, {"rate": 20}], ids=str)
def test_retry_after_can_pause_its_tenants_whole_limit(shop, numbers):
    starts = Starts()

    @shop.on(Call, limit=Limit(per="tenant", **numbers))
    def handle(call, ctx):
        starts(call, ctx)
        if call.tenant == "acme" and len(starts.seconds(tenant="acme")) == 1:
            raise RetryAfter(60, pause_limit=True)

    with Harness(shop) as harness:
        ids = publish(shop, *calls(3), *calls(2, tenant="other"))
        harness.advance(30)
        assert "paused its limit for another 30" in wait_of(shop, ids[1]).why
        harness.advance(60)
    assert starts.seconds(tenant="acme") == [0, 60, 60, 60]
    assert starts.seconds(tenant="other") == [0, 0]


def test_an_operator_can_end_a_pause(shop):
    starts = Starts()

    @shop.on(Call, limit=Limit())
    def handle(call, ctx):
        starts(call, ctx)
        if len(starts) == 1:
            raise RetryAfter(86_400, pause_limit=True)

    with Harness(shop) as harness:
        publish(shop, *calls(3))
        harness.advance(10)
        operations.resume(shop)
        harness.drain()
    assert starts.seconds() == [0, 10, 10]


@pytest.mark.parametrize(
    ("per", "error", "words"),
    [
        (lambda call, ctx: 1 / call.n, ZeroDivisionError, "division"),
        (lambda call, ctx: call.n or ctx.session, TransactionError, "may only read its message"),
        (lambda call, ctx: call.n or ctx.publish(call), TransactionError, "may only read its message"),
        (lambda call, ctx: call.n or ctx.step("a", str), TransactionError, "may only read its message"),
        (lambda call, ctx: call.n or object(), ConfigurationError, "return the tenant's id"),
    ],
)
def test_a_per_function_that_fails_fails_only_its_own_message(shop, per, error, words):
    shop.on(Call, limit=Limit(running=1, per=per))(keep)
    with Harness(shop) as harness:
        publish(shop, Call(key="a", n=1), Call(key="b", n=0), Call(key="c", n=2))
        with pytest.raises(error, match=words):
            harness.drain()
        assert [failed.key for failed in harness.failures] == ["b"]
    assert sorted(effects(shop)) == [1, 2]


def test_a_retry_is_a_start_too(shop):
    starts = Starts()

    @shop.on(Call, retry=Retry(attempts=3, delay=0.1), limit=Limit(rate=1, every=10))
    def handle(call, ctx):
        starts(call, ctx)
        raise RuntimeError

    with Harness(shop) as harness:
        publish(shop, *calls(1))
        harness.advance(60, raising=False)
    assert [later - earlier for earlier, later in pairwise(starts.seconds())] == [10, 10]
