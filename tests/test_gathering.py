"""Intake stores fresh messages soon, and gathers those of a backlog that trickles in."""

from types import SimpleNamespace

import pytest

from dostavka.intake import gathering
from dostavka.transports.port import Incoming

NOW = 1_800_000_000


@pytest.mark.parametrize(
    ("count", "timestamp", "prefetch", "seconds"),
    [
        pytest.param(5, NOW, 2000, 0.004, id="fresh"),
        pytest.param(5, None, 2000, 0.004, id="of unknown age"),
        pytest.param(5, 2**63, 2000, 0.004, id="from the future"),
        pytest.param(5, NOW - 60, 2000, 0.04, id="late"),
        pytest.param(5, NOW - 60, 10, 0.004, id="late, with a small prefetch"),
        pytest.param(10, NOW - 60, 10, 0, id="all that the broker will send"),
        pytest.param(200, NOW - 60, 2000, 0, id="large"),
    ],
)
def test_the_wait_after_a_batch(monkeypatch, count, timestamp, prefetch, seconds):
    monkeypatch.setattr(gathering, "time", SimpleNamespace(time=lambda: NOW))
    batch = [Incoming(b"", {"timestamp": timestamp} if timestamp else {})] * count
    assert gathering.time_to_gather(batch, prefetch) == seconds
