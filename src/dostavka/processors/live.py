"""A processor as a subscription's batch handler."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dostavka.contracts import Message
from dostavka.handling.context import HandlerContext
from dostavka.processors import internal
from dostavka.processors.clock import Clock
from dostavka.processors.internal import Forward, Internal, Wake
from dostavka.processors.key_state import KeyState, StatefulStep, other_step
from dostavka.processors.plan import Plan
from dostavka.processors.run import Moved, Run
from dostavka.processors.sinks import Sink, json_line, write_messages
from dostavka.store import processors

log = logging.getLogger("dostavka")


class Batch(Run):
    """One call of the handler. If it fails, the worker undoes it and calls again with each half."""

    def __init__(self, plan: Plan, clock: Clock | None, ctx: HandlerContext) -> None:
        sql, name = ctx.transaction.sql, ctx.subscription.queue_name
        super().__init__(plan, sql, name, clock.read(sql) if clock else 0)
        self._ctx = ctx
        self.headers = ctx.propagated_headers
        self._results: defaultdict[Sink[Any], list[tuple[Any, HandlerContext]]] = defaultdict(list)
        self._messages: list[tuple[Message, bool | None, str | None, HandlerContext]] = []
        self._forwards: list[tuple[Message, bool | None, str | None, HandlerContext]] = []
        self._late: list[str] = []
        self._settled: int | None = None if plan.reorders else 0

    def handle(self, contexts: Sequence[HandlerContext]) -> None:
        keys: defaultdict[int, set[str]] = defaultdict(set)
        for ctx in contexts:
            if isinstance(message := ctx.message, Internal):
                keys[message.stage].add(message.key)
            elif ctx.delivery.key is not None:
                keys[0].add(ctx.delivery.key)
        for stage, wanted in keys.items():
            if not 0 <= stage < len(self.plan.stages):
                raise other_step("a change of key")
            self.load(stage, wanted)
        for ctx in contexts:
            self._ctx = ctx
            if isinstance(message := ctx.message, Internal):
                self._internal(message)
            else:
                self.feed(0, ctx.delivery.key, message, self.plan.time_of(ctx.decoded))
        self.save()
        self._flush()

    def _internal(self, message: Internal) -> None:
        if isinstance(message, Forward):
            self.arrive(Moved(*(getattr(message, name) for name in Moved._fields)))
        elif isinstance(message, Wake):
            if self.plan.stages[message.stage].stateful is None:
                raise other_step("timers or windows")
            self.wake(message.stage, message.key, message.idle)

    def sighted(self, step: StatefulStep, key_state: KeyState, time: int) -> None:
        message = self._ctx.message
        assert isinstance(message, Forward)
        step.mark(key_state, message.number, self._idle, time)
        step.trust(key_state, message.settled)

    def result(self, value: Any, sinks: list[Sink[Any]]) -> None:
        for sink in sinks:
            self._results[sink].append((sink.prepare(value), self._ctx))

    def forward(self, moved: Moved) -> None:
        if self._settled is None:
            self._settled = (processors.backlog(self._sql, self._subscription, internal.TYPES).first or 1) - 1
        lane = internal.lane(self._ctx.subscription.first_name, moved.stage, moved.key)
        message = Forward(lane=lane, number=self._ctx.delivery.seq, settled=self._settled, **moved._asdict())
        self._forwards.append((message, False, None, self._ctx))

    def write(self, message: Message, command: bool, id: str | None) -> None:
        # A copy, since it may hold state that the key's next event changes.
        self._messages.append((message.model_copy(deep=True), command, id, self._ctx))

    def late(self, record: Any, sink: Any) -> None:
        if sink is None:
            self._late.append(json_line(record).decode())
        else:
            self.result(record, [sink])

    def _flush(self) -> None:
        write_messages(self._messages)
        if self._forwards:
            write_messages(self._forwards, internal.own_route(self._ctx.subscription))
        if self._late:
            processors.add_late(self._sql, self._subscription, self._late)
        for sink in sorted(self._results, key=lambda sink: not sink.transactional):
            sink.write(self._results[sink])
        if self._late:
            log.warning(
                "%s: %d came too late for their windows; see `dostavka state late APP %s`",
                self._subscription,
                len(self._late),
                self.plan.name,
            )
