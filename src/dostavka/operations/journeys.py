"""What a trace returns: each message's way, from its producer's commit to each subscriber's."""

from dataclasses import dataclass
from datetime import datetime

from dostavka.operations.letters import Entry
from dostavka.operations.waits import Wait
from dostavka.store.records import REFUSED_BY_HANDLER, Reason


@dataclass(frozen=True)
class StoredStep:
    """An outside call that a handler has made through `ctx.step`.

    Attributes:
        name: The step's name.
        at: When its result was stored.
        attempt: The attempt that made the call. Later ones got its result.
        result: As JSON, cut to 8,000 characters, with passwords in URLs hidden.
    """

    name: str
    at: datetime
    attempt: int
    result: str


@dataclass(frozen=True)
class Reception:
    """A message's fate in one subscription.

    Attributes:
        service: The subscriber's name.
        subscription: The subscription's name.
        state: handled, waiting, dead, discarded, not_received, or forgotten once the record of its end has expired.
        received_at: When it was stored in the inbox.
        handled_at: When its handler's commit was known to be durable.
        history: Its failed attempts and repairs, oldest first.
        wait: Why it is not done. None if it is, or if it has yet to leave its producer.
        steps: Its handlers' steps that have a stored result, in order.
    """

    service: str
    subscription: str
    state: str
    received_at: datetime | None = None
    handled_at: datetime | None = None
    history: tuple[Entry, ...] = ()
    wait: Wait | None = None
    steps: tuple[StoredStep, ...] = ()

    @property
    def was_refused(self) -> bool:
        """Whether it is a command whose handler called `ctx.refuse`. Its state is then "handled" too."""
        return any(entry.event == REFUSED_BY_HANDLER and entry.error is None for entry in self.history)


@dataclass(frozen=True)
class Caused:
    """A message that a handler wrote while it handled the one that is traced.

    Attributes:
        id: Its id.
        type: Its type.
        service: The service that wrote it.
        at: When it was written.
    """

    id: str
    type: str
    service: str
    at: datetime


@dataclass(frozen=True)
class Step:
    """One line of a message's timeline.

    Attributes:
        at: When it happened, by the clock of that place's database.
        event: committed, confirmed, received, step, attempt, deferred, replayed, released, retried,
            discarded, refused, handled or caused.
        place: A service's name for what its outbox did; otherwise a subscription's.
        text: The event in words.
        traceback: That of a failed attempt.
        result: What a handler's step has stored.
    """

    at: datetime
    event: str
    place: str
    text: str
    traceback: str | None = None
    result: str | None = None


@dataclass(frozen=True)
class Journey:
    """All that the traced services know of one message.

    Attributes:
        id: Its id.
        source: Who sent it. With the id, this identifies it.
        type: Its type.
        key: The key that it is ordered by, if any.
        key_space: That key's space, if any.
        correlation_id: The name of its chain. A chain's first message usually has none.
        causation_id: The id of the message whose handler wrote it.
        producer: None if its producer is not among the services traced, or its history has expired.
        committed_at: When it was written, in the transaction that then committed, or when a delayed one fell due.
        confirmed_at: When the transport had it safe. That says nothing of any subscriber.
        wait: Why it, or a resent copy, is still in the producer's database.
        receptions: Its fate in each subscription that has received it or should.
        caused: What its handlers wrote.
        timeline: All of that as a list of steps.
    """

    id: str
    source: str
    type: str
    key: str | None
    key_space: str | None
    correlation_id: str | None
    causation_id: str | None
    producer: str | None
    committed_at: datetime | None
    confirmed_at: datetime | None
    wait: Wait | None
    receptions: tuple[Reception, ...]
    caused: tuple[Caused, ...]
    timeline: tuple[Step, ...]

    @property
    def waits(self) -> list[Wait]:
        """Why it waits, in each place where it does. Empty once it is finished."""
        return [wait for wait in (self.wait, *(one.wait for one in self.receptions)) if wait]

    def handled_by(self, subscription: str) -> bool:
        """Whether the subscription of this name has committed the message's effect."""
        return any(one.subscription == subscription and one.state == "handled" for one in self.receptions)


@dataclass(frozen=True)
class Trace:
    """The messages that `trace` has found.

    Attributes:
        term: What was looked for, as it is stored.
        messages: Oldest first.
        truncated: Whether there are more matches, which a greater `offset` gives.
    """

    term: str
    messages: tuple[Journey, ...]
    truncated: bool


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
        steps += _handling(one)
        if one.handled_at and not one.was_refused:
            steps.append(Step(one.handled_at, "handled", one.subscription, "handled"))
        if one is last.get(one.service):
            steps += [_caused(each) for each in journey.caused if each.service == one.service]
    steps += [_caused(each) for each in journey.caused if each.service not in last]
    return tuple(steps)


def _handling(reception: Reception) -> list[Step]:
    """The journal's entries, and among them the handler's steps, each before the failure of its attempt."""
    place, stored, steps = reception.subscription, list(reception.steps), []
    for entry in reception.history:
        # Under the test harness the clock stands still, so times may be equal.
        while stored and (stored[0].at, stored[0].attempt) <= (entry.at, entry.attempt):
            steps.append(_stored(stored.pop(0), place))
        event = entry.event if entry.error is None or entry.event == Reason.DEFERRED else "attempt"
        steps.append(Step(entry.at, event, place, str(entry), entry.traceback))
    return steps + [_stored(one, place) for one in stored]


def _stored(step: StoredStep, place: str) -> Step:
    return Step(
        step.at, "step", place, f'step "{step.name}" done in attempt {step.attempt}', result=step.result
    )


def _caused(message: Caused) -> Step:
    return Step(message.at, "caused", message.service, f"caused {message.type} {message.id}")
