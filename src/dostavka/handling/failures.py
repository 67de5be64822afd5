"""What a failed attempt leads to: a retry or a dead letter."""

import logging
import os
import traceback
from dataclasses import replace

from dostavka.declarations.retry import Retry
from dostavka.declarations.subscription import Handler
from dostavka.errors import ContractError, Reject, clean, summary
from dostavka.store.records import Delivery, Failure, Reason

log = logging.getLogger("dostavka")

_LIBRARIES = os.path.dirname(os.path.dirname(__file__)) + os.sep, os.path.dirname(os.__file__) + os.sep


def counted(
    seq: int,
    key: str | None,
    attempts: int,
    handler: Handler,
    reason: Reason,
    error: str,
    retry: Retry | None = None,
) -> Failure:
    """Spend one more attempt."""
    retry, attempts = retry or handler.retry, attempts + 1
    if attempts < retry.attempts:
        return Failure(seq, key, attempts, reason, error, delay=retry.pause(attempts))
    return Failure(seq, key, attempts, reason, error, passed=not handler.hold_key)


def of_error(delivery: Delivery, handler: Handler, error: BaseException) -> Failure:
    return replace(_of_error(delivery, handler, error), exception=error)


def _of_error(delivery: Delivery, handler: Handler, error: BaseException) -> Failure:
    detail = clean("".join(traceback.format_exception(error))[-8000:])
    seq, key, attempts = delivery.seq, delivery.key, delivery.attempts
    if isinstance(error, Reject):
        text = clean(str(error) or "rejected by its handler", 1000)
        return replace(
            counted(seq, key, attempts, handler, Reason.REJECTED, text, Retry(attempts=1)), detail=detail
        )
    retry = handler.retry.for_error(error)
    if delivery.probe:
        return Failure(
            seq, key, attempts, Reason.PROBE, summary(error), detail, retry.pause(max(1, attempts))
        )
    return replace(counted(seq, key, attempts, handler, Reason.FAILED, summary(error), retry), detail=detail)


def of_refusal(delivery: Delivery, error: ContractError) -> Failure:
    """It holds its key whatever the handler says: an upgraded worker may yet read it, in its turn."""
    return Failure(delivery.seq, delivery.key, delivery.attempts, Reason.CONTRACT, clean(str(error), 1000))


def report(queue: str, delivery: Delivery, failure: Failure) -> None:
    what = f"{queue}: {delivery.type!r} {delivery.id!r}"
    cause = failure.error if failure.exception is None else origin(failure.exception)
    fields = {
        "subscription": queue,
        "message_id": delivery.id,
        "type": delivery.type,
        "reason": failure.reason,
    }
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


def origin(error: BaseException) -> str:
    """An error's class and the application's line. Its text may quote the message, so only the database has it."""
    places = [
        f" at {name}:{line}"
        for frame, line in traceback.walk_tb(error.__traceback__)
        if not (name := frame.f_code.co_filename).startswith(_LIBRARIES) and "-packages" not in name
    ]
    return type(error).__name__ + "".join(places[-1:])
