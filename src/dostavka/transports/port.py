"""The transport port. A transport knows nothing of keys, retries or receipts."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, IntEnum
from typing import Any, Protocol

from dostavka.errors import TopologyError
from dostavka.store.gaps import ReceiptKey
from dostavka.store.records import Outgoing


class Fate(Enum):
    CONFIRMED = "confirmed"  # stored by at least one queue
    UNROUTED = "unrouted"  # no queue wants it yet, or its foreign exchange does not exist yet
    NACKED = "nacked"  # not taken this time; some queues may hold a copy
    REFUSED = "refused"  # the broker will never take it as it is


@dataclass(frozen=True, slots=True)
class Outcome:
    fate: Fate
    reason: str = ""


CONFIRMED = Outcome(Fate.CONFIRMED)
UNROUTED = Outcome(Fate.UNROUTED)

Wave = Sequence[Outgoing]
"""Messages that are sent together."""


@dataclass(slots=True)
class Incoming:
    """A delivery. `properties` holds JSON values only, and only those that are set:

    exchange, routing_key, content_type, content_encoding, message_id, correlation_id, reply_to, type,
    app_id, timestamp, headers. If they could not be decoded, `undecodable` gives the reason and `raw`
    their bytes in base64.
    """

    body: bytes
    properties: dict[str, Any]


@dataclass(frozen=True, slots=True)
class Binding:
    exchange: str
    routing_key: str


class Declared(IntEnum):
    """What has been declared for a queue before, and so must still exist. The numbers are stored."""

    NOTHING = 0
    QUEUE = 1  # by release 0.1
    WATCHED = 2  # the queue, its spare route, and watches on its exchanges


@dataclass(frozen=True, slots=True)
class Owner:
    """Whose inbox a queue fills. Two inboxes on one queue would each get only some of its messages."""

    service: str
    database: int
    """Tells databases apart, and stays the same in one that is restored from a backup."""


@dataclass(frozen=True, slots=True)
class Queue:
    """A subscription's queue. One that is not `owned` is another system's: never declared or bound."""

    name: str
    bindings: tuple[Binding, ...] = ()
    owned: bool = True
    declared: Declared = Declared.NOTHING
    owner: Owner | None = None


class TopologyLost(TopologyError):
    """These queues, their bindings or an exchange that fed them, have been deleted since they were declared."""

    def __init__(self, queues: set[str]) -> None:
        super().__init__(
            f"{', '.join(sorted(queues))}: the queue, its bindings or an exchange has been deleted"
        )
        self.queues = queues


@dataclass(frozen=True, slots=True)
class QueueState:
    messages: int
    consumers: int


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A receipt that a subscription's database once had."""

    database: int
    """As in `Owner`."""
    receipt: ReceiptKey
    kept_until: float
    """When the receipt expires."""


class Publisher(Protocol):
    """One connection's worth of publishing. After `BrokerUnavailable`, close it and get a new one."""

    keeps_order: bool
    """True if a later message of one `send` can never be stored without an earlier one of its route."""

    @property
    def is_lost(self) -> bool:
        """Whether its connection has ended. One that an alarm blocks is not lost."""

    @property
    def problem(self) -> str | None:
        """Why it cannot send just now (an alarm, a lost connection), or None. Thread-safe."""

    def send(self, messages: Wave, then: Sequence[Wave] = ()) -> list[Outcome]:
        """Send them all at once and wait for each one's outcome, in the same order.

        It may go on with some of the waves in `then`, each only once all before it is confirmed. Their
        outcomes follow in the list.

        Raises `BrokerUnavailable` if any outcome of `messages` is unknown; the caller then sends them all again.
        """

    def close(self) -> None:
        """Thread-safe, idempotent and quick even while blocked; it interrupts `send`."""


class Consumer(Protocol):
    """One channel's worth of consuming, so no delivery tag can outlive its channel."""

    prefetch: int
    """The most deliveries that arrive before any is acknowledged."""

    def take(self, timeout: float) -> list[Incoming]:
        """Return what has arrived, in queue order and bounded in count and bytes; [] after `timeout`.

        Raises `BrokerUnavailable` after any close or cancel.
        """

    def ack(self) -> None:
        """Acknowledge everything that `take` has returned. The caller has stored it."""

    def close(self, wait: bool = True) -> None:
        """Thread-safe and idempotent; it interrupts `take`. What is unacknowledged goes back.

        With `wait`, it returns once the broker has answered, or after a second.
        """


class Checkpoints(Protocol):
    """One connection to where the broker keeps a checkpoint for each subscription. No call waits out an alarm."""

    @property
    def is_lost(self) -> bool:
        """Whether its connection has ended."""

    def read(self, subscription: str) -> Checkpoint | None:
        """None if there is none, or another process is reading it just now."""

    def write(self, subscription: str, checkpoint: Checkpoint) -> None:
        """Replace the subscription's checkpoint."""

    def close(self) -> None: ...


class Broker(Protocol):
    """Thread-safe. Creating one does no I/O; each method raises `BrokerUnavailable` or `TopologyError`."""

    def publisher(self) -> Publisher:
        """Connect, and declare the namespace's exchange."""

    def consumer(self, queue: Queue, wake: Callable[[], None] = ...) -> Consumer:
        """Connect and consume. The queue must exist.

        `wake` is called, from any thread, when `take` has something new to return or raise.
        """

    def checkpoints(self) -> Checkpoints:
        """Connect."""

    def declare(self, *queues: Queue, take_over: bool = False) -> None:
        """Declare the exchange, the queues and their bindings.

        Declaring would hide that a queue, its bindings or an exchange had been deleted, so that raises
        `TopologyLost` instead.
        A queue of another owner is refused, unless it has no consumer and `take_over` is set.
        """

    def verify(self, queue: Queue | None = None) -> None:
        """Raise `TopologyError` if an exchange is missing or the queue has other arguments. Changes nothing."""

    def unbind(self, queue: str, bindings: Sequence[Binding]) -> None:
        """Remove bindings that are no longer declared. A missing queue or binding is no error."""

    def is_owner(self, queue: Queue) -> bool:
        """False if the queue's name belongs to another owner than `queue.owner`."""

    def hand_over(self, queue: str, owner: Owner) -> None:
        """Give a queue to another owner. It is refused while the queue has a consumer."""

    def delete(self, queue: Queue) -> None:
        """Delete a queue with its messages, and all that was declared for it. A missing one is no error."""

    def inspect(self, queue: str) -> QueueState | None:
        """The queue's depth and consumers, or None if it does not exist. Changes nothing."""

    def alarm(self) -> str | None:
        """The reason, if the broker blocks publishers just now."""
