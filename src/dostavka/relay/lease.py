"""The lease that makes one of a service's relays the leader."""

from collections.abc import Callable

from dostavka.declarations.declaration import Declaration
from dostavka.store import registry
from dostavka.store.sql import Sql

LEASE = 3.5
RENEW = 0.9


class Lease:
    def __init__(self, service: Declaration, process: str, clock: Callable[[], float]) -> None:
        self._service = service
        self._process = process
        self._clock = clock
        self._renewed_at: float | None = None

    @property
    def is_held(self) -> bool:
        """As far as this process knows."""
        return self._renewed_at is not None

    @property
    def is_fresh(self) -> bool:
        return self._is_younger_than(RENEW)

    @property
    def may_have_lapsed(self) -> bool:
        return not self._is_younger_than(LEASE - RENEW)

    def take(self, sql: Sql) -> bool:
        """False while another relay holds it."""
        return self._write(sql, registry.take_relay)

    def renew(self, sql: Sql) -> bool:
        """False if another relay has held it since the last renewal."""
        return self._write(sql, registry.renew_relay)

    def drop(self) -> None:
        """Stop counting on it. Commits in this process then wake the other processes' relays again."""
        self._renewed_at = None
        self._service.wakeups.served.discard(self._service.relay_signal)

    def give_up(self, sql: Sql) -> None:
        """Let another relay take it at once."""
        registry.leave_relay(sql, self._service.full_name, self._process)

    def _is_younger_than(self, seconds: float) -> bool:
        return self._renewed_at is not None and self._clock() - self._renewed_at < seconds

    def _write(self, sql: Sql, statement: Callable[[Sql, str, str, float], bool]) -> bool:
        asked_at = self._clock()
        if not statement(sql, self._service.full_name, self._process, LEASE):
            self.drop()
            return False
        self._renewed_at = asked_at
        self._service.wakeups.served.add(self._service.relay_signal)
        return True
