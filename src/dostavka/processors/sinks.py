"""Where results go. Tables are in `tables`."""

import copy
import inspect
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from dostavka.contracts import Message
from dostavka.errors import ConfigurationError
from dostavka.handling.context import Context
from dostavka.publishing.drafts import draft

T = TypeVar("T", contravariant=True)

Of = type | tuple[type, ...]


class Sink(ABC, Generic[T]):
    """Takes the results that are instances of `of`."""

    transactional = True
    """If not, it is written last, when little can still undo the batch."""

    def __init__(self, of: Of = object) -> None:
        self.of = of

    def prepare(self, result: T) -> Any:
        """A copy to write later. The result itself may be state that the key's next event changes."""
        return copy.deepcopy(result)

    @abstractmethod
    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Write a batch's results in order. Each comes with the context of the message that led to it."""


class Publish(Sink[Any]):
    """Publishes events and sends commands, through the outbox."""

    def __init__(self, *, of: Of = Message) -> None:
        super().__init__(of)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        write_messages([(message, None, None, ctx) for message, ctx in prepared])


class Call(Sink[T]):
    """Calls `function(result, ctx)`. Only what it does through `ctx` commits with the receipt."""

    transactional = False

    def __init__(self, function: Callable[[T, Context], object], *, of: Of = object) -> None:
        super().__init__(of)
        self._function = plain("Call", function)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        for result, ctx in prepared:
            self._function(result, ctx)


class JsonLines(Sink[Any]):
    """Appends a line for each result. Lines are on disk before the receipt commits, so they can repeat."""

    transactional = False

    def __init__(self, path: str | os.PathLike[str], *, of: Of = object) -> None:
        super().__init__(of)
        self._path = path

    def prepare(self, result: Any) -> bytes:
        return json_line(result)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        with open(self._path, "a+b") as file:
            lines = b"".join(line for line, _ in prepared)
            if file.tell():
                file.seek(-1, os.SEEK_END)
                if file.read(1) != b"\n":  # a crash tore the last line, which must not spoil the next
                    lines = b"\n" + lines
            file.write(lines)  # one write, so that workers' lines do not mix
            file.flush()
            os.fsync(file.fileno())


def json_line(result: object) -> bytes:
    return to_json(result, inf_nan_mode="strings", bytes_mode="base64") + b"\n"


def write_messages(
    messages: Sequence[tuple[Message, bool | None, str | None, Context]], route: str | None = None
) -> None:
    """Write each message, as a command or not and with its id, as caused by its context. One statement."""
    drafts = [
        draft(ctx.service, [message], command=command, id=id, cause=ctx)
        for message, command, id, ctx in messages
    ]
    if drafts:
        drafts[0].rows = [one.rows[0] | ({"route": route} if route else {}) for one in drafts]
        messages[0][3].unit.write(drafts[0].write)


F = TypeVar("F")


def plain(step: str, function: F) -> F:
    if not callable(function):
        raise ConfigurationError(f"{step} takes a function, not {type(function).__name__}")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise ConfigurationError(f"{step} takes a plain function, also on an async engine; remove the async")
    return function
