"""What a trace returns: each message's way, from its producer's commit to each subscriber's."""

from dataclasses import dataclass
from datetime import datetime

from dostavka.operations.letters import Entry
from dostavka.operations.waits import Wait


@dataclass(frozen=True)
class Reception:
    """A message's fate in one subscription."""

    service: str
    subscription: str
    state: str
    """handled, waiting, dead, discarded, not_received, or forgotten once the record of its end has expired."""
    received_at: datetime | None = None
    handled_at: datetime | None = None
    history: tuple[Entry, ...] = ()
    wait: Wait | None = None


@dataclass(frozen=True)
class Caused:
    id: str
    type: str
    service: str
    at: datetime


@dataclass(frozen=True)
class Step:
    at: datetime
    event: str
    """committed, confirmed, received, attempt, replayed, released, retried, discarded, handled or caused."""
    place: str
    """A service's name for what its outbox did; otherwise a subscription's."""
    text: str
    traceback: str | None = None


@dataclass(frozen=True)
class Journey:
    id: str
    source: str
    type: str
    key: str | None
    key_space: str | None
    correlation_id: str | None
    causation_id: str | None
    producer: str | None
    """None if its producer is not among the services traced, or its history has expired."""
    committed_at: datetime | None
    """When it was written, in the transaction that then committed."""
    confirmed_at: datetime | None
    """When the transport had it safe. That says nothing of any subscriber."""
    wait: Wait | None
    """Why it, or a resent copy, is still in the producer's database."""
    receptions: tuple[Reception, ...]
    caused: tuple[Caused, ...]
    timeline: tuple[Step, ...]

    @property
    def waits(self) -> list[Wait]:
        """Why it waits, in each place where it does. Empty once it is finished."""
        return [wait for wait in (self.wait, *(one.wait for one in self.receptions)) if wait]

    def handled_by(self, subscription: str) -> bool:
        return any(one.subscription == subscription and one.state == "handled" for one in self.receptions)


@dataclass(frozen=True)
class Trace:
    term: str
    messages: tuple[Journey, ...]
    """Oldest first."""
    truncated: bool
    """Whether there are more matches, which a greater `offset` gives."""


def timeline(journey: Journey, brokered: bool) -> tuple[Step, ...]:
    """Clocks of different databases may differ, so each place's steps keep their true order together."""
    steps = []
    if journey.producer and journey.committed_at:
        steps.append(Step(journey.committed_at, "committed", journey.producer, "committed"))
    if journey.producer and journey.confirmed_at:
        text = "confirmed by the broker" if brokered else "confirmed by the database transport"
        steps.append(Step(journey.confirmed_at, "confirmed", journey.producer, text))
    last = {one.service: one for one in journey.receptions}
    for one in journey.receptions:
        if one.received_at:
            steps.append(Step(one.received_at, "received", one.subscription, "received"))
        for entry in one.history:
            event = entry.event if entry.error is None else "attempt"
            steps.append(Step(entry.at, event, one.subscription, str(entry), entry.traceback))
        if one.handled_at:
            steps.append(Step(one.handled_at, "handled", one.subscription, "handled"))
        if one is last.get(one.service):
            steps += [_caused(each) for each in journey.caused if each.service == one.service]
    steps += [_caused(each) for each in journey.caused if each.service not in last]
    return tuple(steps)


def _caused(message: Caused) -> Step:
    return Step(message.at, "caused", message.service, f"caused {message.type} {message.id}")
