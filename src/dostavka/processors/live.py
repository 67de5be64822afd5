"""A processor as a subscription's batch handler."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from dostavka.contracts import Message
from dostavka.delivery.context import Context
from dostavka.processors import internal
from dostavka.processors.clock import Clock
from dostavka.processors.internal import Forward, Internal, Wake
from dostavka.processors.plan import Plan
from dostavka.processors.run import Run
from dostavka.processors.sinks import Sink, json_line, write_messages
from dostavka.processors.slot import other_step
from dostavka.store import processors

log = logging.getLogger("dostavka")


class Batch(Run):
    """One call of the handler. If it fails, the worker undoes it and calls again with each half."""

    def __init__(self, plan: Plan, clock: Clock | None, ctx: Context) -> None:
        sql, name = ctx.unit.sql, ctx.subscription.queue_name
        super().__init__(plan, sql, name, clock.read(sql) if clock else 0)
        self._ctx = ctx
        self._results: defaultdict[Sink[Any], list[tuple[Any, Context]]] = defaultdict(list)
        self._messages: list[tuple[Message, bool | None, str | None, Context]] = []
        self._forwards: list[tuple[Message, bool | None, str | None, Context]] = []
        self._late: list[str] = []
        self._settled: int | None = None if plan.reorders else 0

    def handle(self, contexts: Sequence[Context]) -> None:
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
        stage, key = message.stage, message.key
        timed = self.plan.stages[stage].timed
        if self.plan.stages[stage].keeper is not None:
            keeper, slot, emit = self.open(stage, key)
            if isinstance(message, Forward) and timed:
                slot.waiting.append([message.number, message.time, message.kind, message.value])
            # Workers send values on in any order. Taking them by inbox number, once no earlier one can
            # still come, gives this key the very order that a file of the same messages would.
            waiting = sorted(slot.waiting, key=lambda entry: entry[0])
            slot.waiting = [entry for entry in waiting if timed and entry[0] > message.settled]
            for _, time, kind, text in waiting[: len(waiting) - len(slot.waiting)]:
                self.arrive(stage, key, time, kind, text)
            if isinstance(message, Wake):
                keeper.wake(slot, message.idle, emit, self)
        if isinstance(message, Forward) and not timed:
            self.arrive(stage, key, message.time, message.kind, message.value)

    def result(self, value: Any, sinks: list[Sink[Any]]) -> None:
        for sink in sinks:
            self._results[sink].append((sink.prepare(value), self._ctx))

    def forward(self, stage: int, key: str, time: int | None, kind: str, text: str) -> None:
        if self._settled is None:
            self._settled = (
                processors.first_unhandled(self._sql, self._subscription, internal.TYPES) or 1
            ) - 1
        message = Forward(
            lane=internal.lane(self.plan.name, stage, key),
            stage=stage,
            key=key,
            settled=self._settled,
            number=self._ctx.delivery.seq,
            time=time,
            kind=kind,
            value=text,
        )
        self._forwards.append((message, False, None, self._ctx))

    def write(self, message: Message, command: bool, id: str | None) -> None:
        self._messages.append((message, command, id, self._ctx))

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
