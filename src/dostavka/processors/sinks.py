"""Where results go. Tables are in `tables`."""

import copy
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from pydantic_core import to_json

from dostavka.contracts import Message
from dostavka.declarations.context import Context
from dostavka.declarations.signatures import is_async
from dostavka.errors import ConfigurationError
from dostavka.handling.context import HandlerContext
from dostavka.processors.outgoing import row_for, write_rows

T = TypeVar("T", contravariant=True)

Of = type | tuple[type, ...]


class Sink(ABC, Generic[T]):
    """Where a processor's results go. Subclass it, with `write`, for a destination of your own.

    Args:
        of: The type or types of the results that it takes.
    """

    transactional = True
    """Whether its writes roll back with the batch. Other sinks are written last, so they seldom repeat."""

    def __init__(self, of: Of = object) -> None:
        self.of = of

    def prepare(self, result: T) -> Any:
        """Capture a result at the moment when it is produced. By default, as a deep copy.

        The result itself may be state that the key's next event changes before `write` is called.

        Args:
            result: One result of the processor.

        Returns:
            What `write` gets for it.
        """
        return copy.deepcopy(result)

    @abstractmethod
    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Write a batch's results, before its transaction commits. An exception undoes the batch.

        Args:
            prepared: What `prepare` returned for each result, in order, with the context of the message
                that led to it.
        """


class Publish(Sink[Any]):
    """Publishes each result that is an event, and sends each that is a command.

    They go through the outbox in the batch's transaction, so a crash neither loses nor repeats one.

    Args:
        of: The type or types of the results that it takes. By default, every event and command.
    """

    def __init__(self, *, of: Of = Message) -> None:
        super().__init__(of)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Put the batch's messages in the outbox, in one statement."""
        rows = [row_for(HandlerContext.of(ctx), message) for message, ctx in prepared]
        write_rows(HandlerContext.of(prepared[0][1]), rows)


class Call(Sink[T]):
    """Calls your function with each result.

    After a crash or a failed batch it may be called again with the same result. What it wrote through
    `ctx` was rolled back, so that is not repeated. For any other effect pass on `ctx.idempotency_key`,
    with something that tells one message's results apart.

    Args:
        function: A plain function of the result and the `Context` of the message that led to it.
        of: The type or types of the results that it takes.
    """

    transactional = False

    def __init__(self, function: Callable[[T, Context], object], *, of: Of = object) -> None:
        super().__init__(of)
        self._function = require_plain_function("Call", function)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Call the function with each of the batch's results, in order."""
        for result, ctx in prepared:
            self._function(result, ctx)


class JsonLines(Sink[Any]):
    """Appends each result to a file, as a line of JSON.

    Lines are on disk before the batch commits, so none is lost. After a crash or a failed commit the
    batch's lines can repeat, and a crash can leave one torn line.

    Args:
        path: The file, which is created if it is missing. Its folder must exist.
        of: The type or types of the results that it takes.
    """

    transactional = False

    def __init__(self, path: str | os.PathLike[str], *, of: Of = object) -> None:
        super().__init__(of)
        self._path = path

    def prepare(self, result: Any) -> bytes:
        """The result's line, made before a later event can change the result."""
        return json_line(result)

    def write(self, prepared: Sequence[tuple[Any, Context]]) -> None:
        """Append the batch's lines, and wait until they are on disk."""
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
    """A result as one line of JSON. Infinity and NaN become strings, and bytes base64."""
    return to_json(result, inf_nan_mode="strings", bytes_mode="base64") + b"\n"


F = TypeVar("F")


def require_plain_function(step: str, function: F) -> F:
    """The function, once it is known to be callable and not async. `step` names it in the error."""
    if not callable(function):
        raise ConfigurationError(f"{step} takes a function, not {type(function).__name__}")
    if is_async(function):
        raise ConfigurationError(f"{step} takes a plain function, also on an async engine; remove the async")
    return function
