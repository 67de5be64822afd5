"""Whatever an error quotes of a message stays in the database, and reaches no log, span or label."""

import json
import logging

import pytest
from prometheus_client import generate_latest
from pydantic import BaseModel, field_validator

from dostavka import Event, Reject, Retry, operations
from dostavka.telemetry import JsonFormatter
from dostavka.testing import Harness
from tests.stacks import STACKS
from tests.waiting import until
from tests.world import Step, World

SECRET = "card-4111x"


class Amount(BaseModel):
    value: int


class Checked(Event, type="test.checked"):
    note: str

    @field_validator("note")
    @classmethod
    def refuse(cls, note):
        raise ValueError(f"{note} is wrong")


def throw(error):
    raise error


def twice(event, ctx, work):
    for _ in range(2):
        work.execute("INSERT INTO cards (card) VALUES (:card)", card=event.note)


def then_lose_the_connection(event, ctx, work):
    ctx.transaction.sql.cursor.connection.close()
    raise ValueError(event.note)


HANDLERS = {
    "own text": lambda event, ctx, work: throw(ValueError(f"bad card {event.note}")),
    "KeyError": lambda event, ctx, work: {}[event.note],
    "int()": lambda event, ctx, work: int(event.note),
    "Reject": lambda event, ctx, work: throw(Reject(f"no such card: {event.note}")),
    "pydantic": lambda event, ctx, work: Amount(value=event.note),
    "driver, cast": lambda event, ctx, work: work.execute(
        "INSERT INTO effects (n) VALUES (:n)", n=event.note
    ),
    "driver, unique": twice,
}


def event(kind, data, **more):
    return json.dumps(
        {"specversion": "1.0", "id": "1", "source": "s", "type": kind, "data": data} | more
    ).encode()


BODIES = {
    "wrong value": event("test.step", {"key": "a", "n": SECRET}),
    "unknown field": event("test.step", {"key": "a", "n": 1, "card": SECRET}),
    "validator": event("test.checked", {"note": SECRET}),
    "unknown type": event("test.new", {"note": SECRET}),
    "wrong time": event("test.step", {"key": "a", "n": 1}, time=SECRET),
    "broken JSON": b'{"note": "%s' % SECRET.encode(),
    "no JSON": SECRET.encode(),
    "no event": json.dumps({"note": SECRET}).encode(),
}


@pytest.fixture(params=[STACKS[0], STACKS[2]], ids=lambda stack: stack.name)
def world(request, namespace, new_database):
    world = World(request.param, None, namespace, new_database)
    with world.cleanup:
        yield world


@pytest.fixture
def output(caplog, probe):
    """All that has been written since the last call."""
    caplog.set_level(logging.DEBUG, "dostavka")

    def take():
        lines = [caplog.text, *map(JsonFormatter().format, caplog.records)]
        lines += [span.to_json() for span in probe.spans()] + [generate_latest(probe.registry).decode()]
        caplog.clear()
        probe.exporter.clear()
        return "\n".join(lines)

    return take


def test_no_failure_quotes_its_message(world, probe, output):
    service, leaks = world.service("catalog"), []
    world.query(service, "CREATE TABLE cards (card varchar(50) PRIMARY KEY)")
    world.on(service, Step, Checked, retry=Retry(2))(lambda event, *more: HANDLERS[event.key](event, *more))
    probe.instrument(service)
    cases = {name: Step(key=name, n=1, note=SECRET) for name in HANDLERS} | BODIES
    for name, message in cases.items():
        with Harness(service) as harness:
            harness.deliver(message)
            harness.advance(2, raising=False)
            (letter,) = operations.dead_letter_details(service)
            assert SECRET.encode() in letter.body
            # Intake, which the harness does without, logs an unreadable message's error as it is stored.
            text = output() + (letter.error if letter.reason == "unreadable" else "")
            assert letter.reason == "unreadable" or "is a dead letter" in text
            leaks += [name] * (SECRET in text)
    assert not leaks, ", ".join(leaks)


def test_an_error_that_loses_its_connection_is_not_quoted(world, caplog, output):
    service = world.service("catalog")
    world.on(service, Step, retry=Retry(1))(then_lose_the_connection)
    runtime = world.start(service)
    world.publish(service, Step(key="a", n=1, note=SECRET))
    until(lambda: "lost the connection" in caplog.text)
    runtime.stop()
    text = output()
    assert SECRET not in text
    assert service.database.engine.url.password not in text
