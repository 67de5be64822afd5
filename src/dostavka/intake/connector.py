"""Declares queues and opens consumers on short-lived threads, since a dead node can take a minute to fail."""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Future

from dostavka.transports.port import Broker, Consumer, Queue

AT_ONCE = 4
"""Enough to connect fifty subscriptions in a moment, without fifty threads."""
HANGING = 1.0
"""An attempt that has taken this many seconds no longer counts, so it keeps no other waiting."""


class Connector:
    """For the intake thread only."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._started_at: dict[Future[Consumer | None], float] = {}

    @property
    def is_busy(self) -> bool:
        recent = time.monotonic() - HANGING
        self._started_at = {
            attempt: at for attempt, at in self._started_at.items() if at > recent and not attempt.done()
        }
        return len(self._started_at) >= AT_ONCE

    def start(
        self, queue: Queue, wake: Callable[[], None], *, declare: bool, consume: bool
    ) -> Future[Consumer | None]:
        """`wake` is called when the attempt ends, and later whenever its consumer has news."""
        attempt: Future[Consumer | None] = Future()
        attempt.add_done_callback(lambda _: wake())
        self._started_at[attempt] = time.monotonic()

        def connect() -> None:
            try:
                if declare:
                    self._broker.declare(queue)
                attempt.set_result(self._broker.consumer(queue, wake) if consume else None)
            except Exception as error:
                attempt.set_exception(error)

        self.run(connect)
        return attempt

    def run(self, connect: Callable[[], None]) -> None:
        # Not a ThreadPoolExecutor, whose threads would keep the process from exiting.
        threading.Thread(target=connect, name="dostavka-connect", daemon=True).start()


def discard(attempt: Future[Consumer | None]) -> None:
    """Close the consumer of an attempt that is no longer wanted, whenever it opens."""

    def close(_: object) -> None:
        if attempt.exception() is None and (consumer := attempt.result()):
            consumer.close(wait=False)

    attempt.add_done_callback(close)
