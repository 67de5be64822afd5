"""The failure policy as a table, and the sharing of partitions. Neither needs a thread or a server."""

import pytest

from dostavka import Retry
from dostavka.handling.partitions import share_to_ask_for
from dostavka.handling.policy import Action, Decision, History, Outcome, decide, slowdown_seconds
from dostavka.store.leases import Lease
from dostavka.store.records import PARTITIONS, Reason, Suspicion

AGAIN, SPLIT = Decision(Action.RUN_AGAIN), Decision(Action.SPLIT)
WATCHED = Decision(Action.SUSPECT, suspicion=Suspicion.CLAIMED)
ALONE = Decision(Action.SUSPECT, suspicion=Suspicion.LIKELY)

TABLE = {
    "a first error": (Outcome.RAISED, History(), Decision(Action.RETRY, 1)),
    "the last error": (Outcome.RAISED, History(attempts=2), Decision(Action.DEAD_LETTER, 3)),
    "a rejection": (Outcome.REJECTED, History(), Decision(Action.DEAD_LETTER, 1, Reason.REJECTED)),
    "a wish to wait, on the last attempt of a batch": (
        Outcome.ASKED_TO_WAIT,
        History(attempts=2, batch_size=4),
        Decision(Action.DEFER, 2, Reason.DEFERRED),
    ),
    "a rejected probe": (
        Outcome.REJECTED,
        History(is_probe=True),
        Decision(Action.DEAD_LETTER, 1, Reason.REJECTED),
    ),
    "an unknown contract": (
        Outcome.UNREADABLE,
        History(attempts=1),
        Decision(Action.DEAD_LETTER, 1, Reason.CONTRACT),
    ),
    "the tenth deadlock": (Outcome.INTERRUPTED, History(interruptions=9), AGAIN),
    "the eleventh": (Outcome.INTERRUPTED, History(interruptions=10), Decision(Action.RETRY, 1)),
    "the eleventh of a batch": (Outcome.INTERRUPTED, History(interruptions=10, batch_size=9), SPLIT),
    "a long outage": (Outcome.NO_CONNECTION, History(attempts=2, interruptions=99), AGAIN),
    "a timeout": (Outcome.TIMED_OUT, History(), Decision(Action.RETRY, 1, Reason.TIMEOUT, Suspicion.CLAIMED)),
    "a timeout while cut off": (Outcome.TIMED_OUT, History(is_excused=True), WATCHED),
    "a second one": (
        Outcome.TIMED_OUT,
        History(is_excused=True, suspicion=Suspicion.CLAIMED),
        Decision(Action.RETRY, 1, Reason.TIMEOUT, Suspicion.CLAIMED),
    ),
    "a batch's timeout": (Outcome.TIMED_OUT, History(batch_size=2), WATCHED),
    "a first death": (Outcome.PROCESS_DIED, History(), WATCHED),
    "a death before it started": (Outcome.PROCESS_DIED, History(suspicion=Suspicion.CLAIMED), WATCHED),
    "a death while it ran": (Outcome.PROCESS_DIED, History(suspicion=Suspicion.STARTED), ALONE),
    "a death before it ran alone": (Outcome.PROCESS_DIED, History(suspicion=Suspicion.LIKELY), ALONE),
    "a death while it ran alone": (
        Outcome.PROCESS_DIED,
        History(attempts=2, suspicion=Suspicion.ALONE),
        Decision(Action.DEAD_LETTER, 3, Reason.CRASHED, Suspicion.LIKELY),
    ),
    "a batch's error": (Outcome.RAISED, History(batch_size=500, spare_splits_used=3), SPLIT),
    "a batch whose halves all fail": (
        Outcome.RAISED,
        History(batch_size=4, spare_splits_used=4),
        Decision(Action.POSTPONE, slows_handler=True),
    ),
    "a batch of rejections": (Outcome.REJECTED, History(batch_size=4, spare_splits_used=4), SPLIT),
    "the nineteenth failing key": (
        Outcome.RAISED,
        History(attempts=1, other_failing_keys=18),
        Decision(Action.RETRY, 2),
    ),
    "the twentieth": (
        Outcome.RAISED,
        History(attempts=1, other_failing_keys=19),
        Decision(Action.RETRY, 2, slows_handler=True),
    ),
    "a first error among many": (Outcome.RAISED, History(other_failing_keys=99), Decision(Action.RETRY, 1)),
    "a last error among many": (
        Outcome.RAISED,
        History(attempts=2, other_failing_keys=99),
        Decision(Action.DEAD_LETTER, 3),
    ),
    "a probe": (Outcome.RAISED, History(attempts=2, is_probe=True), Decision(Action.RETRY, 2, Reason.PROBE)),
}


@pytest.mark.parametrize("case", TABLE)
def test_what_follows_an_attempt(case):
    outcome, history, decision = TABLE[case]
    assert decide(outcome, history, Retry(attempts=3)) == decision


@pytest.mark.parametrize(
    ("retry", "seconds"), [(Retry(), 967), (Retry(attempts=3), 20), (Retry(5, 60, 1), 240)]
)
def test_a_slowdown_lasts_as_long_as_the_retries_span(retry, seconds):
    assert slowdown_seconds(retry) == seconds


@pytest.mark.parametrize("count", [2, 3, 8, 50])
def test_processes_reach_even_shares_and_then_ask_for_nothing(count):
    names = [f"p{n}" for n in range(count)]
    leases = dict.fromkeys(range(PARTITIONS), Lease("p0"))

    def ask(me):
        wanted = share_to_ask_for(leases, me, {name: False for name in names if name != me})
        leases.update(dict.fromkeys(wanted, Lease(me)))
        return wanted

    for name in names * 3:
        ask(name)

    shares = [sum(lease.process == name for lease in leases.values()) for name in names]
    assert max(shares) - min(shares) <= 1
    assert not any(map(ask, names))


def test_a_stalled_process_is_asked_for_all_that_it_has():
    leases = {partition: Lease("me" if partition % 2 else "stalled") for partition in range(PARTITIONS)}
    assert sorted(share_to_ask_for(leases, "me", {"stalled": True})) == list(range(0, PARTITIONS, 2))
