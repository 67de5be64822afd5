"""psycopg2."""

import selectors
from collections.abc import Callable
from typing import Any

import psycopg2  # type: ignore[import-untyped, unused-ignore]
from psycopg2 import extensions

from dostavka.store.dialects.base import Dialect
from dostavka.store.drivers.libpq import LibpqDriver
from dostavka.store.sql import Sql


def _read_bytes(text: str | None, cursor: Any) -> bytes | None:
    return None if text is None else bytes(psycopg2.BINARY(text, cursor))


_BYTES = extensions.new_type(psycopg2.BINARY.values, "BYTES", _read_bytes)
"""psycopg2 would give a memoryview."""


class Psycopg2Sql(Sql):
    """Outside autocommit, psycopg2 keeps its own note of whether a transaction is open, and never asks the server.

    It sends BEGIN if the note says that none is, and refuses some calls if the note says that one is. So a
    script leaves its first BEGIN and its last COMMIT or ROLLBACK to the driver.
    """

    def __init__(self, native: Any, dialect: Dialect, tag: str) -> None:
        # Not the connection's own kind of cursor, which may give rows as dictionaries.
        cursor = native.cursor(cursor_factory=extensions.cursor)
        extensions.register_type(_BYTES, cursor)
        super().__init__(cursor, dialect, "psycopg2", tag)
        self._native = native

    def script(self, *statements: str) -> None:
        native, to_send = self._native, list(statements)
        if native.autocommit:
            self.cursor.execute(";".join(to_send))
            return
        end: Callable[[], None] | None = None
        if native.status == extensions.STATUS_READY:
            if to_send[0].startswith("BEGIN "):
                to_send[0] = to_send[0].replace("BEGIN", "SET TRANSACTION", 1)
            else:
                end = native.commit  # the script was not meant to leave a transaction open
        if to_send[-1] in ("COMMIT", "ROLLBACK"):
            end = native.commit if to_send.pop() == "COMMIT" else native.rollback
        if to_send:
            self.cursor.execute(";".join(to_send))
        if end is not None:
            end()


class Psycopg2Driver(LibpqDriver):
    def sql(self, dialect: Dialect, tag: str = "") -> Sql:
        return Psycopg2Sql(self.native, dialect, tag)

    @property
    def in_transaction(self) -> bool:
        return bool(self.native.get_transaction_status() != extensions.TRANSACTION_STATUS_IDLE)

    def _hear(self, heard: Callable[[str], None], seconds: float) -> None:
        with selectors.DefaultSelector() as selector:
            selector.register(self.socket, selectors.EVENT_READ)
            selector.select(seconds)
        self.native.poll()
        while self.native.notifies:
            heard(self.native.notifies.pop(0).payload)
