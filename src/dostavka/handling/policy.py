"""The failure policy: what follows an attempt that did not commit. One pure function decides."""

from dataclasses import dataclass
from enum import Enum, auto

from dostavka.declarations.retry import Retry
from dostavka.store.records import Reason, Suspicion

FREE_INTERRUPTIONS = 10
"""How often a message may lose its transaction before that counts as an attempt."""
FAILING_KEYS = 20
"""A handler is slowed down once this many keys have each failed twice, with no success in between."""
SPARE_SPLITS = 4
"""A batch handler is slowed down after this many more failures in a row than finding one bad message takes."""
SHORTEST_SLOWDOWN = 20.0


class Outcome(Enum):
    """How an attempt ended."""

    RAISED = auto()  # the handler, an upcaster or the commit raised an error
    REJECTED = auto()  # the handler raised `Reject`
    ASKED_TO_WAIT = auto()  # the handler raised `RetryAfter`
    UNREADABLE = auto()  # the message fits none of this process's contracts
    TIMED_OUT = auto()
    INTERRUPTED = auto()  # a deadlock, or a connection that was lost or out of date
    NO_CONNECTION = auto()  # none could be opened
    PROCESS_DIED = auto()


class Action(Enum):
    RUN_AGAIN = auto()  # at once, with no attempt spent
    SPLIT = auto()  # run each half of the batch
    SUSPECT = auto()  # run it again, but so that the next death or timeout shows whose fault it is
    POSTPONE = auto()  # wait for the end of the slow-down, with no attempt spent
    DEFER = auto()  # wait for as long as the handler has asked, with no attempt spent
    RETRY = auto()
    DEAD_LETTER = auto()


@dataclass(frozen=True, slots=True)
class History:
    """What is known of a message, or of a batch's first, and of its handler."""

    attempts: int = 0
    """Those spent before this one."""
    interruptions: int = 0
    suspicion: int = Suspicion.NONE
    batch_size: int = 1
    is_probe: bool = False
    """Whether it ran to find out if a slowed-down handler works again."""
    is_excused: bool = False
    """Whether its time may have gone to something else, such as a frozen process or a silent database."""
    other_failing_keys: int = 0
    """Of its type, the other keys that have failed twice since the last success."""
    spare_splits_used: int = 0


@dataclass(frozen=True, slots=True)
class Decision:
    action: Action
    attempts: int = 0
    """Those spent, with this one."""
    reason: Reason = Reason.FAILED
    suspicion: Suspicion = Suspicion.NONE
    slows_handler: bool = False


def decide(outcome: Outcome, history: History, retry: Retry) -> Decision:
    """`retry` is the handler's policy for the error at hand."""
    if outcome is Outcome.NO_CONNECTION:
        return Decision(Action.RUN_AGAIN)
    if outcome is Outcome.INTERRUPTED and history.interruptions < FREE_INTERRUPTIONS:
        return Decision(Action.RUN_AGAIN)
    if outcome is Outcome.ASKED_TO_WAIT:
        return Decision(Action.DEFER, history.attempts, Reason.DEFERRED)
    if outcome is Outcome.UNREADABLE:
        return Decision(Action.DEAD_LETTER, history.attempts, Reason.CONTRACT)

    if outcome is Outcome.PROCESS_DIED:
        # Any message in the process may have killed it. Only one that ran alone takes the blame.
        if history.suspicion == Suspicion.ALONE:
            return _spend_attempt(history, retry, Reason.CRASHED, Suspicion.LIKELY)
        died_twice = history.suspicion >= Suspicion.STARTED
        return Decision(Action.SUSPECT, suspicion=Suspicion.LIKELY if died_twice else Suspicion.CLAIMED)

    if outcome is Outcome.TIMED_OUT:
        # This is stored, unlike a split, because the process restarts to end the stuck thread.
        is_excused = history.is_excused and history.suspicion == Suspicion.NONE
        if history.batch_size > 1 or is_excused:
            return Decision(Action.SUSPECT, suspicion=Suspicion.CLAIMED)

    if history.batch_size > 1:
        if outcome is not Outcome.REJECTED and history.spare_splits_used >= SPARE_SPLITS:
            return Decision(Action.POSTPONE, slows_handler=True)
        return Decision(Action.SPLIT)

    if outcome is Outcome.REJECTED:
        return Decision(Action.DEAD_LETTER, history.attempts + 1, Reason.REJECTED)
    if history.is_probe:
        return Decision(Action.RETRY, history.attempts, Reason.PROBE)
    if outcome is Outcome.TIMED_OUT:
        return _spend_attempt(history, retry, Reason.TIMEOUT, Suspicion.CLAIMED)
    return _spend_attempt(history, retry, Reason.FAILED, Suspicion.NONE)


def _spend_attempt(history: History, retry: Retry, reason: Reason, suspicion: Suspicion) -> Decision:
    attempts = history.attempts + 1
    if attempts >= retry.attempts:
        return Decision(Action.DEAD_LETTER, attempts, reason, suspicion)
    slows_handler = attempts >= 2 and history.other_failing_keys + 1 >= FAILING_KEYS
    return Decision(Action.RETRY, attempts, reason, suspicion, slows_handler)


def slowdown_seconds(retry: Retry) -> float:
    """How long a slow-down lasts if no probe succeeds. Then each waiting message gets its next attempt.

    An outage and a bug look alike. So a handler that allows long retries waits long for its dependency,
    and one that allows few gets its dead letters soon.
    """
    return max(SHORTEST_SLOWDOWN, retry.span)
