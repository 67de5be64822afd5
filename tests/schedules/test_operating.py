"""Downtime, changes, and what an operator sees and does. The tests step each process by hand."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from dostavka import operations
from dostavka.publishing.schedules import Timetable
from dostavka.runtime.retention import Cleaner
from tests.console.support import Page, client_of
from tests.isolation.support import named, on_stacks
from tests.schedules.support import Tick, tick, times, written
from tests.waiting import until

on_stores = on_stacks(named("postgresql", "mysql", "sqlite"), always=("postgresql", "mysql", "sqlite"))
on_sqlite = on_stacks(named("sqlite"), always=("sqlite",))


def seconds(text):
    return datetime.fromisoformat(f"2030-{text}Z").timestamp()


def version(world, when, function=tick, **options):
    service = world.service("billing")
    if when:
        service.schedule(when, name="tick", **options)(function)
    service.setup()
    return service


def set_clock(service, text):
    dialect = service.database.dialect
    dialect.advance(seconds(text) - time.time() - dialect.offset)


def run_at(service, text):
    """A process that starts at this time, does what is due, and stops."""
    set_clock(service, text)
    timetable = Timetable(service, service.database.connection(), live_reports=list)
    while timetable.step() == 0:
        pass


def fired(world, service):
    return [f"{datetime.fromtimestamp(one, UTC):%m-%d %H:%M}" for one in times(written(world, service))]


@on_stores
@pytest.mark.parametrize(("missed", "days"), [("latest", [4]), ("all", [2, 3, 4]), ("none", [])])
def test_after_downtime_the_latest_occurrence_fires_or_all_or_none(world, missed, days):
    billing = version(world, "0 3 * * *", **({} if missed == "latest" else {"missed": missed}))
    for moment in ("01-01T12:00", "01-04T12:00", "01-04T13:00", "01-05T03:00:30"):
        run_at(billing, moment)
    # The last is half a minute late, as in a restart, which is not yet downtime.
    assert fired(world, billing) == [f"01-0{day} 03:00" for day in (*days, 5)]


@on_sqlite
@pytest.mark.parametrize("when", ["* * * * *", timedelta(minutes=1)])
def test_a_year_of_downtime_gives_one_message(world, when):
    billing = version(world, when)
    run_at(billing, "01-01T00:00:10")
    run_at(billing, "12-31T23:58:10")
    assert fired(world, billing) == ["12-31 23:58"]


@on_sqlite
def test_a_clock_that_is_set_back_repeats_nothing(world):
    billing = version(world, "0 * * * *")
    for moment in ("01-01T00:30", "01-01T01:00:01", "01-01T00:30", "01-01T01:00:01", "01-01T02:00:01"):
        run_at(billing, moment)
    assert fired(world, billing) == ["01-01 01:00", "01-01 02:00"]


@on_sqlite
def test_a_new_timing_counts_from_when_the_old_one_last_ran(world):
    old, new = version(world, "0 3 * * *"), version(world, "0 4,15 * * *", missed="all")
    for moment in ("01-01T02:00", "01-01T03:00:01", "01-01T14:59"):
        run_at(old, moment)
    run_at(new, "01-01T15:05")
    assert fired(world, new) == ["01-01 03:00", "01-01 15:00"]


@on_stores
def test_a_removed_schedule_catches_up_after_a_rollback_and_is_forgotten_after_a_week(world):
    old, new = version(world, "0 3 * * *", missed="all"), version(world, None)

    def tidy_at(service, text):
        set_clock(service, text)
        Cleaner(service, service.database.connection()).trim()
        return operations.status(service).schedules

    run_at(old, "01-01T12:00")
    [removed] = tidy_at(new, "01-02T12:00")
    assert (removed.change, removed.problem, removed.next_at) == ("removed", None, None)
    run_at(old, "01-02T13:00")
    assert tidy_at(old, "01-20T12:00")[0].overdue  # code that declares it keeps it, however long it was down
    assert tidy_at(new, "01-20T12:00") == ()
    run_at(old, "01-20T13:00")
    assert fired(world, old) == ["01-02 03:00"]


@on_sqlite
def test_status_doctor_and_the_console_show_a_schedule_that_is_overdue_or_failing(world, cli):
    def broken(at):
        if at.day == 3:
            raise KeyError("<b>postgresql://me:never-print@db")
        return tick(at)

    billing = version(world, "0 3 * * *", broken, tz="Europe/Berlin")
    assert "no process is running the schedule tick" in cli("status", billing).output
    run_at(billing, "01-01T12:00")
    run_at(billing, "01-02T02:00:01")
    [listed] = cli.json("schedule", "list", billing)
    assert (listed["last_id"], listed["next_at"]) == ("tick:2030-01-02T02:00:00Z", "2030-01-03T02:00:00Z")
    assert operations.trace(listed["last_id"], billing).messages

    set_clock(billing, "01-03T02:10")
    assert "tick was due at 2030-01-03T02:00:00Z, and has not fired" in cli("status", billing).output
    assert "Overdue" in Page(client_of(billing).get("/")).text

    run_at(billing, "01-03T02:10")
    output = cli("status", billing).output
    assert "0 3 * * * Europe/Berlin" in output
    assert "the schedule tick has failed for 1 occurrence: KeyError" in output
    assert [one.level for one in operations.doctor(billing) if one.check == "schedules"] == ["error"]
    assert "Failing" in (text := Page(client_of(billing).get("/")).text)
    assert "KeyError: '<b>postgresql" in text
    assert "gave no message: KeyError" in cli.error("schedule", "run", billing, "tick")


@on_stacks(named("postgresql"))
def test_an_operator_runs_one_now_and_a_double_click_is_handled_once(world, cli):
    billing, handled = version(world, timedelta(days=3650)), []
    billing.on(Tick)(lambda event, ctx: handled.append(event.at))
    world.start(billing)
    before = until(lambda: [one for one in operations.status(billing).schedules if one.next_at])

    client = client_of(billing)
    [link] = Page(client.get("/")).links("/schedule")
    question = Page(client.get(link))
    form = {name: question.values(name) for name in ("service", "name", "request_id", "back")}
    for _ in range(2):
        assert "The schedule's message is written" in Page(client.post("/run", data=form)).text
    Page(client.post("/run", data=form | {"request_id": "a\nb"}), 400)
    Page(client.post("/run", data=form | {"name": "tock"}), 404)

    message_id = cli.json("schedule", "run", billing, "tick", "--at", "2020-02-02T03:00Z")["id"]
    until(lambda: operations.has_handled(billing, message_id) and not world.count(billing, "inbox"))
    assert len(handled) == 2
    assert datetime(2020, 2, 2, 3, tzinfo=UTC) in handled
    assert list(operations.status(billing).schedules) == before
    assert "has no schedule 'tock'; it has tick" in cli.error("schedule", "run", billing, "tock")
