"""Routes that no queue takes yet. Their messages wait in the outbox and reach the first subscriber in order.

A broker tells whether a route is open only by taking or returning a message. So the relay *probes* a
closed route by offering its oldest message, its *head*. If the route has opened, that delivers the head,
so a head is offered only when no older message of its key could still be delivered before it.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from dostavka.declarations.declaration import Declaration
from dostavka.relay.rounds import Round
from dostavka.store import outbox
from dostavka.store.database import LibraryConnection
from dostavka.store.records import Outgoing
from dostavka.store.sql import Sql
from dostavka.transports.port import Fate, Outcome

REOPENED_AT_ONCE = 1000
_SURVEYED = 5000
_PROBE_EVERY = 1.0
_PROBE_AT_LEAST_EVERY = 10.0
_REST = 30
"""With many routes, the relay spends this many times longer on other work than on probing them all."""


@dataclass(frozen=True)
class Head:
    seq: int
    after: frozenset[str]
    """The routes that may hold an older message of its key. They must be found closed before it is offered."""


class UnroutedRoutes:
    def __init__(
        self,
        service: Declaration,
        connection: LibraryConnection,
        offer: Callable[[list[Outgoing]], list[Outcome]],
        clock: Callable[[], float],
    ) -> None:
        self._name = service.full_name
        self._source = service.stored_name
        self._connection = connection
        self._offer = offer
        self._clock = clock
        self._heads: dict[str, Head] | None = None
        """For each route with unrouted messages, oldest first. None if they must be read again."""
        self._open: set[str] = set()
        self._probe_all_at = 0.0

    def forget(self) -> None:
        """Read the heads again and probe them all, before anything more is sent."""
        self._heads = None
        self._probe_all_at = 0.0

    def learn(self, this_round: Round) -> None:
        self._open.update(message.route for message in this_round.confirmed)
        for message in this_round.unrouted:
            self._open.discard(message.route)
        if self._heads is not None and this_round.unrouted:
            newest = max((head.seq for head in self._heads.values()), default=0)
            if any(one.route not in self._heads or one.seq < newest for one in this_round.unrouted):
                self._heads = None

    def screen(self, messages: list[Outgoing], this_round: Round) -> list[Outgoing]:
        """Return the messages that may be sent now. Those of closed routes go to the round's `unrouted`."""
        if self._heads is None:
            self._heads = self._connection.run(self._survey)
        heads = self._heads
        if not heads:
            return messages
        started = self._clock()
        routes = self._to_probe(heads, {message.route for message in messages})
        if not routes:
            return messages

        closed = self._probe({route: head for route, head in heads.items() if route in routes}, this_round)
        if closed is None:
            self.forget()
            this_round.has_more = True
            return []  # older messages than these may be ready now
        if unknown := routes - closed:
            # Older messages must go before these routes can be probed. Newer ones would overtake them.
            limit = min(heads[route].seq for route in unknown)
            messages = [message for message in messages if message.seq < limit]
            self._probe_all_at = 0.0
            this_round.has_more = True
        elif len(closed) == len(heads):
            now = self._clock()
            self._probe_all_at = now + min(max(_PROBE_EVERY, _REST * (now - started)), _PROBE_AT_LEAST_EVERY)

        # These were committed before their route was found closed, so they too precede any subscriber.
        this_round.unrouted += [message for message in messages if message.route in closed]
        return [message for message in messages if message.route not in closed]

    def _to_probe(self, heads: dict[str, Head], claimed: set[str]) -> set[str]:
        # A route that has never been tried may have opened just now, together with an unrouted one.
        has_untried = any(route not in self._open and route not in heads for route in claimed)
        if has_untried or self._clock() >= self._probe_all_at:
            return set(heads)
        routes = claimed & heads.keys()
        for route in reversed(heads):  # a head comes only after older ones, so one pass finds them all
            if route in routes:
                routes |= heads[route].after
        return routes

    def _probe(self, heads: dict[str, Head], this_round: Round) -> set[str] | None:
        """Return the routes that were found closed, or None if the unrouted messages have changed."""
        seqs = [head.seq for head in heads.values()]
        messages = self._connection.run(outbox.unrouted, self._name, self._source, seqs)
        if len(messages) < len(heads):
            return None  # a head has expired
        if held := [
            message for message in messages if message.hold is not None and message.hold < message.seq
        ]:
            # It must wait behind an earlier message of its key, as ready messages do.
            self._reopen(held)
            return None

        waiting = self._first_of_their_keys(messages)
        closed: set[str] = set()
        while wave := [message for message in waiting if heads[message.route].after <= closed]:
            opened = []
            for message, outcome in zip(wave, self._offer(wave), strict=True):
                if outcome.fate is Fate.UNROUTED:
                    closed.add(message.route)
                    self._open.discard(message.route)
                else:
                    opened.append(message)
                if outcome.fate is Fate.CONFIRMED:
                    this_round.confirmed.append(message)
            if opened:
                self._reopen(opened)
                return None
            waiting = [message for message in waiting if message.route not in closed]
        return closed

    def _first_of_their_keys(self, heads: list[Outgoing]) -> list[Outgoing]:
        """Those that no ready message of their key precedes, as far as one bounded read can tell."""
        ready = self._connection.run(outbox.ready_before, self._name, heads[-1].seq, REOPENED_AT_ONCE)
        if len(ready) == REOPENED_AT_ONCE:
            heads = [head for head in heads if head.seq < ready[-1].seq]
        oldest = {row.key: row.seq for row in reversed(ready) if row.key is not None}
        return [head for head in heads if head.key not in oldest or head.seq < oldest[head.key]]

    def _reopen(self, heads: list[Outgoing]) -> None:
        for head in heads:
            self._connection.run(outbox.reopen_route, self._name, head.route, REOPENED_AT_ONCE)

    def _survey(self, sql: Sql) -> dict[str, Head]:
        rows = outbox.unrouted_heads(sql, self._name)
        oldest = outbox.oldest_unrouted(sql, self._name, _SURVEYED) if len(rows) > 1 else []
        first_seqs: dict[str | None, dict[str, int]] = defaultdict(dict)
        for row in oldest:
            first_seqs[row.key].setdefault(row.route, row.seq)

        heads: dict[str, Head] = {}
        for row in rows:
            if row.key is None:
                after = set()
            elif len(oldest) == _SURVEYED and row.seq > oldest[-1].seq:
                after = set(heads)  # too far back to tell, so any older route may
            else:
                after = {route for route, seq in first_seqs[row.key].items() if seq < row.seq}
            heads[row.route] = Head(row.seq, frozenset(after & heads.keys()))
        return heads
