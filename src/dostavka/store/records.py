"""The rows that travel between the store and the engine."""

from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple, overload

from pydantic_core import from_json

from dostavka.contracts.keys import SEPARATOR as SEPARATOR

INLINE_BYTES = 16_384
"""Larger bodies are left out of a claim and read later, which bounds its memory."""

LOWEST_SEQ = 1 - 2**63
"""No message has a lower number."""

Lane = str | int

PARTITIONS = 128
"""A subscription's keys are hashed into this many partitions, which processes lease. A power of two."""

RESENT = "x-dostavka-resent"
FIRST_FILL = "x-dostavka-first-fill"
REBUILT = "rebuilt"
"""Among the stored properties of a message that a rebuild has put in the inbox."""
SCHEDULE = "x-dostavka-schedule"
"""The header of a message that a schedule has written."""

ANSWER_COPY = "dostavka.answer"
"""The type of the outbox row that takes a copy of an answer to the command's sender."""
REFUSED_BY_HANDLER = "refused"
"""The journal's event for a command whose handler called `ctx.refuse`."""


class State(IntEnum):
    """Where a row of the outbox or the inbox stands. The numbers are stored."""

    READY = 0
    WAITING = 1  # for its next attempt
    DEAD = 2
    PARKED = 3  # behind an earlier message of its key
    UNROUTED = 4  # outbox only
    THROTTLED = 5  # inbox only: for its handler's limit


@overload
def split_key(stored: str) -> tuple[str, str | None]: ...
@overload
def split_key(stored: str | None) -> tuple[str | None, str | None]: ...
def split_key(stored: str | None) -> tuple[str | None, str | None]:
    """A stored key's value and its key space."""
    if stored is None or SEPARATOR not in stored:
        return stored, None
    value, _, space = stored.rpartition(SEPARATOR)
    return value, space


def route_to(exchange: str | None, routing_key: str) -> str:
    """One string for a destination. `None` is the namespace's exchange, "" the broker's default one."""
    return routing_key if exchange is None else f"{exchange}{SEPARATOR}{routing_key}"


def split_route(route: str) -> tuple[str | None, str]:
    exchange, separator, routing_key = route.rpartition(SEPARATOR)
    return (exchange if separator else None), routing_key


@dataclass(slots=True)
class Outgoing:
    """An outbox row on its way out."""

    seq: int
    key: str | None
    hold: int | None
    attempts: int
    size: int
    body: bytes
    id: str
    source: str
    type: str
    route: str
    content_type: str
    correlation_id: str | None
    headers_json: str | None
    written_at: float | None = None
    """When it was written, or fell due if it was delayed. Its subscribers measure their lag from this."""

    @property
    def is_resent(self) -> bool:
        return self.headers_json is not None and RESENT in (self.headers or ())

    @property
    def is_copy(self) -> bool:
        """Whether another row stands for the same message, so that this one belongs in no history."""
        return self.type == ANSWER_COPY or self.is_resent

    @property
    def headers(self) -> dict[str, Any] | None:
        """AMQP headers; the values are strings."""
        return from_json(self.headers_json) if self.headers_json else None


@dataclass(slots=True)
class Arrival:
    """A message on its way into an inbox. With a `reason` it is stored as a dead letter."""

    id: str
    source: str
    type: str
    key: str | None
    correlation_id: str | None
    body: bytes
    properties: bytes
    reason: str | None = None
    error: str | None = None
    written_at: float | None = None
    """When its producer wrote it, if the delivery says so."""


@dataclass(slots=True)
class Delivery:
    """An inbox row on its way to a handler. A large one's `body` is loaded when its turn comes."""

    seq: int
    key: str | None
    hold: int | None
    attempts: int
    size: int
    body: bytes | None
    properties: bytes | None
    id: str
    source: str
    type: str
    suspicion: int
    written_at: float
    partition: int
    batch_limit: int | None = None
    """The largest batch that it may join, once a batch with it has failed. It is not stored."""
    lane: Lane = 0
    """What it is ordered within: its key, or only itself."""
    was_decoded_ahead: bool = False
    decoded: Any = None
    bucket: str | None = None
    """The limit that it runs under, with its tenant."""
    is_sorted: bool = False
    """Whether this process has worked `bucket` out from the message."""

    def __post_init__(self) -> None:
        self.lane = self.key or self.seq

    @property
    def is_scheduled(self) -> bool:
        """Whether a schedule wrote it. In JSON, only a name can be followed by a colon."""
        return f'"{SCHEDULE}":'.encode() in (self.properties or b"")


@dataclass(frozen=True, slots=True)
class Failure:
    """What to record of a failed attempt. Without a `delay` the message becomes a dead letter."""

    seq: int
    key: str | None
    attempts: int
    reason: str
    error: str
    detail: str = ""
    delay: float | None = None
    releases_key: bool = False
    """Whether the key's later messages go on past this dead letter."""
    suspicion: int = 0
    exception: BaseException | None = field(default=None, compare=False, repr=False)
    """What the handler or its commit raised. It is not stored."""


class Reason(StrEnum):
    """Why a message waits or is dead. The words are stored."""

    FAILED = "failed"
    REJECTED = "rejected"
    TIMEOUT = "timeout"
    CRASHED = "crashed"
    CONTRACT = "contract"  # unknown or invalid; released by a worker that can read it
    UNREADABLE = "unreadable"  # no identity could be found
    UNSTORABLE = "unstorable"  # the database refused it as it came
    EXPIRED = "expired"  # resent, and older than the receipts
    PROBE = "probe"  # tried or postponed while its handler is slowed down; spends no attempt
    DEFERRED = "deferred"  # its handler raised `RetryAfter`; spends no attempt
    NACKED = "nacked"
    REFUSED = "refused"


class Suspicion(IntEnum):
    """How close a message has come to being blamed for a dead process. The numbers are stored."""

    NONE = 0
    CLAIMED = 1  # its process died: keep it out of batches, and note when it starts
    STARTED = 2  # that run has begun
    LIKELY = 3  # its process died during that run: run it with no other handler in the process
    ALONE = 4  # that run has begun, so a death now is its fault


@dataclass(slots=True)
class Receipt:
    """The proof that a transaction handled these messages, to be written as its last statement."""

    subscription: str
    deliveries: list[Delivery]
    process: str
    token: str
    """Of the claim under which the messages were read."""
    waits_for_disk: bool
    checks_claim: bool = True


class StepAddress(NamedTuple):
    """Which step of which inbox row."""

    id: str
    source: str
    seq: int
    name: str


@dataclass(frozen=True, slots=True)
class StepResult:
    """What a step's call has returned, on its way to the database."""

    step: StepAddress
    attempt: int
    ordinal: int
    """Its place among its attempt's steps."""
    text: str
    """JSON."""
