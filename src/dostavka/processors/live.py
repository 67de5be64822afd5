"""A processor as a subscription's batch handler."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dostavka.contracts import Command, Message
from dostavka.handling.context import HandlerContext
from dostavka.processors import internal
from dostavka.processors.clock import Clock
from dostavka.processors.internal import Forward, Internal, Wake
from dostavka.processors.key_state import KeyState, StatefulStep, steps_changed_error
from dostavka.processors.outgoing import Row, StepContext, row_for, write_rows
from dostavka.processors.plan import Plan
from dostavka.processors.run import Forwarded, Run
from dostavka.processors.sinks import Sink, json_line
from dostavka.processors.triggers import Trigger
from dostavka.store import processors
from dostavka.transports.answers import ReturnKey

log = logging.getLogger("dostavka")


class Batch(Run):
    """One call of the handler. If it fails, the worker undoes it and calls again with each half."""

    def __init__(self, plan: Plan, clock: Clock | None, ctx: HandlerContext) -> None:
        sql, name = ctx.transaction.sql, ctx.subscription.queue_name
        super().__init__(plan, clock.read(sql) if clock else 0)
        self._sql = sql
        self._subscription = name
        self.shared_headers = ctx.propagated_headers
        self._ctx = ctx
        """That of the message at hand."""
        self._rows: defaultdict[int, dict[str, processors.Stored]] = defaultdict(dict)
        """Those that have been read, by stage and key."""
        self._results: defaultdict[Sink[Any], list[tuple[Any, HandlerContext]]] = defaultdict(list)
        self._messages: list[Row] = []
        self._forwards: list[Row] = []
        self._late: list[str] = []
        self._settled: int | None = None if plan.reorders else 0
        self._has_lent_session = False

    def load_row(self, stage: int, key: str) -> processors.Stored:
        if key not in self._rows[stage]:
            self._load_rows(stage, [key])
        return self._rows[stage][key]

    def _load_rows(self, stage: int, keys: list[str]) -> None:
        found = processors.load(self._sql, self._subscription, stage, keys)
        self._rows[stage] |= {key: found.get(key, processors.NOTHING) for key in keys}

    def _save_rows(self) -> None:
        changes: defaultdict[int, dict[str, processors.Stored]] = defaultdict(dict)
        for stage, key, stored in self.close_keys():
            changes[stage][key] = stored
        for stage, rows in changes.items():
            processors.save(self._sql, self._subscription, stage, rows)

    def handle(self, contexts: Sequence[HandlerContext]) -> None:
        self._load_keys(contexts)
        for ctx in contexts:
            self._ctx = ctx
            self.calls.start_message()
            if isinstance(message := ctx.message, Internal):
                self._internal(message)
            else:
                self.take(ctx.delivery.key, ctx.decoded, self._return_key())
        with self._own_rights():
            self._save_rows()
        self._flush()

    def _load_keys(self, contexts: Sequence[HandlerContext]) -> None:
        """Read the rows of the messages' keys ahead, in one statement for each stage."""
        keys: defaultdict[int, set[str]] = defaultdict(set)
        for ctx in contexts:
            if isinstance(message := ctx.message, Internal):
                keys[message.stage].add(message.key)
            elif ctx.delivery.key is not None:
                keys[0].add(ctx.delivery.key)
        for stage, wanted in keys.items():
            if not 0 <= stage < len(self.plan.stages):
                raise steps_changed_error("a change of key")
            if self.plan.stages[stage].stateful is not None:
                self._load_rows(stage, list(wanted))

    def _return_key(self) -> ReturnKey | None:
        """Where the message belongs, if it answers one of this processor's own commands."""
        return ReturnKey.in_answer(self._ctx.properties.get("headers"), self.name)

    def _internal(self, message: Internal) -> None:
        if isinstance(message, Forward):
            self.arrive(Forwarded(*(getattr(message, name) for name in Forwarded._fields)))
        elif isinstance(message, Wake):
            if self.plan.stages[message.stage].stateful is None:
                raise steps_changed_error("timers or windows")
            self.wake(message.stage, message.key, message.idle)

    def note_forwarded_time(self, step: StatefulStep, key_state: KeyState, time: int) -> None:
        message = self._ctx.message
        assert isinstance(message, Forward)
        step.mark(key_state, message.number, self._idle, time)
        step.trust(key_state, message.settled)

    # What steps know.

    @property
    def name(self) -> str:
        return self._ctx.subscription.lasting_name

    @property
    def session(self) -> Any:
        self._has_lent_session = True
        return self._ctx.session

    @property
    def headers(self) -> Mapping[str, str]:
        return self._context().headers

    @property
    def command_id(self) -> str | None:
        message = self._ctx.message
        return message.command_id if isinstance(message, Forward) else self._ctx.command_id

    def message_trigger(self) -> Trigger:
        ctx = self._ctx
        return Trigger(ctx.idempotency_key, self.command_id, ctx.correlation_id, self.shared_headers)

    def _context(self, sender: tuple[int, str] | None = None) -> HandlerContext:
        """The context that what is produced just now is caused by."""
        if sender is None and self.calls.resumed is None:
            return self._ctx
        return StepContext(self._ctx, self.calls.resumed, sender)

    def _own_rights(self) -> AbstractContextManager[None]:
        """A step that has had the session may have taken a role that cannot write the library's tables."""
        return self._sql.dialect.own_rights(self._sql) if self._has_lent_session else nullcontext()

    # What they produce. It is all kept until the batch's end.

    def result(self, value: Any, sinks: list[Sink[Any]], sender: tuple[int, str] | None = None) -> None:
        context = self._context(sender if isinstance(value, Command) else None)
        for sink in sinks:
            self._results[sink].append((sink.prepare(value), context))

    def forward(self, forwarded: Forwarded) -> None:
        if self._settled is None:
            with self._own_rights():
                backlog = processors.backlog(self._sql, self._subscription, internal.TYPES)
            self._settled = (backlog.first or 1) - 1
        subscription = self._ctx.subscription
        lane = internal.lane(subscription.first_name, forwarded.stage, forwarded.key)
        message = Forward(
            lane=lane, number=self._ctx.delivery.seq, settled=self._settled, **forwarded._asdict()
        )
        self._forwards.append(row_for(self._context(), message) | {"route": internal.own_route(subscription)})

    def write(
        self,
        message: Message,
        command: bool,
        id: str | None,
        headers: Mapping[str, str] | None,
        sender: tuple[int, str],
    ) -> str:
        row = row_for(self._context(sender), message, command, id, headers)
        self._messages.append(row)
        return str(row["id"])

    def late(self, record: Any, sink: Any) -> None:
        if sink is None:
            self._late.append(json_line(record).decode())
        else:
            self.result(record, [sink])

    def _flush(self) -> None:
        write_rows(self._ctx, self._messages + self._forwards)
        if self._late:
            with self._own_rights():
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
