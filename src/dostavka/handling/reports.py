"""What is stored and what is logged of a failed attempt."""

import logging
import traceback

from dostavka import tracebacks
from dostavka.declarations.subscription import Handler
from dostavka.errors import Reject, clean, origin, summary
from dostavka.handling.policy import Action, Decision
from dostavka.store.records import Delivery, Failure, Reason

log = logging.getLogger("dostavka")


def failure_of(
    delivery: Delivery, handler: Handler, decision: Decision, cause: BaseException | str
) -> Failure:
    """The row to store for a retry or a dead letter. `cause` is the error, or words where none was raised."""
    error = None if isinstance(cause, str) else cause
    if error is None:
        text = clean(str(cause), 1000)
    elif isinstance(error, Reject):
        text = clean(str(error) or "rejected by its handler", 1000)
    else:
        text = summary(error)
    is_dead = decision.action is Action.DEAD_LETTER
    retry = handler.retry if error is None else handler.retry.for_error(error)
    # A schedule's runs often share one key, and a failed run must not stop the later ones.
    may_be_passed = is_dead and (not handler.hold_key or delivery.is_scheduled)
    # An unreadable message holds its key whatever the handler says: a newer worker may yet read it, in turn.
    releases_key = may_be_passed and decision.reason is not Reason.CONTRACT
    return Failure(
        delivery.seq,
        delivery.key,
        decision.attempts,
        decision.reason,
        text,
        detail="" if error is None else clean("".join(traceback.format_exception(error))[-8000:]),
        delay=None if is_dead else retry.pause(max(1, decision.attempts)),
        releases_key=releases_key,
        suspicion=decision.suspicion,
        exception=error,
    )


def report(queue: str, delivery: Delivery, failure: Failure) -> None:
    what = f"{queue}: {delivery.type!r} {delivery.id!r}"
    cause = failure.error if failure.exception is None else origin(failure.exception)
    fields = {
        "subscription": queue,
        "message_id": delivery.id,
        "type": delivery.type,
        "reason": failure.reason,
    }
    if failure.exception is not None:
        tracebacks.show(failure.exception)
    if failure.delay is None:
        log.error(
            "%s is a dead letter (%s): %r; see `dostavka dead show`",
            what,
            failure.reason,
            cause,
            extra=fields,
        )
    else:
        log.warning(
            "%s failed attempt %d, next in %.1f s: %r; see `dostavka trace`",
            what,
            delivery.attempts + 1,
            failure.delay,
            cause,
            extra=fields,
        )
