"""A call that its caller can stop waiting for."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import Generic, TypeVar

T = TypeVar("T")


class BackgroundCall(Generic[T]):
    """A call on a thread of its own, so that a silent server or a slow function holds nothing up. It starts at once."""

    def __init__(self, function: Callable[[], T], thread_name: str = "dostavka-read") -> None:
        self._started_at = time.monotonic()
        self._outcome: Future[T] = Future()
        # A daemon, unlike a pool's thread, cannot keep the process from exiting.
        threading.Thread(target=self._call, args=(function,), name=thread_name, daemon=True).start()

    def _call(self, function: Callable[[], T]) -> None:
        try:
            self._outcome.set_result(function())
        except Exception as error:
            self._outcome.set_exception(error)

    @property
    def is_running(self) -> bool:
        """Whether it has neither returned nor raised yet."""
        return not self._outcome.done()

    def result(self, timeout: float) -> T:
        """What the call returns or raises. Raises `TimeoutError` once `timeout` seconds have passed since its start."""
        return self._outcome.result(max(0.0, self._started_at + timeout - time.monotonic()))
