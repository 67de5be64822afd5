"""The engine against a model of its promises, through any order of work and faults."""

import os

import pytest
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis.stateful import run_state_machine_as_test

from dostavka.store import holds
from tests.chaos import sabotage
from tests.model.machine import Machine

everywhere = pytest.mark.parametrize(
    ("dialect", "transport"),
    [(dialect, transport) for dialect in ("sqlite", "postgresql") for transport in ("broker", "database")],
)


@pytest.fixture
def explore(new_site):
    def explore(dialect, transport, examples, start=1, shrink=False):
        site = new_site(dialect)
        options = settings(
            max_examples=examples,
            stateful_step_count=30,
            deadline=None,
            database=None,
            phases=[Phase.generate, Phase.shrink] if shrink else [Phase.generate],
            report_multiple_bugs=False,
            suppress_health_check=list(HealthCheck),
        )
        run_state_machine_as_test(seed(start)(lambda: Machine(site, transport == "broker")), settings=options)

    return explore


@everywhere
def test_the_engine_keeps_its_promises(explore, dialect, transport):
    explore(dialect, transport, 20 if dialect == "sqlite" else 8)


@pytest.mark.chaos
@pytest.mark.timeout(3600)
@everywhere
def test_the_engine_keeps_its_promises_at_length(explore, dialect, transport):
    examples, start = int(os.environ.get("MODEL_EXAMPLES", 150)), int(os.environ.get("MODEL_SEED", 2))
    explore(dialect, transport, examples, start, shrink="MODEL_SHRINK" in os.environ)


@pytest.mark.parametrize(
    ("remove", "complaint"),
    [
        (sabotage.without_confirms, "lost|out of order"),  # a later message of the key may show the gap first
        (sabotage.without_receipts, "repeated"),
        (sabotage.without_atomicity, "phantom"),
        (sabotage.without_holds, "out of order"),
        (lambda patch: patch(holds, "_lift", lambda *_: 0), "lost or stuck"),
    ],
    ids=["confirms", "receipts", "atomicity", "holds", "release"],
)
def test_the_model_catches_a_removed_safeguard(explore, monkeypatch, remove, complaint):
    remove(monkeypatch.setattr)
    with pytest.raises(AssertionError, match=f"^({complaint})"):
        explore("sqlite", "broker", 200)
