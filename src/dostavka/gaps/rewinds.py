"""Notices a database that has gone back in time: a lagging replica was promoted, or a backup restored.

The broker has deleted what such a database once stored, and the database cannot know what it has
forgotten. So its newest receipt is noted outside it, at the broker, as the subscription's *checkpoint*.
A database that lacks a checkpoint's receipt has a gap. A process also remembers what it has stored since
the last checkpoint, so that even a loss of a few milliseconds is noticed.
"""

import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import closing

from dostavka.backoff import Backoff
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.errors import BrokerUnavailable, ConnectionLost, TopologyError
from dostavka.gaps.reports import gap_advice
from dostavka.store import fills, gaps, queues
from dostavka.store.database import LibraryConnection
from dostavka.store.gaps import Cause
from dostavka.store.records import Arrival
from dostavka.store.sql import Sql
from dostavka.transports.port import Broker, Checkpoint, Checkpoints

log = logging.getLogger("dostavka")

BUSY = 0.25
"""The least seconds between two checks of a subscription."""
IDLE = 5.0
"""The most, while nothing arrives."""
_RECONNECT = 2.0
_WITNESSES_AT_ONCE = 500


class History:
    """What is known, outside the database, of one subscription's receipts."""

    def __init__(self, service: Declaration, subscription: Subscription) -> None:
        self.name = subscription.queue_name
        self.has_news = False
        self.checked_at = float("-inf")
        self.witnesses: deque[str] = deque()
        """The id of one message from each batch that this process has stored since the last check."""
        self._service = service
        self._subscription = subscription
        self._checkpoints: set[Checkpoint] = set()
        self._backoff = Backoff(f"{service.name} checkpoint of {subscription.name}")

    @property
    def is_behind(self) -> bool:
        """Whether this process has stored something since the last check."""
        return self.has_news or bool(self.witnesses)

    @property
    def due_at(self) -> float:
        return self.checked_at + (BUSY if self.is_behind else IDLE)

    def check(self, connection: LibraryConnection, at_broker: Checkpoints | None) -> None:
        """Report a gap if the database has forgotten anything, and move the checkpoint forward."""
        had_news, self.has_news = self.is_behind, False
        saved = None
        try:
            # 1. Read the broker's checkpoint. Another process may have moved it, and died with the database.
            if at_broker is not None and (saved := at_broker.read(self.name)):
                self._checkpoints.add(saved)
        except (BrokerUnavailable, TopologyError) as error:
            self._failed(error, at_broker)
            at_broker = None
        # 2. Compare. Until this has succeeded nothing is forgotten or overwritten.
        newest = connection.run(self._compare)
        self.checked_at = time.monotonic()
        # 3. Save the new checkpoint. A lost one stays until a message follows it, since the same backup
        #    may be restored again, and that undoes the record of the gap.
        if at_broker is not None:
            try:
                if newest is not None and (had_news or _is_later(newest, saved)):
                    at_broker.write(self.name, newest)
                self._backoff.worked()
            except (BrokerUnavailable, TopologyError) as error:
                self._failed(error, at_broker)

    def _failed(self, error: Exception, at_broker: Checkpoints | None) -> None:
        """Messages flow without checkpoints, so it is only logged. An outage is for intake to report."""
        if at_broker is not None and not at_broker.is_lost:
            self._backoff.failed(error)

    def _compare(self, sql: Sql) -> Checkpoint | None:
        """Return the newest checkpoint, which stands for all that was compared."""
        _, database = queues.owner(sql, self.name)
        count = min(len(self.witnesses), _WITNESSES_AT_ONCE)
        ids = {self.witnesses[place] for place in range(count)}
        # The newest is read first, so that whatever is found after it is of the same history.
        newest = gaps.newest_receipt(sql, self.name)
        witnessed = gaps.receipts_by_id(sql, self.name, ids)

        lost = [
            checkpoint.receipt
            for checkpoint in self._checkpoints
            # One of another database is left from before `setup --take-over`.
            if checkpoint.database == database
            and checkpoint.receipt != newest
            and self._is_lost(sql, checkpoint)
        ]
        if lost or (witnessed.keys() != ids and not fills.is_rebuilding(sql, self.name)):
            with sql.transaction():
                if self._subscription.waits_for_history:
                    fills.begin(sql, self.name, fills.Purpose.GAP)
                since = gaps.record_rewind(sql, self.name, lost)
            log.error("%s", gap_advice(self._subscription.stored_name, since, Cause.REWOUND))

        for _ in range(count):
            self.witnesses.popleft()
        if newest is None:
            self._checkpoints = set()
            return None
        # By number, since after the database's clock was set back the latest time is not the last receipt.
        newest = max([newest, *witnessed.values()], key=lambda receipt: receipt.seq)
        checkpoint = Checkpoint(database, newest, newest.at + self._service.retention.receipts)
        self._checkpoints = {checkpoint}
        return checkpoint

    def _is_lost(self, sql: Sql, checkpoint: Checkpoint) -> bool:
        """A deploy may have changed the retention period, and either one may have let the receipt go."""
        kept_until = min(checkpoint.kept_until, checkpoint.receipt.at + self._service.retention.receipts)
        return gaps.is_newly_missing(sql, self.name, checkpoint.receipt, kept_until)


def _is_later(checkpoint: Checkpoint, saved: Checkpoint | None) -> bool:
    return saved is None or checkpoint.receipt > saved.receipt


class RewindWatch:
    """Checks a process's subscriptions in turn. One thread steps it, and intake calls `stored`."""

    def __init__(
        self,
        service: Declaration,
        broker: Broker,
        subscriptions: Sequence[Subscription],
        connection: LibraryConnection,
    ) -> None:
        self.wake: Callable[[], object] = lambda: None
        """Has `step` called soon. Whoever steps it sets this."""
        self.histories = {one.queue_name: History(service, one) for one in subscriptions}
        self._broker = broker
        self._connection = connection
        self._at_broker: Checkpoints | None = None
        self._connect_at = 0.0

    def stored(self, subscription: str, arrivals: list[Arrival], new: int) -> None:
        """A batch has been committed, and `new` of its messages were given a receipt."""
        if not new:
            return
        history = self.histories[subscription]
        if new == len(arrivals):  # or else the last may be a repeat, or kept under another name
            history.witnesses.append(arrivals[-1].id)
        if not history.has_news:
            history.has_news = True
            self.wake()

    def step(self) -> float:
        for history in self.histories.values():
            if history.due_at <= time.monotonic():
                try:
                    history.check(self._connection, self._connected())
                except ConnectionLost:  # the heartbeat reports an outage
                    return BUSY
        return min(history.due_at for history in self.histories.values()) - time.monotonic()

    def _connected(self) -> Checkpoints | None:
        if self._at_broker is not None and self._at_broker.is_lost:
            self._at_broker = None
        if self._at_broker is None and time.monotonic() >= self._connect_at:
            try:
                self._at_broker = self._broker.checkpoints()
            except BrokerUnavailable:  # intake reports an outage
                self._connect_at = time.monotonic() + _RECONNECT
        return self._at_broker

    def close(self) -> None:
        """Save the last checkpoints, once intake has stopped."""
        try:
            for history in self.histories.values():
                if history.is_behind:
                    history.check(self._connection, self._connected())
        finally:
            if self._at_broker is not None:
                self._at_broker.close()


def check_once(service: Declaration, broker: Broker, connection: LibraryConnection) -> None:
    """For `setup`, so that a restore is reported before any process starts."""
    with closing(broker.checkpoints()) as at_broker:
        for subscription in service.handled:
            History(service, subscription).check(connection, at_broker)
