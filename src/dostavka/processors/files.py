"""Runs a processor over JSON Lines, with no server. Keys and ids spill to disk, so memory stays flat."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from typing import IO, Any, Literal, NamedTuple

from dostavka.contracts import Decoded, Message, Reader, Upcaster, encode, spec_of
from dostavka.contracts.keys import new_id
from dostavka.errors import ConfigurationError, DostavkaError, Reject, summary
from dostavka.processors.key_state import KeyState, StatefulStep
from dostavka.processors.lines import Lines
from dostavka.processors.plan import Plan
from dostavka.processors.processor import Processor
from dostavka.processors.run import Forwarded, Run
from dostavka.processors.sinks import Sink, json_line
from dostavka.processors.state import Stateful
from dostavka.processors.times import FOR_EVER, time_in_microseconds
from dostavka.processors.triggers import Trigger, idempotency_key
from dostavka.processors.windows import Windowing
from dostavka.store.processors import Stored
from dostavka.store.scratch import Scratch, SeenIds, States


class Output(NamedTuple):
    """One thing that a `Pipe` has to show.

    Attributes:
        kind: A result, an event that came too late for its window, or the error of a line that failed.
        line: The number of the line that led to it, from 1. None for what comes out after the last line.
        data: One line of JSON for a result or a late event, and text for an error.
    """

    kind: Literal["result", "late", "error"]
    line: int | None
    data: str


class _FileRun(Run):
    """Runs a file's messages one by one. Each one's changes are saved before the next, or dropped if it fails."""

    def __init__(self, plan: Plan, states: States, max_size: int) -> None:
        super().__init__(plan)
        self._states = states
        self._max_size = max_size
        self.outputs: list[Output] = []
        """Those of the message at hand."""
        self._number: int | None = None
        self._decoded: Decoded | None = None

    def start(self, number: int | None, decoded: Decoded | None) -> None:
        """Turn to the message on the line of this number. Both are None after the last line."""
        self._number, self._decoded, self.outputs = number, decoded, []
        self.calls.start_message()

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def session(self) -> Any:
        raise ConfigurationError(
            "a file is piped with no database, so ctx.session is missing; test it in a Harness"
        )

    @property
    def headers(self) -> Mapping[str, str]:
        return {}

    @property
    def command_id(self) -> str | None:
        decoded = self._decoded
        return decoded.causation_id if decoded and decoded.causation_id and decoded.reply_to else None

    def load_row(self, stage: int, key: str) -> Stored:
        return self._states.load(stage, key)

    def save(self) -> None:
        for stage, key, stored in self.close_keys():
            self._states.save(stage, key, stored)

    def message_trigger(self) -> Trigger:
        if self._decoded is None:  # a window has closed after the last line
            return Trigger(idempotency_key(self.name, new_id()))
        return Trigger(idempotency_key(self.name, self._decoded.source, self._decoded.id), self.command_id)

    def result(self, value: Any, sinks: list[Sink[Any]], sender: tuple[int, str] | None = None) -> None:
        self.outputs.append(Output("result", self._number, json_line(value).decode()))

    def forward(self, forwarded: Forwarded) -> None:
        self.arrive(forwarded)

    def note_forwarded_time(self, step: StatefulStep, key_state: KeyState, time: int) -> None:
        step.observe(key_state, time, 0)  # nothing has shuffled a file

    def write(
        self,
        message: Message,
        command: bool,
        id: str | None,
        headers: Mapping[str, str] | None,
        sender: tuple[int, str],
    ) -> str:
        # It is refused here as it would be live.
        encoded = encode(message, source=self.plan.name, id=id, max_size=self._max_size)
        self.result({"send" if command else "publish": spec_of(type(message)).type, "data": message}, [])
        return encoded.id

    def late(self, record: Any, sink: Any) -> None:
        self.outputs.append(Output("late", self._number, json_line(record).decode()))


class Pipe:
    """Runs a processor over a file of JSON Lines, as `dostavka pipe` does. Iterate over it for the `Output`s.

    It needs no server and writes to no sink. A line that fails gives an error and changes no state, and the
    next lines are still read. At the end every window closes, and timers fire up to the file's latest time.

    Example:
        ```python
        with open("day.jsonl", "rb") as file:
            results = [output.data for output in Pipe(per_hour, file) if output.kind == "result"]
        ```

    Args:
        processor: It need not be attached. If it is, its service's upcasters and size limit apply.
        file: Open for reading bytes, with one message or one batch of CloudEvents on each line.
        until: Timers also fire up to this time, which must have a time zone.

    Attributes:
        lines: How many lines have been read so far. Reading is a block of lines ahead of the outputs.
        bytes: How many bytes have been read so far.
        handled: How many messages have been handled. A repeated id counts once.
        others: How many were of types that the processor does not read.
        unfired: How many timers were set for after the end, and so never fired.
    """

    def __init__(self, processor: Processor, file: IO[bytes], *, until: datetime | None = None) -> None:
        service = processor.service
        upcasters: Sequence[Upcaster] = service.upcasters if service else ()
        self._plan = plan = processor.plan
        self._reader = Reader(plan.contracts, upcasters, service.max_size if service else 1 << 20)
        # Only timers and expiry go by the file's latest time. Every window closes at the end.
        has_timers = any(stage.timed and isinstance(stage.stateful, Stateful) for stage in plan.stages)
        uses_stated_time = has_timers and not plan.time
        timed_envelopes = {spec.envelope for spec in self._reader.specs if uses_stated_time}
        self._lines = Lines(file, self._reader, timed_envelopes)
        self._latest = -FOR_EVER if until is None else time_in_microseconds("until=", until)
        self.on_block: Callable[[], None] = lambda: None
        """Called when all that has been read is done. The next read may have to wait."""
        self.lines = 0
        self.bytes = 0
        self.handled = 0
        self.others = 0
        self.unfired = 0

    def __iter__(self) -> Iterator[Output]:
        lines = self._lines
        with closing(Scratch()) as scratch:
            run = _FileRun(self._plan, scratch.states, self._reader.max_size)
            for entries in lines:
                self.lines, self.bytes, self.others = lines.count, lines.size, lines.others
                for line, place, decoded in entries:
                    if isinstance(decoded, Exception):
                        yield _failure(line, place, decoded)
                    elif not scratch.seen.has(decoded.id, decoded.source):
                        yield from self._handle(run, scratch.seen, line, place, decoded)
                self.on_block()
            if lines.latest_other is not None:
                self._latest = max(self._latest, time_in_microseconds("a message's time", lines.latest_other))
            for index, stage in enumerate(self._plan.stages):
                while stage.timed and (keys := scratch.states.take_due(index, 500)):
                    for key in keys:
                        yield from self._finish(run, index, key)

    def _handle(self, run: _FileRun, seen: SeenIds, line: int, place: str, decoded: Decoded) -> list[Output]:
        """Run one message. `place` says, in an error, where in its line it is."""
        run.start(line, decoded)
        try:
            time = run.take(decoded.key, decoded)
            run.save()
        except Exception as error:
            run.forget_keys()
            return [_failure(line, place, error)]
        # Only now, since a corrected copy may follow a message that fails.
        seen.add(decoded.id, decoded.source)
        self.handled += 1
        if time is not None and time > self._latest:
            self._latest = time
        return run.outputs

    def _finish(self, run: _FileRun, index: int, key: str) -> list[Output]:
        """Let a key's time run out, after the last line."""
        run.start(None, None)
        try:
            step, key_state, _ = run.open_key(index, key)
            if key_state.waiting:
                run.advance_to(index, key, max(entry[0] for entry in key_state.waiting) + 1)
            run.advance_to(index, key, FOR_EVER if isinstance(step, Windowing) else self._latest)
            self.unfired += len(key_state.timers)
            key_state.timers, key_state.expires = {}, None
            run.save()
        except Exception as error:
            run.forget_keys()
            return [_failure(None, f"key {key!r}: ", error)]
        return run.outputs


def _failure(line: int | None, place: str, error: Exception) -> Output:
    return Output(
        "error", line, place + summary(DostavkaError(error) if isinstance(error, Reject) else error)
    )
