"""Steps' results under the harness.

A test's database may have only one connection, or one transaction that must never commit. So a result is
kept in memory while its handler runs, and written to the table when the attempt has ended.
"""

from concurrent.futures import Future

from dostavka.store import steps
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Delivery, StepAddress, StepResult
from dostavka.testing.crashes import Crash, CrashPlan


class HarnessSteps:
    """A `StepStore`. Call `load` before each job, and `save` after it."""

    def __init__(self, connection: LibraryConnection, crash_plan: CrashPlan | None) -> None:
        self._connection = connection
        self._crash_plan = crash_plan
        self._known: dict[tuple[int, str], str] = {}
        """By message number and step name."""
        self._new: list[StepResult] = []
        self._messages_with_steps: set[int] = set()

    def load(self, deliveries: list[Delivery]) -> None:
        """From the table, since a replay or `forget` may have removed some."""
        self._known = {
            (delivery.seq, row.name): row.text
            for delivery in deliveries
            if delivery.seq in self._messages_with_steps
            for row in self._connection.run(steps.of_message, delivery.seq)
        }

    def save(self) -> None:
        while self._new:
            self._connection.run(steps.add_if_new, self._new.pop(0))

    def find(self, subscription: str, step: StepAddress) -> Future[str | None]:
        answer: Future[str | None] = Future()
        answer.set_result(self._known.get((step.seq, step.name)))
        return answer

    def record(self, result: StepResult) -> Future[str]:
        self._new.append(result)
        self._messages_with_steps.add(result.step.seq)
        answer: Future[str] = Future()
        if self._crash_plan is not None and self._crash_plan.crashes_after_step(result.step):
            answer.set_exception(
                Crash(f"hostile mode lost this transaction after the step {result.step.name!r}")
            )
        else:
            answer.set_result(result.text)
        return answer

    def tend(self) -> None:
        """`save` leaves nothing to catch up on."""

    def close(self) -> None:
        """The connection is the stepper's."""
