"""The types of the decorators that declare handlers, so that a type checker compares handler and contract."""

from collections.abc import Callable
from typing import Protocol, TypedDict, TypeVar

from dostavka.declarations.context import Context
from dostavka.declarations.limit import Limit
from dostavka.declarations.retry import Retry

Argument = TypeVar("Argument", covariant=True)
Result = TypeVar("Result")


class HandlerDecorator(Protocol[Argument]):
    """Takes a function of `Argument` and a context, and returns that same function."""

    def __call__(self, handler: Callable[[Argument, Context], Result], /) -> Callable[..., Result]: ...


class HandlerOptions(TypedDict, total=False):
    """The keywords of `on` and `on_batch`, for their overloads."""

    subscription: str | None
    retry: Retry
    group: int
    timeout: float
    hold_key: bool
    revision: str | None
    limit: Limit | None
