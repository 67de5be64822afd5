"""Turns a job's inbox rows into what its handlers get."""

import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

from pydantic_core import from_json

from dostavka.contracts import Decoded
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Handler, Subscription
from dostavka.errors import ContractError
from dostavka.handling.connections import ConnectionPool
from dostavka.handling.context import HandlerContext
from dostavka.handling.scheduler import Job, Scheduler
from dostavka.handling.transaction import HandlerTransaction, run_on_pool
from dostavka.store import inbox
from dostavka.store.records import Delivery

_DECODED_AT_ONCE = 32
_BYTES_LOADED_AHEAD = 2 << 20


class Unreadable(Exception):
    """Tells a message that fits no contract from a `ContractError` that its handler raised."""


class Decoder:
    """One subscription's. Thread-safe."""

    def __init__(
        self, service: Declaration, subscription: Subscription, scheduler: Scheduler, pool: ConnectionPool
    ) -> None:
        self._service = service
        self._subscription = subscription
        self._scheduler = scheduler
        self._pool = pool
        self._loading_ahead = threading.Lock()

    def decode(
        self, job: Job, transaction: HandlerTransaction, contexts: list[HandlerContext]
    ) -> tuple[Handler, ...]:
        """Fill `contexts` with the first message, and those of a batch that have its handler and headers."""
        by_contract, first = self._subscription.by_contract, job.deliveries[0]
        # Any number of messages can come to wait for a limit, and they must not keep large bodies in memory.
        if not self._subscription.limits:
            self._load_large_bodies(job)
        if not first.was_decoded_ahead and not job.handler.batch:
            self._decode_ahead(job)
        try:
            contexts.append(context := self._context_of(first, transaction))
        except ContractError as error:
            raise Unreadable(str(error)) from None
        handlers = by_contract[type(context.decoded.message)]
        job.handler = handlers[0]
        left_out = set()
        shared_headers = context.propagated_headers if job.handler.batch else None
        for delivery in job.deliveries[1:] if job.handler.batch else ():
            if delivery.lane in left_out:
                continue
            try:
                context = self._context_of(delivery, transaction)
            except Exception:  # it fails by itself, when it is the first of a job
                left_out.add(delivery.lane)
                continue
            # One transaction runs under one middleware call, so it must not hold two tenants' messages.
            has_same_handler = by_contract[type(context.decoded.message)] == handlers
            if has_same_handler and context.propagated_headers == shared_headers:
                contexts.append(context)
            else:
                delivery.decoded = context.decoded, context.properties  # for the batch that it will join
                left_out.add(delivery.lane)
        return handlers

    def _load_large_bodies(self, job: Job) -> None:
        """The dispatcher leaves them out. To read each alone would take a transaction for each."""
        first = job.deliveries[0]
        if job.handler.batch:
            self._load([one for one in job.deliveries if one.body is None])
        elif first.body is None and not first.suspicion and self._loading_ahead.acquire(blocking=False):
            try:
                self._load([first, *self._next_large()])
            finally:
                self._loading_ahead.release()

    def _next_large(self) -> Iterator[Delivery]:
        room = _BYTES_LOADED_AHEAD
        for delivery in self._scheduler.next_in_line(_DECODED_AT_ONCE):
            if delivery.body is None and not delivery.suspicion and delivery.size <= room:
                room -= delivery.size
                yield delivery

    def _load(self, deliveries: list[Delivery]) -> None:
        if not deliveries:
            return
        found = run_on_pool(self._pool, inbox.contents, self._subscription.queue_name, deliveries)
        for delivery in deliveries:
            if delivery.seq in found:
                delivery.body, delivery.properties = found[delivery.seq]

    def _decode_ahead(self, job: Job) -> None:
        """Decoding the next messages in one go takes a quarter of the time that it does between handlers."""
        if self._service.upcasters or job.deliveries[0].suspicion:
            return
        job.is_excused = True  # if a validator hangs now, it may be for another message
        for delivery in self._scheduler.next_in_line(_DECODED_AT_ONCE):
            if (
                delivery.was_decoded_ahead
                or delivery.suspicion
                or not delivery.body
                or not delivery.properties
            ):
                continue
            delivery.was_decoded_ahead = True
            with suppress(Exception):  # it fails again in its own job
                delivery.decoded = self._decode(delivery.body, delivery.properties)
        job.is_excused = False

    def preview(self, delivery: Delivery, transaction: HandlerTransaction) -> HandlerContext:
        """The context of a small message that has yet to run. Its own job need not decode it again."""
        assert delivery.body is not None and delivery.properties is not None
        if (ahead := delivery.decoded) is None:
            ahead = delivery.decoded = self._decode(delivery.body, delivery.properties)
            delivery.was_decoded_ahead = True
        decoded, properties = ahead
        return HandlerContext(
            self._service, self._subscription, transaction, delivery, decoded, delivery.body, properties
        )

    def _context_of(self, delivery: Delivery, transaction: HandlerTransaction) -> HandlerContext:
        body, stored = delivery.body, delivery.properties
        if body is None or stored is None:
            body, stored = run_on_pool(self._pool, inbox.content, self._subscription.queue_name, delivery)
        # Used once, since a handler may change the lists in a message.
        ahead, delivery.decoded = delivery.decoded, None
        decoded, properties = ahead or self._decode(body, stored)
        return HandlerContext(
            self._service, self._subscription, transaction, delivery, decoded, body, properties
        )

    def _decode(self, body: bytes, stored: bytes) -> tuple[Decoded, dict[str, Any]]:
        properties = from_json(stored)
        decode: Callable[[], Decoded] = partial(self._subscription.reader.decode, body, properties)
        # Upcasters are the application's code, and may block.
        return self._pool.runner.call_blocking(decode) if self._service.upcasters else decode(), properties
