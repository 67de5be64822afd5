"""Reads the services side by side, so that one database that is down or silent costs only its own part."""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, TypeVar

from dostavka.background import BackgroundCall
from dostavka.declarations.declaration import Declaration
from dostavka.errors import ConfigurationError, DostavkaError, summary

T = TypeVar("T")

_MAX_STUCK = 4


class Fleet:
    """The console's services, by name. Thread-safe."""

    def __init__(self, services: Sequence[Declaration], timeout: float) -> None:
        self.services: dict[str, Declaration] = {}
        for service in services:
            if not isinstance(service, Declaration):
                raise ConfigurationError(f"the console shows services, and got a {type(service).__name__}")
            if self.services.setdefault(service.name, service) is not service:
                raise ConfigurationError(f"two services are named {service.name}; give each its own console")
        if not services:
            raise ConfigurationError("name the services to show, as in Console(shop, catalog, token=...)")
        self._timeout = timeout
        self._lock = threading.Lock()
        # For each service, the reads that were given up on and still run, with when that was.
        self._stuck: dict[str, dict[BackgroundCall[Any], float]] = {name: {} for name in self.services}
        self._changing = {name: threading.Lock() for name in self.services}

    @contextmanager
    def changing(self, services: Iterable[Declaration]) -> Iterator[None]:
        """Lets one request at a time repair a service's messages. Locks go by name, so two cannot deadlock."""
        with ExitStack() as locks:
            for name in sorted({service.name for service in services}):
                locks.enter_context(self._changing[name])
            yield

    def read(
        self, names: Collection[str], question: Callable[[Declaration], T]
    ) -> tuple[dict[str, T], dict[str, str]]:
        """The answers, and why the other services gave none."""
        calls = {
            name: BackgroundCall(partial(question, self.services[name]))
            for name in names
            if not self._is_silent(name)
        }
        answers: dict[str, T] = {}
        failures = dict.fromkeys(names, f"its database did not answer within {self._timeout:g} s")
        for name, call in calls.items():
            try:
                answers[name] = call.result(self._timeout)
            except DostavkaError as error:
                failures[name] = summary(error)
            except TimeoutError:
                with self._lock:
                    self._stuck[name][call] = time.monotonic()
            else:
                del failures[name]
        return answers, failures

    def _is_silent(self, name: str) -> bool:
        """Pages refresh themselves, and must not pile threads and connections onto a silent database."""
        with self._lock:
            self._stuck[name] = stuck = {
                call: at for call, at in self._stuck[name].items() if call.is_running
            }
            is_recent = any(time.monotonic() - at < 3 * self._timeout for at in stuck.values())
            return is_recent or len(stuck) >= _MAX_STUCK
