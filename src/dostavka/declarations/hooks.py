"""The application's code that runs around the library's: middleware and hooks."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from dostavka.contracts import Message
from dostavka.declarations.context import Context

Middleware = Callable[[Context], AbstractContextManager[Any, Any] | AbstractAsyncContextManager[Any, Any]]


@dataclass(slots=True)
class Publication:
    """An event or command that is about to be encoded, as a publish hook sees it.

    Attributes:
        message: The event or command.
        cause: The context of the message whose handler is writing it, where that is known.
        headers: The propagated headers, and those that the caller gave. The hook may change them.
        extensions: CloudEvents extension attributes to add, for tracing. They are left out if the message
            would be too large with them.
        id: None until the message is encoded.
    """

    message: Message
    cause: Context | None
    headers: dict[str, str]
    extensions: dict[str, str] = field(default_factory=dict)
    id: str | None = None


PublishHook = Callable[[Publication], object]


class LifespanHook(NamedTuple):
    """A start-up or shutdown hook. One list holds both, so that they unwind in the reverse of their order."""

    function: Callable[[], object]
    is_for_shutdown: bool


class HasMiddleware(Protocol):
    """A router, as the engine sees it."""

    middleware: list[Middleware]


@dataclass(slots=True)
class Hooks:
    """One service's, each kind in the order of declaration."""

    middleware: list[Middleware] = field(default_factory=list)
    publish: list[PublishHook] = field(default_factory=list)
    dead_letter: list[Callable[[Any], object]] = field(default_factory=list)
    lifespan: list[LifespanHook] = field(default_factory=list)
