"""What psycopg 3 and psycopg2 share, since both stand on PostgreSQL's own client library."""

from abc import abstractmethod
from collections.abc import Callable

from dostavka.store.dialects.postgresql import CHANNEL
from dostavka.store.drivers.base import Driver
from dostavka.store.sql import Sql


class LibpqDriver(Driver):
    _is_listening = False

    def is_direct(self, sql: Sql) -> bool:
        # A pooler announces a process id of its own making.
        return bool(sql.value("SELECT pg_backend_pid()") == self.native.info.backend_pid)

    @property
    def socket(self) -> int:
        return int(self.native.fileno())

    def listen(self, sql: Sql, heard: Callable[[str], None], seconds: float) -> bool:
        if self._is_listening:
            self._hear(heard, seconds)
        elif sql.is_direct:
            sql.script(f"LISTEN {CHANNEL}")
            self._is_listening = True
        return self._is_listening

    @abstractmethod
    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        """Pass on the notifications that arrive within this time."""
