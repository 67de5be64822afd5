"""Pipelined, confirmed publishing, with each failure pinned on the message that caused it."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from dostavka.errors import BrokerUnavailable
from dostavka.store.records import Outgoing, split_route
from dostavka.transports.port import CONFIRMED, UNROUTED, Fate, Outcome, Wave
from dostavka.transports.rabbitmq import frames, properties
from dostavka.transports.rabbitmq.connection import (
    FORBIDDEN,
    NOT_FOUND,
    PRECONDITION_FAILED,
    Channel,
    ChannelError,
    Connection,
)
from dostavka.transports.rabbitmq.topology import Topology, is_about_a_topic

NACKED = Outcome(Fate.NACKED, "the broker did not take it: a queue is full or unavailable")
WRITE_BYTES = 65_536
LONGEST_RUN = 0.05
"""Seconds after which one `send` starts no further wave."""


@dataclass
class _Run:
    """Waves that the I/O thread sends one after the other, each as soon as the one before is confirmed.

    A busy key has one message in each wave. Waking the relay's thread in between would slow it down.
    """

    wave: Wave
    following: deque[Wave]
    ends_at: float
    confirmed: int = 0
    """How many messages the waves before `wave` had."""


class RabbitPublisher:
    keeps_order = False

    def __init__(self, connection: Connection, namespace: str, confirm_timeout: float) -> None:
        self._connection = connection
        self._namespace = namespace
        self._confirm_timeout = confirm_timeout
        self._topology = Topology(connection)
        # Routes that last closed a channel. Their messages go alone, so that they harm no others again.
        self._suspects: set[str] = set()
        self._run: _Run | None = None
        self._wave: dict[int, Outgoing] = {}  # by place
        self._pending: dict[int, int] = {}  # a publish's tag -> its place
        self._outcomes: dict[int, Outcome] = {}
        connection.on_read = self._settle
        self._topology.declare_exchange(namespace)
        self._open_channel()

    @property
    def is_lost(self) -> bool:
        return self._connection.failure is not None

    @property
    def problem(self) -> str | None:
        blocked = self._connection.blocked
        return self._connection.failure or (f"blocked: {blocked}" if blocked else None)

    def send(self, messages: Wave, then: Sequence[Wave] = ()) -> list[Outcome]:
        self._connection.check()
        wave = dict(enumerate(messages))
        if self._suspects:
            wave = {place: message for place, message in wave.items() if message.route not in self._suspects}
            then = ()
        run = _Run(messages, deque(then), time.monotonic() + LONGEST_RUN)
        try:
            outcomes = self._pipeline(wave, run)
            return [CONFIRMED] * run.confirmed + self._completed(run.wave, outcomes)
        except BrokerUnavailable:
            if not run.confirmed:
                raise
            return [CONFIRMED] * run.confirmed  # or a wave that always ends the connection would repeat these

    def _completed(self, messages: Wave, outcomes: dict[int, Outcome]) -> list[Outcome]:
        if len(outcomes) < len(messages):
            # The broker does not say which publish closed the channel, so the unsettled go one by one.
            verdicts: dict[str, Outcome] = {}
            for place, message in enumerate(messages):
                if place not in outcomes:
                    outcomes[place] = verdicts.get(message.route) or self._send_alone(message)
                    if message.route in self._suspects and outcomes[place].reason:
                        verdicts[message.route] = outcomes[place]
        return [outcomes[place] for place in range(len(messages))]

    def close(self) -> None:
        self._connection.close()

    def _open_channel(self) -> None:
        self._channel: Channel = self._connection.channel()
        self._tag = self._settled_up_to = 0
        self._nacked = False
        try:
            self._channel.call("confirm_delivery", lambda _: None)
        except ChannelError as error:
            raise self._give_up(error) from None

    def _pipeline(self, wave: dict[int, Outgoing], run: _Run | None = None) -> dict[int, Outcome]:
        """The known outcomes of the last wave sent. Some are missing only if the broker closed the channel."""
        if self._channel.error or self._nacked:
            # A channel that first meets a queue during its election goes on nacking after it (seen on 3.10).
            self._channel.close()
            self._open_channel()
        connection, channel = self._connection, self._channel
        self._run = None  # between two writes of a long wave, all that was sent may be confirmed
        self._publish(wave)
        with connection.lock:
            self._run = run
            self._go_on()
        connection.expect(lambda: not self._pending or channel.error, "confirm", self._confirm_timeout)
        last_wave, self._wave = self._wave, {}  # its bodies may be large
        if connection.reader.messages:
            self._mark_returned(last_wave, self._outcomes)
        return self._outcomes

    def _publish(self, wave: dict[int, Outgoing]) -> None:
        connection, channel, namespace = self._connection, self._channel, self._namespace
        number, frame_max, publish = channel.number, connection.stream.params.frame_max, frames.publish
        self._wave = wave
        self._pending = pending = {}
        self._outcomes = outcomes = {}
        batch, size = [], 0
        for place, message in wave.items():
            try:
                data = publish(message, number, namespace, frame_max)
            except frames.Unencodable as error:
                outcomes[place] = Outcome(Fate.REFUSED, str(error))
                continue
            self._tag += 1
            pending[self._tag] = place
            batch.append(data)
            size += len(data)
            if size >= WRITE_BYTES:
                channel.write(b"".join(batch))
                batch, size = [], 0
        if batch:
            channel.write(b"".join(batch))

    def _go_on(self) -> None:
        """If the wave has been answered, send the run's next one or end the run. The caller has the lock."""
        run = self._run
        if run is None or self._pending:
            return
        if run.following and time.monotonic() < run.ends_at and self._is_all_taken():
            run.confirmed += len(run.wave)
            run.wave = run.following.popleft()
            self._publish(dict(enumerate(run.wave)))
            if self._pending:
                return
        self._run = None

    def _is_all_taken(self) -> bool:
        # The broker confirms a message that no queue takes too, but it returns it first.
        if self._connection.reader.messages or self._channel.error:
            return False
        return all(outcome is CONFIRMED for outcome in self._outcomes.values())

    def _settle(self) -> None:
        """On the I/O thread. Confirms come in any order, and one may cover all tags up to its own."""
        confirms = self._connection.reader.confirms
        for kind, tag, flags in confirms:
            outcome = CONFIRMED if kind == frames.ACK else NACKED
            self._nacked |= outcome is NACKED
            first = tag
            if flags & 1:
                first, self._settled_up_to = self._settled_up_to + 1, max(tag, self._settled_up_to)
            elif tag == self._settled_up_to + 1:
                self._settled_up_to = tag
            for each in range(first, tag + 1):
                if (place := self._pending.pop(each, None)) is not None:
                    self._outcomes[place] = outcome
        if confirms:
            confirms.clear()
            self._connection.progress_at = time.monotonic()
            self._go_on()

    def _mark_returned(self, wave: dict[int, Outgoing], outcomes: dict[int, Outcome]) -> None:
        """A return precedes its confirm but has no tag. Of exact twins, all count as returned."""
        returned = set()
        for method, raw, body in self._connection.reader.messages:
            address = frames.returned_from(method)
            found = properties.decode(address, raw)
            returned.add((address, found.get("app_id"), found.get("message_id"), body))
        self._connection.reader.messages.clear()
        unmatched = set(returned)
        for place, message in wave.items():
            if place in outcomes and outcomes[place].fate is Fate.REFUSED:
                continue
            identity = (
                frames.address(self._namespace, message.route),
                message.source,
                message.id,
                message.body,
            )
            if identity in returned:
                unmatched.discard(identity)
                if place in outcomes and not _is_direct_reply(message):
                    outcomes[place] = UNROUTED
        if unmatched:  # Its confirm would pass for a delivery.
            self._connection.fail("it returned a message that differs from all that were sent")
            self._connection.check()

    def _send_alone(self, message: Outgoing, redeclared: bool = False) -> Outcome:
        self._suspects.discard(message.route)
        if outcomes := self._pipeline({0: message}):
            return outcomes[0]
        error = self._channel.error
        assert error
        exchange, _ = split_route(message.route)
        if error.code == PRECONDITION_FAILED:
            return Outcome(Fate.REFUSED, str(error))
        # Being forbidden our own exchange would refuse every message alike, so that is an outage instead.
        if error.code == FORBIDDEN and (exchange is not None or is_about_a_topic(error)):
            self._suspects.add(message.route)
            return Outcome(Fate.REFUSED, str(error))
        if error.code == NOT_FOUND and exchange not in (None, self._namespace):
            self._suspects.add(message.route)
            return Outcome(Fate.UNROUTED, f"the exchange {exchange!r} does not exist")
        if error.code == NOT_FOUND and not redeclared:
            self._topology.declare_exchange(self._namespace)
            return self._send_alone(message, redeclared=True)
        raise self._give_up(error)

    def _give_up(self, error: ChannelError) -> BrokerUnavailable:
        self._connection.abandon(f"closed the publishing channel ({error})")
        return BrokerUnavailable(self._connection.failure)


def _is_direct_reply(message: Outgoing) -> bool:
    """RabbitMQ returns one even when its caller has it. There is no queue that could take it later either."""
    exchange, routing_key = split_route(message.route)
    return exchange == "" and routing_key.startswith("amq.rabbitmq.reply-to.")
