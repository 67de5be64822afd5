import json
import threading

import pytest

from dostavka import Reject, Service
from dostavka.errors import ConfigurationError
from dostavka.telemetry import gauges
from dostavka.testing import Harness
from tests.stacks import STACKS
from tests.world import Step, record, steps

CATALOG = "catalog", "catalog"


@pytest.mark.parametrize("world", STACKS[:1], indirect=True)
def test_the_oldest_age_grows_while_no_relay_runs(world, probe):
    service = world.subscriber()
    service.setup()
    probe.instrument(service)
    assert probe.scrape()["outbox_oldest_age_seconds", "catalog"] == 0
    world.publish(service, *steps(3, 1)[0])
    service.database.dialect.advance(1000)
    found = probe.scrape()
    assert 1000 <= found["outbox_oldest_age_seconds", "catalog"] < 1200
    assert [found[name, "catalog"] for name in ("outbox_backlog_messages", "outbox_processes")] == [3, 0]


def test_counters_count_what_committed_and_gauges_what_waits(world, probe):
    service = world.service("catalog")

    @world.on(service, Step)
    def handle(event, ctx, work):
        if event.key == "k0":
            raise Reject
        record(event, ctx, work)

    probe.instrument(service)
    with Harness(service, hostile=True) as harness:
        world.publish(service, *steps(3, 2)[0])
        harness.advance(60, raising=False)
        found = probe.scrape()
    assert found["sent_messages_total", "catalog", "confirmed"] == 6
    assert found["handled_messages_total", *CATALOG, "test.step"] == 4
    assert found["failed_attempts_total", *CATALOG, "test.step", "rejected"] == 1
    assert found["handler_duration_seconds_count", *CATALOG] >= 9
    names = "dead_letters", "held_keys", "backlog_messages", "retrying_messages", "oldest_age_seconds"
    assert [round(found[f"inbox_{name}", *CATALOG]) for name in names] == [1, 1, 1, 0, 60]


def test_every_series_starts_at_zero_even_for_a_handler_that_is_declared_later(world, probe):
    service = world.service("catalog")
    probe.instrument(service)
    world.on(service, Step)(record)

    found = probe.scrape()

    assert found["sent_messages_total", "catalog", "refused"] == 0
    assert found["received_messages_total", *CATALOG] == 0
    assert found["handled_messages_total", *CATALOG, "test.step"] == 0
    assert found["failed_attempts_total", *CATALOG, "test.step", "timeout"] == 0
    assert found["failed_attempts_total", *CATALOG, "other", "contract"] == 0
    assert found["handler_duration_seconds_count", *CATALOG] == 0


def test_types_from_outside_add_no_series(world, probe):
    service = world.subscriber()
    probe.instrument(service)
    with Harness(service) as harness:
        for n in range(5):
            event = {"specversion": "1.0", "id": str(n), "source": f"stranger{n}", "type": f"stranger{n}"}
            harness.deliver(json.dumps(event).encode())
        harness.drain(raising=False)
        found = probe.scrape()
    assert found["failed_attempts_total", *CATALOG, "other", "contract"] == 5
    assert "stranger" not in str(found)


def test_a_database_that_cannot_be_read_shows_no_zeroes_and_spares_the_others(world, probe, tmp_path):
    good, bad = world.subscriber(), Service("bad", database=f"sqlite:///{tmp_path}/missing/bad.db")
    good.setup()
    probe.instrument(good, bad)
    found = probe.scrape()
    assert not [key for key in found if "bad" in key and key[0].startswith(("outbox_", "inbox_"))]
    assert found["database_up", "bad"] == 0
    assert found["database_up", "catalog"] == 1


def test_a_silent_database_holds_up_no_scrape_and_gathers_no_threads(world, probe, monkeypatch):
    release, asked = threading.Event(), []
    monkeypatch.setattr(gauges, "TIMEOUT", 0.01)
    monkeypatch.setattr(gauges, "status", lambda *_, **__: (asked.append(1), release.wait(60)))
    probe.instrument(world.subscriber())
    try:
        assert [probe.scrape()["database_up", "catalog"] for _ in range(10)] == 10 * [0]
        assert len(asked) <= 4
    finally:
        release.set()


def test_two_namespaces_cannot_share_a_label(world, probe):
    with pytest.raises(ConfigurationError, match="its own registry="):
        probe.instrument(world.service("shop"), world.service("shop", namespace="other"))
