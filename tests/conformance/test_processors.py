"""Every statement of the processors, on every stack."""

from sqlalchemy import Column, MetaData, String, Table

from dostavka.operations import processors as operations
from dostavka.processors import Tumbling, Upsert, clock
from tests.processors.support import (
    attach,
    expect,
    idle_until,
    reading,
    readings,
    results,
    settle,
    spans,
    watching,
)

OPEN = Table("open_keys", MetaData(), Column("key", String(50), primary_key=True), Column("what", String(50)))


class Closed(dict):
    pass


def test_state_timers_windows_and_tables(world, monkeypatch):
    monkeypatch.setattr(clock, "PERIOD", 0.1)
    service = world.service("sensors")
    OPEN.create(world.engine(service))
    watcher = attach(world, service, watching("watcher"))
    attach(world, service, spans(readings("counts").key_by(lambda e: e.group).window(Tumbling(100)).count()))
    rows = readings("current").map(lambda e: (Closed if e.what == "close" else dict)(key=e.key, what=e.what))
    rows.to(Upsert(OPEN, delete=Closed)).attach(service)
    world.start(service)

    world.publish(service, reading("a", 0, "open"), reading("é", 1, "open"), reading("c", 2, "open"))
    settle(world, service, 9)
    world.publish(service, reading("a", 210, "close"))
    settle(world, service, 12)
    idle_until(service, 12, lambda: results(world, service, "counts") == [["g", 0, 100, 3]])
    world.publish(service, reading("c", 3, "noted"))
    settle(world, service, 15)
    expect(world, service, [["a", "closed", 210, 1]], "watcher")
    assert sorted(world.query(service, "SELECT o.key, o.what FROM open_keys o")) == [
        ("c", "noted"),
        ("é", "open"),
    ]
    assert (watcher.state(int, "a"), watcher.state(int, "é")) == (None, 1)
    assert [one.key for one in operations.key_states(service, "watcher", after="c")] == ["é"]
    [late] = operations.late_events(service, "counts")
    assert (late.key, late.value["key"]) == ("g", "c")
    assert operations.forget_late(service, "counts", [late.entry]) == 1

    idle_until(service, 700, lambda: world.query(service, "SELECT count(*) FROM results") == [(5,)])
    expect(world, service, [["g", 0, 100, 3], ["g", 200, 300, 1]], "counts")
    assert [one.timers for one in operations.key_states(service, "watcher")] == [{}, {}]
