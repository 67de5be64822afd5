"""What each step computes. A file and a subscription run the same code, so these need no server."""

import operator
from datetime import timedelta

import pytest
from pydantic import BaseModel, Field

from dostavka import Event
from dostavka.errors import ConfigurationError
from dostavka.processors import Hopping, Sessions, StateError, Tumbling, source
from dostavka.processors.codec import Codec
from tests.processors.support import START, piped, reading, readings, second, spans, watching


def at(*seconds):
    return [reading("a", one) for one in seconds]


def late(stream, events):
    return [one["value"]["at"][14:19] for one in piped(stream, events, "late")]


def test_filter_map_and_flat_map():
    stream = readings().filter(lambda e: e.key != "b").map(lambda e: e.what).flat_map(str.split)
    assert piped(stream, [reading("a", 0, "x y"), reading("b", 0, "no"), reading("c", 0, "z")]) == list("xyz")


def test_tumbling_windows_hold_their_start_and_not_their_end():
    stream = spans(readings().window(Tumbling(10), grace=0).count())
    assert piped(stream, at(0, 9, 10, 35)) == [["a", 0, 10, 2], ["a", 10, 20, 1], ["a", 30, 40, 1]]


def test_an_event_within_the_grace_counts_and_a_later_one_is_reported():
    stream, events = spans(readings().window(Tumbling(10), grace=5).count()), at(1, 14, 2, 15, 3)
    assert piped(stream, events) == [["a", 0, 10, 2], ["a", 10, 20, 2]]
    assert late(stream, events) == ["00:03"]


def test_one_keys_time_makes_no_other_key_late():
    stream = spans(readings().window(Tumbling(10), grace=0).count())
    assert sorted(piped(stream, [reading("a", 1), reading("b", 900), reading("a", 2)]))[0] == ["a", 0, 10, 2]


def test_hopping_windows_overlap_and_a_partly_late_event_is_reported():
    stream, events = spans(readings().window(Hopping(10, every=5), grace=0).count()), at(6, 11, 7)
    assert piped(stream, events) == [["a", 0, 10, 1], ["a", 5, 15, 3], ["a", 10, 20, 1]]
    assert late(stream, events) == ["00:07"]


def test_an_event_joins_two_sessions_and_a_closed_one_stays_closed():
    windows = readings().window(Sessions(10), grace=20)
    stream = spans(windows.aggregate(list[int], lambda seen, e: [*seen, second(e.at)], merge=operator.add))
    events = at(0, 16, 8, 26, 100, 30)
    assert piped(stream, events) == [["a", 0, 26, [0, 16, 8]], ["a", 26, 36, [26]], ["a", 100, 110, [100]]]
    assert late(stream, events) == ["00:30"]


@pytest.mark.parametrize(
    ("events", "wanted"),
    [
        ([(0, "open"), (599, "close"), (5000, "")], [["closed", 599, 1]]),
        ([(0, "open"), (600, "close")], [["limit", 600, 1], ["unexpected", 600, 1]]),
        ([(0, "open"), (500, "open"), (5000, "")], [["limit", 1100, 2]]),
        ([(0, "open"), (599, "")], []),
    ],
    ids=["cancelled", "fired first", "replaced", "not yet due"],
)
def test_timers_go_by_event_time(events, wanted):
    assert [one[1:] for one in piped(watching(), [reading("a", *one) for one in events])] == wanted


def test_a_quiet_keys_timer_fires_by_the_files_last_event_or_by_until():
    fired = [["a", "limit", 600, 1]]
    assert piped(watching(), [reading("a", 0, "open"), reading("b", 600)]) == fired
    assert piped(watching(), [reading("a", 0, "open")], until=START + timedelta(hours=1)) == fired


def test_state_expires_after_its_keys_newest_event():
    def count(event, ctx):
        ctx.state = (ctx.state or 0) + 1
        yield ctx.state

    assert piped(readings().stateful(int, count, expire=10), at(0, 9, 3, 18, 28)) == [1, 2, 3, 4, 1]


def test_a_timer_can_repeat_but_not_stand_still():
    def every(seconds):
        def tick(name, ctx):
            ctx.set_timer(name, after=seconds)
            yield second(ctx.time)

        return readings().stateful(int, lambda e, ctx: ctx.set_timer("tick", after=10), on_timer=tick)

    events = [reading("a", 0), reading("b", 35)]
    assert piped(every(10), events) == [10, 20, 30]
    assert "must set it later" in piped(every(0), events, "error")[0]


def test_a_failed_line_leaves_no_state():
    def count(event, ctx):
        ctx.state = (ctx.state or 0) + 1
        yield ctx.state
        if event.what:
            raise ValueError(f"saw {ctx.state}")

    events = [reading("a", 0, "bad"), reading("a", 1), reading("a", 2, "bad"), reading("a", 3, "bad")]
    assert piped(readings().stateful(int, count), events, "error") == [
        f"ValueError: saw {n}" for n in (1, 2, 2)
    ]


class Total(BaseModel):
    amount: int = Field(0, ge=0)


def test_a_model_keeps_its_type_through_key_by_or_is_refused():
    totals = readings().map(lambda e: Total(amount=3))
    carried = totals.key_by(lambda t: t.amount, carries=[Total]).map(lambda t: type(t).__name__)
    assert piped(carried, at(0)) == ["Total"]
    assert "carries=" in piped(totals.key_by(lambda t: t.amount), at(0), "error")[0]


@pytest.mark.parametrize("stored", ['{"amount": "secret"}', '{"amount": 1, "gone": "secret"}'])
def test_state_that_no_longer_fits_is_an_error_or_is_upgraded(stored):
    with pytest.raises(StateError, match=r"no longer fits Total.*upgrade=") as caught:
        Codec(Total).load(stored)
    assert "secret" not in str(caught.value)
    assert Codec(Total, lambda old: {"amount": len(old["amount"] * "x" if "gone" in old else "x")}).load(
        stored
    ) == Total(amount=1)


@pytest.mark.parametrize("amount", [-1, "many"])
def test_state_that_could_not_be_read_back_fails_the_event_that_spoilt_it(amount):
    def spoil(event, ctx):
        ctx.state = Total()
        ctx.state.amount = amount

    assert "Total" in piped(readings().stateful(Total, spoil), at(0), "error")[0]


def test_a_single_model_is_not_taken_apart():
    assert "yield its results" in piped(readings().stateful(int, lambda e, ctx: e), at(0), "error")[0]


class Keyless(Event, type="test.keyless"):
    pass


@pytest.mark.parametrize(
    ("declare", "advice"),
    [
        (lambda: source("p", Keyless).window(Tumbling(1)).count(), "has no key"),
        (lambda: watching().window(Tumbling(1)).count(), "one stateful or window step"),
        (lambda: watching().key_by(str).window(Tumbling(1)).count(), "second processor"),
        (lambda: readings().window(Sessions(1)).aggregate(int, max), "merge="),
        (lambda: Tumbling(0), "size"),
        (lambda: Hopping(86_400, every=1), "1000 times"),
        (lambda: readings().to(print), "is no sink"),
        (lambda: readings().stateful(type("Plain", (), {}), print), "cannot be stored"),
    ],
)
def test_a_declaration_that_cannot_work_says_why(declare, advice):
    with pytest.raises(ConfigurationError, match=advice):
        declare()
