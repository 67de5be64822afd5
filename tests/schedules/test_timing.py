"""Declaring schedules, and when they occur."""

import random
from datetime import UTC, datetime, timedelta, timezone
from zoneinfo import ZoneInfo

import pytest

from dostavka import Command, Event, Retry, Router
from dostavka.declarations.schedule import Cron
from dostavka.errors import ConfigurationError, ContractError
from dostavka.testing import Harness
from tests.isolation.support import named, on_stacks
from tests.schedules.support import Tick, tick

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
NEW_YEAR = datetime(2030, 1, 1, 0, 10, tzinfo=UTC)


class CloseDay(Command, type="test.close_day", owner="billing"):
    day: str


@on_stacks(named("postgresql", "mysql", "sqlite"), always=("postgresql",))
@pytest.mark.parametrize(
    ("evening_before", "expected"),
    [
        ("2027-03-26T20:00Z", ["27 02:30+0100", "28 03:00+0200", "29 02:30+0200"]),
        ("2027-10-29T20:00Z", ["30 02:30+0200", "31 02:30+0200", "01 02:30+0100"]),
    ],
    ids=["forward", "back"],
)
def test_a_0230_job_fires_once_on_the_night_when_the_clocks_change(world, evening_before, expected):
    billing, handled = world.service("billing"), []

    @billing.schedule("30 2 * * *", tz="Europe/Berlin")
    def close_day(at):
        return CloseDay(day=f"{at:%d %H:%M%z}")

    billing.on(CloseDay)(lambda command, ctx: handled.append(command.day))
    with Harness(billing, start=datetime.fromisoformat(evening_before)) as harness:
        # Through the second night in short moves, so that the schedule looks ahead from within the odd hour too.
        for move in (27 * HOUR, *[HOUR / 3] * 12, 41 * HOUR):
            harness.advance(move)
    assert handled == expected


@pytest.mark.parametrize(
    ("zone", "change"),
    [
        *(("Europe/Berlin", day) for day in ("2027-03-28", "2027-10-31")),
        *(("America/Santiago", day) for day in ("2026-04-05", "2026-09-06")),  # at midnight
        *(("Australia/Lord_Howe", day) for day in ("2026-04-05", "2026-10-04")),  # by half an hour
    ],
)
def test_the_next_occurrence_does_not_depend_on_when_one_looks(zone, change):
    start, dice = datetime.fromisoformat(change).replace(tzinfo=UTC).timestamp() - 86_400, random.Random(1)
    for expression in (
        "30 2 * * *",
        "0 0 * * *",
        "15,45 1-3,23 * * *",
        "*/20 * * * *",
        "0 * * * *",
        "*/30 2 * * *",
    ):
        cron, occurrences = Cron(expression, zone), [start]
        while occurrences[-1] < start + 2 * 86_400:
            occurrences.append(cron.next_after(occurrences[-1]))
        for time in (start + dice.uniform(0, 2 * 86_400) for _ in range(400)):
            assert cron.next_after(time) == min(one for one in occurrences if one > time), (expression, time)


def test_an_hourly_job_keeps_its_hour_through_the_change():
    cron, time = Cron("0 * * * *", "Europe/Berlin"), datetime(2027, 10, 30, 22, tzinfo=UTC).timestamp()
    assert [cron.next_after(time + hours * 3600) - time for hours in range(6)] == [
        3600 * n for n in range(1, 7)
    ]


def test_a_router_declares_schedules_and_intervals_keep_to_round_times(new_service):
    router, billing = Router(), new_service("billing")
    router.schedule(timedelta(minutes=15))(tick)
    billing.include(router)
    with Harness(billing, start=NEW_YEAR) as harness:
        harness.advance(HOUR)
        assert [f"{one.at:%H:%M}" for one in harness.published(Tick)] == ["00:15", "00:30", "00:45", "01:00"]


def test_a_test_can_keep_schedules_quiet_and_run_one_by_hand(new_service):
    billing, handled = new_service("billing"), []
    billing.schedule(HOUR)(tick)
    billing.on(Tick)(lambda event, ctx: handled.append(event.at))
    with Harness(billing, start=NEW_YEAR, schedules=False) as harness:
        harness.advance(DAY)
        harness.run_schedule("tick")
        harness.drain()
        with pytest.raises(ConfigurationError, match="has a schedule 'tock'"):
            harness.run_schedule("tock")
    assert handled == [NEW_YEAR + DAY]


@pytest.mark.parametrize("key", [None, "job"])
def test_a_run_that_becomes_a_dead_letter_stops_no_later_one(new_service, key):
    class Run(Event, type="test.run", key=key):
        job: str
        at: datetime

    billing, handled = new_service("billing"), []
    billing.schedule(HOUR, name="hourly")(lambda at: Run(job="hourly", at=at))
    billing.on(Run, retry=Retry(attempts=1))(lambda event, ctx: handled.append(1 / (event.at.hour - 1)))
    with Harness(billing, start=NEW_YEAR) as harness:
        harness.advance(3 * HOUR, raising=False)
        assert (len(harness.dead_letters()), handled) == (1, [1, 0.5])


@pytest.mark.parametrize(("missed", "hours"), [("latest", [2, 3]), ("none", [2, 3]), ("all", [2, 3, 1])])
def test_a_function_that_fails_stops_no_later_occurrence_and_is_tried_again(new_service, missed, hours):
    billing = new_service("billing")

    @billing.schedule(HOUR, missed=missed)
    def flaky(at):
        mended_at = {1: NEW_YEAR + 3 * HOUR, 2: at + HOUR / 60}.get(at.hour, at)
        if harness.now < mended_at:
            raise KeyError(at.hour)
        return tick(at)

    with Harness(billing, start=NEW_YEAR) as harness:
        with pytest.raises(KeyError):
            harness.advance(3.7 * HOUR)
        assert [one.at.hour for one in harness.published(Tick)] == hours


def test_a_function_that_returns_no_message_is_an_error(new_service):
    billing = new_service("billing")
    billing.schedule(HOUR, name="forgetful")(lambda at: None)
    with (
        Harness(billing, start=NEW_YEAR) as harness,
        pytest.raises(ContractError, match="return an event or a"),
    ):
        harness.advance(timedelta(minutes=50))


async def async_tick(at):
    return tick(at)


@pytest.mark.parametrize(
    ("when", "options", "function", "advice"),
    [
        ("0 3 * *", {}, tick, "five fields"),
        ("0 0 3 * * *", {}, tick, "five fields"),
        ("@daily", {}, tick, "five fields"),
        ("61 3 * * *", {}, tick, "bad minute"),
        ("0 0 31 2 *", {}, tick, "bad day"),
        ("0 3 * * *", {"tz": "Berlin"}, tick, "Europe/Berlin"),
        ("0 3 * * *", {"tz": "Europe"}, tick, "Europe/Berlin"),
        ("0 3 * * *", {"tz": ""}, tick, "Europe/Berlin"),
        ("0 3 * * *", {"tz": timezone(HOUR)}, tick, "Europe/Berlin"),
        (HOUR, {"tz": ZoneInfo("UTC")}, tick, "has no time zone"),
        (timedelta(0), {}, tick, "whole seconds"),
        (timedelta(seconds=1.5), {}, tick, "whole seconds"),
        (60, {}, tick, "timedelta"),
        (tick, {}, tick, "say when it occurs"),
        (HOUR, {"missed": "skip"}, tick, "latest"),
        (HOUR, {}, lambda at: None, "name="),
        (HOUR, {"name": "a:b"}, tick, "name="),
        (HOUR, {"name": "x"}, lambda: None, "one argument"),
        (HOUR, {}, async_tick, "plain def"),
        (DAY, {"name": "taken"}, tick, "has a schedule named taken already"),
    ],
)
def test_a_declaration_that_cannot_work_is_refused(new_service, when, options, function, advice):
    billing = new_service("billing")
    billing.schedule(HOUR, name="taken")(tick)
    with pytest.raises(ConfigurationError, match=advice):
        billing.schedule(when, **options)(function)
