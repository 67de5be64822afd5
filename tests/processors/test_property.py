"""Duplicates, failures, crashes and restarts change no result of a plain in-memory computation."""

import random
from collections import Counter, defaultdict

import pytest

from dostavka import Retry
from dostavka.processors import Hopping, Sessions
from tests.processors.support import (
    START,
    attach,
    idle_until,
    piped,
    reading,
    readings,
    results,
    second,
    settle,
    spans,
    time_out,
    watch,
)
from tests.waiting import until

# Long enough that the real seconds which a run takes close nothing early.
GRACE, JITTER = 3000, 2000


def history(rng, count):
    times = [index * 100 + rng.randrange(JITTER) for index in range(count)]
    kinds = ["open", "open", "close", ""]
    return [reading(f"k{rng.randrange(9)}", at, rng.choice(kinds), f"g{rng.randrange(3)}") for at in times]


def streams(fault=lambda event: True):
    def begin(name):
        return readings(name).filter(fault)

    return {
        "timers": begin("timers").stateful(int, watch, on_timer=time_out, grace=GRACE),
        "hops": spans(
            begin("hops")
            .key_by(lambda e: e.group)
            .filter(fault)
            .window(Hopping(900, every=300), grace=GRACE)
            .count()
        ),
        "sessions": spans(begin("sessions").window(Sessions(700), grace=GRACE).count()),
        "moved": begin("moved")
        .key_by(lambda e: e.group)
        .stateful(int, watch, on_timer=time_out, grace=GRACE),
    }


def plain_timers(events, key_of):
    found, opens, due = [], {}, {}
    for event in events:
        key, at = key_of(event), second(event.at)
        if due.get(key, at + 1) <= at:
            found.append([key, "limit", due.pop(key), opens[key]])
        if event.what == "open":
            opens[key], due[key] = opens.get(key, 0) + 1, at + 600
        elif event.what == "close":
            found.append([key, "closed" if due.pop(key, None) else "unexpected", at, opens.pop(key, None)])
    return found + [[key, "limit", at, opens[key]] for key, at in due.items()]


def plain(events):
    hops = Counter((second(e.at) // 300 * 300 - back, e.group) for e in events for back in (0, 300, 600))
    sessions = []
    for key, at in sorted((event.key, second(event.at)) for event in events):
        if sessions and sessions[-1][0] == key and at < sessions[-1][2]:
            sessions[-1][2:] = at + 700, sessions[-1][3] + 1
        else:
            sessions.append([key, at, at + 700, 1])
    return {
        "timers": plain_timers(events, lambda event: event.key),
        "hops": [[key, start, start + 900, count] for (start, key), count in sorted(hops.items())],
        "sessions": sessions,
        "moved": plain_timers(sorted(events, key=lambda e: (e.at, e.key)), lambda event: event.group),
    }


def by_key(records):
    found = defaultdict(list)
    for record in records:
        found[record[0]].append(record)
    return dict(found)


@pytest.mark.parametrize("seed", range(10))
def test_a_file_gives_the_plain_results(seed):
    events = history(random.Random(seed), 100)
    for name, wanted in plain(events).items():
        assert by_key(piped(streams()[name], events, until=START.replace(year=2021))) == by_key(wanted), name


@pytest.mark.parametrize(
    ("seed", "broker"),
    [(1, True), *(pytest.param(n, n % 2 == 1, marks=pytest.mark.chaos) for n in range(2, 8))],
)
def test_faults_change_no_result(new_world, seed, broker):
    rng, world = random.Random(seed), new_world(broker)
    events = history(rng, 120)
    faults = {
        event: [rng.choice(["error", "error", "crash"])] * rng.choice([1, 2])
        for event in rng.sample(events, 8)
    }

    def instance():
        def fault(event):
            planned = faults.get(event)
            if (kind := planned.pop() if planned else None) == "error":
                raise OSError("a passing fault")
            if kind == "crash":  # every open transaction of the service dies, as with its process
                world.query(
                    service,
                    "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE datname = current_database()"
                    " AND application_name LIKE 'dostavka:%'",
                )
            return True

        service = world.service("processors", concurrency=2)
        for stream in streams(fault).values():
            attach(
                world, service, stream, group=rng.choice([3, 20, 500]), retry=Retry(attempts=50, delay=0.01)
            )
        return service, world.start(service)

    producer, running = world.service("producer"), [instance(), instance()]
    world.start(producer)
    for start in range(0, len(events), 30):
        with world.transaction(producer) as work:
            for index in [*range(start, start + 30), *rng.sample(range(start + 30), 8)]:
                work.publish(events[index], id=f"event-{index}")
        until(lambda: world.count(producer, "outbox") == 0, 60)
        if start % 60:
            running.pop(0)[1].stop(timeout=0)
            running.append(instance())
    running.pop(0)[1].stop()
    service = running[0][0]
    settle(world, service, 4 * len(events), 120)

    wanted = plain(events)

    def missing():
        counts = {name: len(wanted[name]) - len(results(world, service, name)) for name in wanted}
        return {name: count for name, count in counts.items() if count > 0}

    idle_until(service, 10_000, lambda: not missing(), missing)
    settle(world, service, 4 * len(events))
    for name in wanted:
        assert by_key(results(world, service, name)) == by_key(wanted[name]), name
    assert not any(faults.values()) and world.query(service, "SELECT record FROM dostavka_late") == []
