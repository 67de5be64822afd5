"""The one thread that does the socket work of all a service's connections. It lives while any is open."""

import logging
import threading
from collections.abc import Callable

from dostavka.transports.rabbitmq.compat import pika

OnCrash = Callable[[Exception], None]


class IOThread(threading.Thread):
    def __init__(self) -> None:
        super().__init__(name="dostavka-amqp", daemon=True)
        self.loop = pika.adapters.select_connection.IOLoop()
        self.is_ending = False
        self._lock = threading.Lock()
        self._users: set[OnCrash] = set()

    def add_user(self, on_crash: OnCrash) -> bool:
        """False if it is too late, because the last user has left."""
        with self._lock:
            if not self.is_ending:
                self._users.add(on_crash)
            return not self.is_ending

    def remove_user(self, on_crash: OnCrash) -> None:
        """On this thread."""
        with self._lock:
            self._users.discard(on_crash)
            if not self._users:
                self.is_ending = True
                self.loop.stop()

    def run(self) -> None:
        try:
            self.loop.start()
        except Exception as error:
            # pika does not say whose callback raised, so every connection ends and is opened again.
            with self._lock:
                self.is_ending = True
                users = list(self._users)
            for on_crash in users:
                on_crash(error)
        finally:
            self.loop.close()


class SharedIOThread:
    """Hands out the running thread, or starts one."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._thread: IOThread | None = None

    def acquire(self, on_crash: OnCrash) -> IOThread:
        with self._lock:
            thread = self._thread
            # In a forked child the parent's thread is not alive.
            if thread is None or not thread.is_alive() or not thread.add_user(on_crash):
                self._thread = thread = IOThread()
                thread.add_user(on_crash)
                thread.start()
            return thread


def _is_not_ours(_: logging.LogRecord) -> bool:
    return not isinstance(threading.current_thread(), IOThread)


# pika logs pages for a failure that we report in one line. The application's own use of pika still logs.
for _name in [name for name in logging.root.manager.loggerDict if name.startswith("pika.")]:
    logging.getLogger(_name).addFilter(_is_not_ours)
