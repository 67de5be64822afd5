"""Waits for the answers to many commands at once, with one thread and one statement for them all."""

import threading
import time
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field

from dostavka.errors import DatabaseError
from dostavka.store import answers as kept_answers
from dostavka.store.answers import KeptAnswer
from dostavka.transports import answers
from dostavka.waiting.listener import Listener, Patience

_LEAST_GAP = 0.005
"""Under a flood of answers or of new waiters, looks are at least this many seconds apart."""


@dataclass(eq=False)
class _Request:
    command_id: str
    deadline: float
    result: Future[KeptAnswer | None] = field(default_factory=Future)


class AnswerWaiter:
    """One for each service and process. Thread-safe."""

    def __init__(self, service_full_name: str, listener: Listener) -> None:
        self._service = service_full_name
        self._listener = listener
        self._lock = threading.Lock()
        self._requests: list[_Request] = []
        self._has_thread = False
        self._woken = threading.Event()
        self._patience = Patience()

    def request(self, command_id: str, timeout: float) -> Future[KeptAnswer | None]:
        """The answer, or None if a look after the timeout finds none. Cancel the result to stop waiting.

        If that last look fails, or any look meets an error that is no outage, the result has the error.
        """
        request = _Request(command_id, time.monotonic() + timeout)
        with self._lock:
            self._requests.append(request)
            if not self._has_thread:
                threading.Thread(target=self._serve, name="dostavka-answers", daemon=True).start()
                self._has_thread = True
        self._patience.reset()
        self._woken.set()
        return request.result

    def _serve(self) -> None:
        with self._listener.following(answers.signal(self._service), self._woken.set):
            while True:
                self._woken.clear()  # before the look, so that an answer kept during it is not missed
                if not (requests := self._open_requests()):
                    return
                has_worked = self._look(requests)
                time.sleep(_LEAST_GAP)
                if deadlines := [one.deadline for one in requests if not one.result.done()]:
                    pause = self._patience.next(has_worked and self._listener.is_listening)
                    self._woken.wait(min(pause, min(deadlines) - time.monotonic()))

    def _open_requests(self) -> list[_Request]:
        with self._lock:
            self._requests = [one for one in self._requests if not one.result.done()]
            self._has_thread = bool(self._requests)
            return list(self._requests)

    def _look(self, requests: list[_Request]) -> bool:
        """Settle the requests that have an answer or have run out of time. False if the database failed."""
        started = time.monotonic()
        found: dict[str, KeptAnswer] = {}
        failure: Exception | None = None
        try:
            command_ids = list({one.command_id for one in requests})
            found = self._listener.read(kept_answers.find, self._service, command_ids)
        except Exception as error:
            failure = error
        for request in requests:
            is_overdue = request.deadline <= started
            with suppress(InvalidStateError):  # its caller has just given up
                if failure is not None and (is_overdue or not isinstance(failure, DatabaseError)):
                    request.result.set_exception(failure)
                elif request.command_id in found or is_overdue:
                    request.result.set_result(found.get(request.command_id))
        return failure is None
