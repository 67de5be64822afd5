"""Declaring a service's hooks: on publishing, on dead letters, and at start-up and shutdown."""

import inspect
from collections.abc import Callable
from typing import TypeVar

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.hooks import LifespanHook, PublishHook
from dostavka.declarations.signatures import is_async, name_of, require_arguments, require_manager_factory
from dostavka.errors import ConfigurationError
from dostavka.operations import DeadLetterDetail

P = TypeVar("P", bound=PublishHook)
D = TypeVar("D", bound=Callable[[DeadLetterDetail], object])
L = TypeVar("L", bound=Callable[[], object])


class HookedService(Declaration):
    """The decorators for hooks, which `Service` inherits."""

    def on_publish(self, hook: P) -> P:
        """Declare `hook(publication)`, called for each event and command that this service writes.

            @service.on_publish
            def add_tenant(publication: Publication) -> None:
                publication.headers.setdefault("tenant", current_tenant.get())

        It runs in the writer's thread and context, before the message is encoded, and its error reaches the
        writer. The transaction may still roll back, so the message may never exist.

        Args:
            hook: A plain function. If it returns a context manager, that is held around the encoding.
        """
        require_arguments(hook, "publication")
        require_manager_factory(hook)
        if is_async(hook):
            raise ConfigurationError(
                f"{name_of(hook)} is async, and a message is encoded with no await; declare it with plain def"
            )
        self.hooks.publish.append(hook)
        return hook

    def on_dead_letter(self, hook: D) -> D:
        """Declare `hook(letter)`, called for each dead letter of the service's inboxes and outbox.

        One of the service's running processes calls it, about a second after the letter is stored, on a thread
        that no message waits for. If it raises, takes over a minute, or its process dies, all the hooks are
        called again for that letter after a minute. So none is missed, and one may be reported twice.

        Args:
            hook: Takes an `operations.DeadLetterDetail`. On an async engine it may be async.
        """
        _require_no_yield(hook)
        self._check_hook(hook, "letter")
        self.hooks.dead_letter.append(hook)
        return hook

    def on_startup(self, hook: L) -> L:
        """Declare `hook()`, called in each process that runs the service, before its first message.

            @service.on_startup
            @contextmanager
            def open_client() -> Iterator[None]:
                with httpx.Client() as resources.client:
                    yield

        If it raises, what has been started is shut down, and the service does not run.

        Args:
            hook: On an async engine it may be async, and runs on the handlers' event loop. If it returns a
                context manager, that is held until shutdown.
        """
        require_manager_factory(hook)
        self._check_hook(hook)
        self.hooks.lifespan.append(LifespanHook(hook, is_for_shutdown=False))
        return hook

    def on_shutdown(self, hook: L) -> L:
        """Declare `hook()`, called when the service stops, once its handlers have finished or been given up.

        The last one declared runs first. Its error is logged, and the others still run. A crash skips them all.

        Args:
            hook: On an async engine it may be async, and runs on the handlers' event loop.
        """
        _require_no_yield(hook)
        self._check_hook(hook)
        self.hooks.lifespan.append(LifespanHook(hook, is_for_shutdown=True))
        return hook

    def _check_hook(self, hook: Callable[..., object], *arguments: str) -> None:
        require_arguments(hook, *arguments)
        self.database.check_handler(hook)


def _require_no_yield(hook: Callable[..., object]) -> None:
    inner = inspect.unwrap(hook)
    if inspect.isgeneratorfunction(inner) or inspect.isasyncgenfunction(inner):
        raise ConfigurationError(
            f"{name_of(hook)} yields, so calling it would run nothing; to hold a resource, use on_startup"
        )
