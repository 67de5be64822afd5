"""Short chaos runs, and proof that the checker sees what it is there to see."""

import ast
import inspect

import pytest

from tests.chaos import checker, faults
from tests.chaos.run import Plan, run
from tests.stacks import STACKS

RUNS = [
    pytest.param(
        stack.name,
        transport,
        marks=() if (stack.name, transport) == ("postgresql", "rabbitmq") else pytest.mark.chaos,
    )
    for stack in STACKS
    for transport in ("rabbitmq", "database")
]
pytestmark = pytest.mark.timeout(400)


@pytest.mark.parametrize(("stack", "transport"), RUNS)
def test_a_short_run_keeps_the_promises(stack, transport, tmp_path):
    plan = Plan(
        messages=3000,
        faults=len(faults.SHORT),
        kinds=faults.SHORT,
        stretch=0.25,
        stack=stack,
        transport=transport,
        batch=transport == "database",
        rabbitmq=None,
        nodes=1,
        keys=200,
        relays=2,
        workers=2,
        writers=2,
    )
    report = run(plan, tmp_path)
    assert report.passed, str(report)
    assert report.verdict.committed >= plan.messages
    assert report.struck.total() == plan.faults


@pytest.mark.parametrize(
    ("fault", "kind", "count"),
    [
        ("lost", "unsent-broker", 1),
        ("repeated", "unconfirmed-broker", 1),
        ("phantom", "kill", 0),
        ("out_of_order", "kill", 0),
    ],
)
def test_the_checker_catches_a_removed_safeguard(fault, kind, count, tmp_path, postgres, rabbitmq, namespace):
    plan = Plan(
        messages=1000,
        faults=count,
        kinds=(kind,),
        victim="relay0",
        ahead=100,  # so that messages are still to come when the fault strikes
        keys=20,
        relays=1,
        workers=1,
        writers=1,
        patience=10 if fault == "lost" else Plan.patience,
        sabotage=fault,
    )
    report = run(plan, tmp_path, namespace=namespace, lent={"database": postgres, "broker": rabbitmq})
    assert not report.passed
    assert list(report.verdict.faults) == [fault], str(report)
    assert len(report.verdict.faults[fault]) > report.undelivered


def test_the_checker_counts_each_fault_once():
    facts = [("a", "first", 1, 2), ("a", "second", 2, 1), ("b", "other", 1, 1)]
    one, two, three, other = ("a", "first", 0), ("a", "first", 1), ("a", "second", 0), ("b", "other", 0)
    undone = ("a", "undone", 0)

    def found(*effects):
        return checker.compare(facts, effects).faults

    assert found(one, other, two, three) == {}
    assert found(one, three, other) == {"lost": [two]}
    assert found(one, two, three, one, other) == {"repeated": [one]}
    assert found(one, undone, two, three, other) == {"phantom": [undone]}
    assert found(two, one, three, other) == {"out_of_order": [one]}
    assert found(three, one, two, other) == {"out_of_order": [one, two]}


def test_the_checker_is_independent():
    nodes = list(ast.walk(ast.parse(inspect.getsource(checker))))
    assert {node.module for node in nodes if isinstance(node, ast.ImportFrom)} == {
        "dataclasses",
        "sqlalchemy",
    }
    assert not any(isinstance(node, ast.Import) for node in nodes)
    assert "dostavka" not in inspect.getsource(checker)


def test_the_long_schedule_is_seeded_and_has_every_kind_all_through_the_traffic():
    plan, servers = Plan(), ["database", "broker", "standby"]
    planned = faults.schedule(plan, servers)
    assert planned == faults.schedule(plan, servers) != faults.schedule(Plan(seed=2), servers)
    assert {fault.kind for fault in planned} == set(faults.USUAL)
    assert {fault.workers for fault in planned} >= {1, 8}
    assert {fault.after * 10 // plan.messages for fault in planned} == set(range(10))
