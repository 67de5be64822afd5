"""What a step is called for: a message, or something that an earlier message left for later."""

import hashlib
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

from dostavka.contracts import Message

_KEYS = uuid.UUID("0d5f4c0a-52a7-4f0e-8d1c-3a9b6e7f2c41").bytes


def idempotency_key(*parts: object) -> str:
    """The same parts always give the same key: their version 5 UUID, which `uuid.uuid5` is slow to spell."""
    name = "\x1f".join(map(str, parts)).encode()
    digits = hashlib.sha1(_KEYS + name, usedforsecurity=False).hexdigest()
    variant = "89ab"[int(digits[16], 16) & 3]
    return f"{digits[:8]}-{digits[8:12]}-5{digits[13:16]}-{variant}{digits[17:20]}-{digits[20:32]}"


class Trigger(NamedTuple):
    """The identity and the chain of one call of a step.

    A timer, or a value that waits for its turn, is handled along with whichever message comes next. So it is
    stored with a trigger of its own, as a JSON list of these fields.
    """

    idempotency_key: str
    command_id: str | None = None
    correlation_id: str | None = None
    headers: Mapping[str, str] | None = None
    """The propagated headers. None if they are not known, as for a timer that release 0.1 has set."""

    def for_timer(self, name: str) -> tuple[Any, ...]:
        """The fields of that of a timer which this call sets. A plain tuple is much quicker to write as JSON."""
        key = idempotency_key(self.idempotency_key, "timer", name)
        return key, None, self.correlation_id, self.headers


class Calls:
    """Tells apart the calls that one message leads to, such as one for each value of a `flat_map`."""

    def __init__(self) -> None:
        self.resumed: Trigger | None = None
        """Set while the calls are for a stored trigger, and not for the message at hand."""
        self._count = 0

    def start_message(self) -> None:
        self._count = 0

    def next(self) -> int:
        """Number a call, from 0."""
        self._count += 1
        return self._count - 1

    @contextmanager
    def resuming(self, trigger: Trigger | None) -> Iterator[None]:
        """Calls within it are counted apart, so a message's numbers do not depend on what else was due."""
        before = self.resumed, self._count
        if trigger is not None:
            self.resumed, self._count = trigger, 0
        try:
            yield
        finally:
            if trigger is not None:
                self.resumed, self._count = before


class Effects(Protocol):
    """What a step can know and do besides emitting results."""

    calls: Calls

    @property
    def name(self) -> str:
        """The processor's name, as it was before any rename."""

    @property
    def session(self) -> Any:
        """The application's session, in the batch's transaction."""

    @property
    def headers(self) -> Mapping[str, str]:
        """Those of the message at hand, or of the trigger that is resumed."""

    def trigger(self, call: int) -> Trigger:
        """That of the call with this number."""

    def write(
        self,
        message: Message,
        command: bool,
        id: str | None,
        headers: Mapping[str, str] | None,
        sender: tuple[int, str],
    ) -> str:
        """Publish an event or send a command, together with the changes of state. Return its id.

        `sender` is the stage and the stored key that a command's answer comes back to.
        """

    def late(self, record: Any, sink: Any) -> None:
        """Report a late event to its sink, or keep it for the operator if there is none."""
