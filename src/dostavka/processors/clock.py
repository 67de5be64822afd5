"""The idle clock, and the task that wakes quiet keys by it.

A key may only seem quiet because its next event is stuck on the way. So the clock counts just the time
in which nothing is: outboxes, broker, intake and inbox have caught up. It lives in the database, and any
process may move it. A wake is an ordinary inbox message, behind all that its key has already received.
"""

from typing import NamedTuple

from pydantic_core import to_json

from dostavka.contracts import encode
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import BrokerUnavailable
from dostavka.handling.presence import SILENT
from dostavka.integrations.no_database import NoDatabase
from dostavka.processors import internal
from dostavka.processors.internal import Wake
from dostavka.processors.key_state import stored_headers
from dostavka.processors.plan import Plan
from dostavka.publishing.drafts import Draft, draft
from dostavka.store import inbox, processors, registry
from dostavka.store.database import LibraryConnection
from dostavka.store.processors import SECOND
from dostavka.store.records import Arrival
from dostavka.store.sql import Sql

PERIOD = 0.5
LAG = 2.0
"""A busy subscription is never empty. It has caught up while nothing has waited longer than this."""
_CHECK_EVERY = 5 * SECOND
_AT_ONCE = 500


class _Reading(NamedTuple):
    idle: int
    checked_at: int
    now: int
    stretch: int
    """What counts of the time since the last check, if nothing was stuck."""
    offset: float


class Clock:
    """One processor's idle clock, in microseconds."""

    def __init__(self, plan: Plan, service: Declaration, subscription: Subscription) -> None:
        self._plan = plan
        self._service = service
        self._subscription = subscription
        self._offsets: dict[str, float] = {}
        if not isinstance(service.database, NoDatabase):
            self._offsets[self._name] = service.database.dialect.offset

    @property
    def _name(self) -> str:
        """Not kept, since each test gives the subscription a name, and so a clock, of its own."""
        return self._subscription.queue_name

    def _moved(self, offset: float) -> float:
        """How far a test has moved time since the last check. That stretch was watched."""
        return offset - self._offsets.get(self._name, 0.0)

    def _look(self, sql: Sql) -> _Reading:
        dialect = self._service.database.dialect
        while True:
            offset = dialect.offset
            most = processors.MOST_CREDIT + int(self._moved(offset) * SECOND)
            idle, checked_at, now = processors.read_clock(sql, self._name)
            if offset == dialect.offset:  # or else `now` may or may not hold the move
                return _Reading(idle, checked_at, now, max(0, min(now - checked_at, most)), offset)

    def read(self, sql: Sql) -> int:
        """The highest that the clock can be by now, so that what counts from here is never early."""
        reading = self._look(sql)
        return reading.idle + reading.stretch

    def step(self, connection: LibraryConnection) -> float:
        """Move the clock if anything is pending, and wake the keys that are due. Returns the seconds to sleep."""
        if (due := connection.run(processors.next_due, self._name)) is None:
            return PERIOD
        idle, checked_at, now, stretch, offset = connection.run(self._look)
        if now - checked_at >= min(_CHECK_EVERY, due - idle):
            credit = (
                stretch if self._caught_up(connection) else 0
            )  # checked afterwards, so for all of the stretch
            connection.run(processors.move_clock, self._name, checked_at, now, credit)
            self._offsets = {self._name: offset}
            idle = connection.run(processors.read_clock, self._name)[0]
        if due > idle:
            return PERIOD
        woken = 0
        if self._plan.stages[0].timed and (woken := connection.run(self._wake_by_inbox, idle)):
            self._service.wakeups.signal(self._service.database, self._name)
        if self._plan.reorders and (sent := connection.run(self._wake_by_outbox, idle)):
            self._service.wake_relay()
            woken = max(woken, sent)
        return 0 if woken >= _AT_ONCE else PERIOD

    def _caught_up(self, connection: LibraryConnection) -> bool:
        """Whether nothing that this processor will read is stuck in an outbox, the broker or its inbox."""
        # Checked in the direction of travel, so that a backlog cannot slip between two looks.
        service, subscription = self._service, self._subscription
        if connection.run(processors.is_unsent, service.namespace, sorted(subscription.reader.types), LAG):
            return False
        if service.broker is not None:
            try:
                queue = service.broker.inspect(subscription.queue.name)
                if queue is None or queue.messages or not queue.consumers or service.broker.alarm():
                    return False
            except BrokerUnavailable:
                return False
            # The broker does not count what it has handed to a consumer, and any process may be that one.
            intake = f"{service.name} intake of {subscription.name}"
            moved = self._moved(service.database.dialect.offset)
            for silence, report in connection.run(registry.processes, service.full_name).values():
                if self._name in report.get("subscriptions", ()) and (
                    silence - moved > SILENT or intake in report.get("problems", ())
                ):
                    return False
        return connection.run(processors.backlog, self._name, internal.TYPES).ready <= LAG

    def _wake_by_inbox(self, sql: Sql, idle: int) -> int:
        with sql.transaction():
            keys = processors.take_due(sql, self._name, 0, idle, _AT_ONCE)
            arrivals = []
            for key, headers in self._with_headers(sql, 0, keys):
                one = encode(self._wake(0, key, idle), source=self._service.name)
                properties = to_json({"headers": headers} if headers else {})
                arrivals.append(Arrival(one.id, one.source, one.type, key, None, one.body, properties))
            inbox.receive(sql, self._name, arrivals)
        return len(keys)

    def _wake_by_outbox(self, sql: Sql, idle: int) -> int:
        """After a change of key a wake takes the values' own way, so it cannot overtake one."""
        if (lag := processors.backlog(sql, self._name, internal.TYPES).unhandled) is None:
            return 0
        idle -= int(lag * SECOND)  # what is still in the inbox may be meant for any key
        with sql.transaction():
            keys = processors.take_due(sql, self._name, 1, idle, _AT_ONCE)
            route, rows = internal.own_route(self._subscription), []
            for key, headers in self._with_headers(sql, 1, keys):
                wake = draft(self._service, [self._wake(1, key, idle)], headers=headers, is_internal=True)
                rows.append(wake.rows[0] | {"route": route})
            Draft(rows, None, None).write(sql)
        return len(keys)

    def _with_headers(self, sql: Sql, stage: int, keys: list[str]) -> list[tuple[str, dict[str, str]]]:
        """A timer goes on with the chain that set it, so its wake has that chain's propagated headers."""
        if not keys or not self._service.propagate_headers:
            return [(key, {}) for key in keys]
        stored = processors.load(sql, self._name, stage, keys, lock=False)
        return [(key, stored_headers(stored[key])) for key in keys]

    def _wake(self, stage: int, key: str, idle: int) -> Wake:
        lane = internal.lane(self._subscription.first_name, stage, key)
        return Wake(lane=lane, stage=stage, key=key, idle=idle)
