"""The library's own connection on a SQLAlchemy engine."""

from typing import Any

from sqlalchemy import Connection, Engine

from dostavka.integrations.connections import DriverConnection
from dostavka.integrations.sqlalchemy.engines import cannot_connect, place
from dostavka.store.dialects.base import Dialect


class EngineLibraryConnection(DriverConnection):
    _connection: Connection

    def __init__(self, engine: Engine, dialect: Dialect, tag: str, *, borrows: bool) -> None:
        super().__init__(dialect, tag, place(engine), engine.dialect.loaded_dbapi.Error)
        self.is_borrowed = borrows
        self._engine = engine

    def _connect(self) -> Any:
        # A copy of the pool has the engine's settings and listeners. A connection from the application's
        # own would wait for a place there, and leave it one larger.
        pool = self._engine.pool if self.is_borrowed else self._engine.pool.recreate()
        try:
            self._connection = connection = Connection(self._engine, pool.connect())
        except Exception as error:
            raise cannot_connect(self._engine, error) from None
        try:
            connection.rollback()
            connection.connection.commit()  # a checkout listener's statements have begun a transaction
            if self.is_borrowed and self._dialect.locks_gaps:  # the pool restores the level
                connection.execution_options(isolation_level="READ COMMITTED")
            connection.execution_options(isolation_level="AUTOCOMMIT")
        except Exception as error:
            self._disconnect(broken=True)
            raise self._lost(error) from None
        return connection.connection.dbapi_connection

    def _disconnect(self, broken: bool) -> None:
        if broken:
            self._connection.invalidate()
        elif not self.is_borrowed:
            self._connection.detach()
        self._connection.close()
