"""Calls the hooks that belong to no message: plain ones on the caller's thread, async ones on the handlers' loop."""

import asyncio
import inspect
import logging
from collections.abc import Awaitable, Callable, Coroutine, Iterator
from concurrent import futures
from contextlib import AbstractAsyncContextManager, AbstractContextManager, ExitStack, contextmanager
from typing import Any, cast

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.signatures import is_async, name_of
from dostavka.errors import ConfigurationError, origin
from dostavka.handling.engine import Stack

log = logging.getLogger("dostavka")


def call_hook(service: Declaration, hook: Callable[..., object], *arguments: object) -> object:
    result = hook(*arguments)
    if inspect.isawaitable(result):
        return _on_handlers_loop(service, _awaited(result)).result()
    return result


async def _awaited(awaitable: Awaitable[object]) -> object:
    return await awaitable


def _on_handlers_loop(service: Declaration, coroutine: Coroutine[Any, Any, object]) -> futures.Future[object]:
    """An async client belongs to the loop on which it was opened, so that must be where handlers will use it."""
    runner = cast(Stack, service.database).runner(service.has_async_handlers)
    if (loop := getattr(runner, "loop", None)) is None:
        coroutine.close()
        raise ConfigurationError(
            f"a hook of {service.name} is async, and the service's engine is not; declare it with plain def"
        )
    return asyncio.run_coroutine_threadsafe(coroutine, loop)


def start_up(service: Declaration) -> ExitStack:
    """Run the start-up hooks. Closing the result shuts down, in the reverse order; so does a hook's error."""
    with ExitStack() as started:
        for hook, is_for_shutdown in service.hooks.lifespan:
            if is_for_shutdown:
                started.callback(_shut_down, hook, call_hook, service, hook)
                continue
            resource = call_hook(service, hook)
            # Some clients have both protocols, and only one of them works.
            wants_async = is_async(hook) or not isinstance(resource, AbstractContextManager)
            if isinstance(resource, AbstractAsyncContextManager) and wants_async:
                resource = _held_in_one_task(service, resource)
            if isinstance(resource, AbstractContextManager):
                resource.__enter__()
                started.callback(_shut_down, hook, resource.__exit__, None, None, None)
        return started.pop_all()


def _shut_down(hook: Callable[[], object], close: Callable[..., object], *arguments: object) -> None:
    """One resource's error must not leave the others open."""
    try:
        close(*arguments)
    except Exception as error:
        log.error("%s failed while shutting down: %s", name_of(hook), origin(error))


@contextmanager
def _held_in_one_task(service: Declaration, manager: AbstractAsyncContextManager[object]) -> Iterator[None]:
    """A task group or a cancel scope has to be left by the task that entered it."""
    entered, may_leave = futures.Future[object](), futures.Future[object]()

    async def hold() -> None:
        async with manager:
            entered.set_result(None)
            await asyncio.wrap_future(may_leave)

    left = _on_handlers_loop(service, hold())
    futures.wait([entered, left], return_when=futures.FIRST_COMPLETED)
    if not entered.done():
        left.result()  # raises the hook's error
    try:
        yield
    finally:
        if (
            may_leave.set_running_or_notify_cancel()
        ):  # unless its task group has failed, and cancelled the wait
            may_leave.set_result(None)
        left.result()
