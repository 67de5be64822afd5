"""Events with a time of their own, and ways to run a processor over them."""

import io
import json
import time
from datetime import UTC, datetime, timedelta

from pydantic import AwareDatetime
from pydantic_core import to_json
from sqlalchemy import Column, Integer, MetaData, String, Table, Text

from dostavka import Event
from dostavka.contracts import encode
from dostavka.processors import Append, Pipe, source
from tests.waiting import until

START = datetime(2020, 1, 1, tzinfo=UTC)

metadata = MetaData()
RESULTS = Table(
    "results",
    metadata,
    Column("id", Integer, primary_key=True),
    Column("name", String(100)),
    Column("record", Text),
)


class Reading(Event, type="test.reading", key="key"):
    key: str
    at: AwareDatetime
    what: str = ""
    group: str = "g"


def reading(key, second, what="", group="g"):
    return Reading(key=key, at=START + timedelta(seconds=second), what=what, group=group)


def second(moment):
    return round((moment - START).total_seconds())


def readings(name="p"):
    return source(name, Reading, time=lambda event: event.at)


def spans(windows):
    return windows.map(lambda window: [window.key, second(window.start), second(window.end), window.value])


def watch(event, ctx):
    """Opens on "open", closes on "close", and otherwise times out after 600 seconds."""
    if event.what == "open":
        ctx.state = (ctx.state or 0) + 1
        ctx.set_timer("limit", after=600)
    elif event.what == "close":
        yield [ctx.key, "closed" if ctx.cancel_timer("limit") else "unexpected", second(ctx.time), ctx.state]
        ctx.state = None


def time_out(name, ctx):
    yield [ctx.key, name, second(ctx.time), ctx.state]


def watching(name="p", **options):
    return readings(name).stateful(int, watch, on_timer=time_out, **options)


def lines(events):
    return b"".join(encode(event, source="test").body + b"\n" for event in events)


def piped(stream, events, kind="result", **options):
    outputs = list(Pipe(stream.to(), io.BytesIO(lines(events)), **options))
    assert kind == "error" or [one for one in outputs if one.kind == "error"] == []
    return [one.data if kind == "error" else json.loads(one.data) for one in outputs if one.kind == kind]


def attach(world, service, stream, **options):
    """Attach a processor that appends its results to a table."""
    metadata.create_all(world.engine(service))
    rows = stream.map(lambda result: {"name": processor.name, "record": to_json(result).decode()})
    processor = rows.to(Append(RESULTS))
    return processor.attach(service, **options)


def results(world, service, name="p"):
    rows = world.query(service, "SELECT record FROM results WHERE name = :name ORDER BY id", name=name)
    return [json.loads(record) for (record,) in rows]


def expect(world, service, wanted, name="p"):
    def found():
        return results(world, service, name)

    until(lambda: found() == wanted, 40, lambda: f"the results are {found()}")


def settle(world, service, received, timeout=40):
    """Wait until that many outside messages are handled, and nothing is on its way to a new key."""
    statement = (
        "SELECT (SELECT count(*) FROM dostavka_receipts WHERE type NOT LIKE 'dostavka.processor.%'),"
        " (SELECT count(*) FROM dostavka_inbox),"
        " (SELECT count(*) FROM dostavka_outbox WHERE type LIKE 'dostavka.processor.%')"
        " + (SELECT count(*) FROM dostavka_sent WHERE type LIKE 'dostavka.processor.%'"
        " AND id NOT IN (SELECT id FROM dostavka_receipts))"
    )
    until(
        lambda: world.query(service, statement) == [(received, 0, 0)],
        timeout,
        lambda: world.query(service, statement),
    )


def pass_time(world, service, seconds):
    """Move time, and wait until every processor with something due has looked at the clock."""
    service.database.dialect.advance(seconds)
    now = int(service.database.dialect.time() * 1e6)
    statement = (
        "SELECT count(*) FROM dostavka_states s WHERE due IS NOT NULL AND subscription NOT IN"
        " (SELECT subscription FROM dostavka_clocks WHERE checked_at >= :now)"
    )
    until(lambda: world.query(service, statement, now=now - 2_000_000) == [(0,)])


def idle_until(service, seconds, condition, message=None):
    """Move time, and again if a loaded machine made the service seem behind, so that it did not count."""
    again = 0

    def reached():
        nonlocal again
        if time.monotonic() >= again:
            again = time.monotonic() + 3
            service.database.dialect.advance(seconds)
        return condition()

    until(reached, 60, message)


def idle_seconds(world, service):
    return (world.query(service, "SELECT max(idle) FROM dostavka_clocks")[0][0] or 0) / 1e6
