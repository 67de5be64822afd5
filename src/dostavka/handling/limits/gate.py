"""A worker's part: finds a decoded message's bucket, and lets it start or sends it to wait."""

import threading
from contextlib import suppress
from typing import Any

from pydantic_core import PydanticSerializationError

from dostavka.contracts.keys import key_text
from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError, TransactionError
from dostavka.handling.connections import ConnectionPool
from dostavka.handling.context import HandlerContext
from dostavka.handling.decoding import Decoder
from dostavka.handling.limits.buckets import bucket_of
from dostavka.handling.scheduler import Job, Scheduler
from dostavka.handling.transaction import HandlerTransaction

_SORTED_AT_ONCE = 512
_ONLY_READS = (
    "the function in Limit(per=) runs before the handler's transaction, and may only read its message;"
    " put the tenant in a field or a header"
)


class Throttled(Exception):
    """The job's first message has no permit, and nothing of it has run."""


class _NoTransaction(HandlerTransaction):
    def __init__(self, pool: ConnectionPool) -> None:
        super().__init__(pool, 0.0)
        self.refusal = _ONLY_READS

    @property
    def session(self) -> Any:
        raise TransactionError(_ONLY_READS)


class Gate:
    """One subscription's. Thread-safe."""

    def __init__(
        self, subscription: Subscription, scheduler: Scheduler, decoder: Decoder, pool: ConnectionPool
    ) -> None:
        self._subscription = subscription
        self._scheduler = scheduler
        self._decoder = decoder
        self._no_transaction = _NoTransaction(pool)
        self._sorting = threading.Lock()

    def admit(self, job: Job, contexts: list[HandlerContext]) -> None:
        """Raise `Throttled` unless the job may run. A batch keeps only the messages of its first one's tenant."""
        bucket = self._sort(contexts[0])
        if bucket is not None and len(contexts) > 1:
            contexts[:] = self._of_bucket(contexts, bucket)
        if job.permit is not None and job.permit.bucket != bucket:
            self._scheduler.give_back_permit(job)  # the message was stored by code with other limits
        if bucket is None or job.permit is not None:
            return
        job.permit = self._scheduler.try_permit(bucket, contexts[0].delivery.seq)
        if job.permit is None:
            self._sort_ahead(job)
            raise Throttled

    def _of_bucket(self, contexts: list[HandlerContext], bucket: str) -> list[HandlerContext]:
        kept, left_out = [], set()
        for context in contexts:
            if context.delivery.lane not in left_out and self._sort(context) == bucket:
                kept.append(context)
            else:
                left_out.add(context.delivery.lane)
        return kept

    def _sort(self, context: HandlerContext) -> str | None:
        """The message's bucket, which is noted in its delivery. None if its handler has no limit."""
        delivery = context.delivery
        if not delivery.is_sorted:
            delivery.bucket, delivery.is_sorted = self._find_bucket(context), True
        return delivery.bucket

    def _find_bucket(self, context: HandlerContext) -> str | None:
        message = context.decoded.message
        if (limited := self._subscription.limited.get(type(message))) is None:
            return None
        name, per = limited[0], limited[1].per
        if per is None:
            return bucket_of(name, None)
        if isinstance(per, str):
            tenant = getattr(message, per)
        else:
            transaction, context.transaction = context.transaction, self._no_transaction
            try:
                tenant = per(message, context)
            finally:
                context.transaction = transaction
        try:
            return bucket_of(name, key_text(tenant))
        except PydanticSerializationError:
            raise ConfigurationError(
                f"Limit(per=) gave a {type(tenant).__name__}, which no other process could recognise;"
                " return the tenant's id, such as a string, a number or a UUID"
            ) from None

    def _sort_ahead(self, job: Job) -> None:
        """A throttled tenant may have a great backlog. Sorting it here is far cheaper than a job for each."""
        if job.deliveries[0].suspicion or not self._sorting.acquire(blocking=False):
            return
        job.is_excused = True  # if the application's code hangs now, it is for another message
        try:
            for delivery in self._scheduler.next_in_line(_SORTED_AT_ONCE):
                if delivery.is_sorted or delivery.suspicion or not delivery.body or not delivery.properties:
                    continue
                with suppress(Exception):  # it fails again in its own job
                    self._sort(self._decoder.preview(delivery, self._no_transaction))
        finally:
            job.is_excused = False
            self._sorting.release()
        self._scheduler.line_up()
