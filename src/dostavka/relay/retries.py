"""Messages that the broker did not take: dead letters if it never will, otherwise retries.

One full queue nacks every message of its routes, perhaps for hours. Retrying them all would keep the
relay from other work and flood the healthy subscribers with repeats. So a route's retries start with
one message at a time, and grow only as fast as the route's messages are confirmed.
"""

import logging
from collections import Counter
from collections.abc import Callable
from functools import cache

from dostavka.declarations.retry import Retry
from dostavka.errors import clean
from dostavka.relay.rounds import Round
from dostavka.store import outbox
from dostavka.store.records import Failure, Outgoing, Reason
from dostavka.store.sql import Sql
from dostavka.transports.port import Fate, Outcome

log = logging.getLogger("dostavka")

FIRST_RETRY = 0.1
_POLICY = Retry(delay=FIRST_RETRY, max_delay=5)
_LONGEST_PAUSE = 10.0
_PROBE_EVERY = 0.25
_PAGE = 1000
_MOST_OF_A_ROUTE = 100
"""Each retry that succeeds has a hold to lift, so more at once would make a round long."""


class Retries:
    def __init__(self, service: str, clock: Callable[[], float]) -> None:
        self._service = service
        self._clock = clock
        self._wake_at = 0.0
        self._confirmed: Counter[str] = Counter()
        """For each route, since retries were last made ready."""
        self._page_after = 0
        self._has_any = False

    def learn(self, this_round: Round) -> bool:
        """True if a retry has succeeded, so that more should follow at once."""
        if not self._has_any:
            return False
        self._confirmed.update(message.route for message in this_round.confirmed)
        has_succeeded = any(message.attempts for message in this_round.confirmed)
        if has_succeeded:
            self._wake_at = 0.0
        return has_succeeded

    def record(self, sql: Sql, failed: list[tuple[Outgoing, Outcome]]) -> None:
        pause = cache(_POLICY.pause)  # one jitter for all, so that one statement records many
        failures = []
        for message, outcome in failed:
            attempt = message.attempts + 1
            error = clean(outcome.reason or "the broker did not take it")
            if outcome.fate is Fate.NACKED:
                reason, delay = Reason.NACKED, pause(attempt)
            else:
                reason, delay = Reason.REFUSED, None
                log.error("%r %r is a dead letter in the outbox: %s", message.type, message.id, error)
            failures.append(Failure(message.seq, message.key, attempt, reason, error, delay=delay))
        outbox.fail(sql, self._service, *failures)

    def wake_due(self, sql: Sql) -> float | None:
        """Make some retries ready. Return the seconds until the next look, or None if nothing waits."""
        now = self._clock()
        if now < self._wake_at:
            return self._wake_at - now
        page = outbox.waiting(sql, self._service, self._page_after, _PAGE)
        if not page and self._page_after:
            page = outbox.waiting(sql, self._service, 0, _PAGE)
        self._page_after = page[-1].seq if len(page) == _PAGE else 0
        self._has_any = bool(page)

        woken: Counter[str] = Counter()
        seqs = []
        for row in page:
            # No pause is longer than the longest, unless the database's clock has been set back.
            is_due = not 0 < row.due_in <= _LONGEST_PAUSE
            if is_due and woken[row.route] < min(1 + 2 * self._confirmed[row.route], _MOST_OF_A_ROUTE):
                woken[row.route] += 1
                seqs.append(row.seq)
        self._confirmed.clear()
        if seqs:
            outbox.wake(sql, self._service, seqs)
            self._wake_at = now + _PROBE_EVERY
            return 0.0
        return min((row.due_in for row in page), default=None)
