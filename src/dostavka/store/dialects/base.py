"""What a database must supply, with portable SQL wherever there is some."""

import re
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, ClassVar

import sqlalchemy

from dostavka.errors import ConfigurationError
from dostavka.store.records import LOWEST_SEQ, Arrival, Receipt, State
from dostavka.store.schema.table import Table
from dostavka.store.statements import Row, Statements

_VALUE = re.compile(r"(?<![:\w]):([a-z_]+)")
START = "dostavka_start"
"""A savepoint at the start of a handler's transaction. It is gone if anything has ended that transaction."""

_FRAGMENT = re.compile(r"\{([a-z_]+)\}")


class Dialect(ABC):
    name: ClassVar[str]
    drivers: ClassVar[dict[str, tuple[str, str]]]
    """By SQLAlchemy's name for it, each driver's module and the extra that brings it. The first is the default."""
    types: ClassVar[dict[str, str]]
    """The column types of `schema.table`, and the identity column's whole definition."""
    clock: ClassVar[str]
    """The server's time in seconds since 1970. All processes share it, so their own clocks may differ."""
    fragments: ClassVar[dict[str, str]] = {
        "as_filter": "",  # follows `(column IN list)`, if that should only filter what the other conditions find
        "body": "body",  # an outbox row's, as bytes
        "by_key": "",  # follows the queue table of an UPDATE, which must find its rows by the table's key
        "one_plan": "",  # marks a statement whose best plan does not depend on a table's size
        "server": "0",  # a number that differs on each replica, if replicas get a copy of `claims`
        "lock": "FOR UPDATE",
        "skip_locked": "FOR UPDATE SKIP LOCKED",
    }
    """Each dialect adds `partition`: a hash of an inbox row's key, or else its id, below `PARTITIONS`."""
    has_schemas: ClassVar[bool] = False
    single_writer: ClassVar[bool] = False
    locks_gaps: ClassVar[bool] = False
    """Whether a change to a range of rows also locks the row after it, which may be another worker's."""
    by_index: ClassVar[tuple[str, ...]] = ()
    """Makes the open transaction read in an index's order, whatever the statistics say."""
    notifies: ClassVar[bool] = False
    commits_lazily: ClassVar[bool] = False
    """Whether one transaction can choose not to wait for the disk."""
    begin_before_savepoint: ClassVar[str | None] = None
    """Opens the application's transaction, if the driver would not do so for a savepoint."""
    django_options: ClassVar[dict[str, Any]] = {}
    """Defaults for the `OPTIONS` of a service's alias."""

    def __init__(self, schema: str | None = None) -> None:
        if schema is not None and not self.has_schemas:
            raise ConfigurationError(f"schema= needs PostgreSQL, not {self.name}; remove it")
        self.schema = schema
        self.offset = 0.0
        self.switchovers = 0
        """How often one of the library's connections has turned out to be stale. The others then are too."""
        self._parsed: tuple[float, dict[tuple[str, str | None], tuple[list[str], list[str]]]] = 0.0, {}

    def connect_options(self, driver: str) -> dict[str, Any]:
        """Defaults for the connections that the library opens from a URL or from Django's settings."""
        return {}

    def address(self, url: sqlalchemy.URL) -> tuple[object, ...] | None:
        """The database's name, then where it is. None if only the connection that made it can reach it."""
        return url.database, url.host or url.query.get("host"), url.port or url.query.get("port")

    def commits_alone(self, connection: Any) -> bool:
        """Whether the next statement on the application's DB-API connection would commit by itself."""
        return connection.autocommit is True

    def advance(self, seconds: float) -> None:
        """Move the clock forward, for tests."""
        self.offset += seconds

    def time(self) -> float:
        return time.time() + self.offset

    def table(self, name: str) -> str:
        return f"dostavka_{name}"

    def parse(self, statement: str, home: str | None = None) -> tuple[list[str], list[str]]:
        """The text between a statement's values, and their names. `home` says where the tables are."""
        offset, known = self._parsed  # the text holds the offset, so each has its own statements
        if offset != self.offset:
            offset, known = self._parsed = self.offset, {}
        if (parsed := known.get((statement, home))) is None:
            parts = _VALUE.split(statement)
            pieces = [
                _FRAGMENT.sub(lambda found: self._fragment(found[1], offset, home), part)
                for part in parts[::2]
            ]
            parsed = known[statement, home] = pieces, parts[1::2]
        return parsed

    def _fragment(self, name: str, offset: float, home: str | None) -> str:
        if name == "now":
            return f"({self.clock} + {offset!r})" if offset else self.clock
        if name in self.fragments:
            return self.fragments[name]
        return f"{home}.dostavka_{name}" if home else self.table(name)

    def text_list(self, values: list[str]) -> tuple[str, list[str]]:
        """A parenthesised list with NUL for each placeholder, and its arguments."""
        return "(" + ",".join("\0" * len(values)) + ")", values

    def fetch(self, cursor: Any) -> list[Row]:
        return list(cursor.fetchall())

    def is_write_locked(self, sql: Statements) -> bool:
        """Whether one transaction keeps every other from writing anything just now. It does not wait."""
        return False

    def file(self, sql: Statements) -> str | None:
        """The path of the database, if it is one file on this host."""
        return None

    def limit(self, count: int) -> str:
        """What follows a query's ORDER BY to keep its first rows."""
        return f"LIMIT {count:d}"

    def first(self, count: int) -> str:
        """As `limit`, for a query that must walk its index in order and stop."""
        return self.limit(count)

    def among(self, seqs: list[int]) -> tuple[str, dict[str, object]]:
        """The condition that a row has one of these numbers, and its values."""
        low, high = min(seqs), max(seqs)
        # With the range, even a plan that only filters on the list reads few rows. A list is slow to plan.
        condition = "seq BETWEEN :low AND :high"
        if self.locks_gaps or len(set(seqs)) <= high - low:
            condition += " AND seq IN :seqs"
        return condition, {"low": low, "high": high, "seqs": seqs}

    def from_head(self, table: str, owner: str) -> str:
        """What to add to the condition for an owner's ready rows, so that a read skips the deleted rows before them.

        `table` is "outbox" or "inbox", and `owner` the expression for the service or the subscription.
        """
        return ""

    def among_keys(self, keys: list[str]) -> tuple[str, object]:
        """The condition that a row has one of these message keys, and the value of its `:keys`."""
        return "message_key IN :keys", keys

    def is_listed(self, expression: str, name: str, values: list[int] | list[str]) -> tuple[str, object]:
        """The condition that an expression is one of these, and the value of its `:name`. It only filters rows."""
        return f"{expression} IN :{name}", values

    def keep_plan(self, sql: Statements) -> str:
        """What starts a statement that only one index can serve, so that it need not be planned each time."""
        return ""

    def claiming(self, sql: Statements) -> str:
        """What starts a claim's query. It may tune the connection, on which no handler ever runs."""
        return ""

    def concatenated(self, left: str, right: str) -> str:
        """The expression for two byte strings, one after the other."""
        return f"{left} || {right}"

    def contains(self, column: str, part: str) -> str:
        """The condition that a column has this text or these bytes in it, in the same case."""
        return f"position({part} IN {column}) > 0"

    def upsert(self, key: Sequence[str], columns: Sequence[str] = ()) -> str:
        """The end of an INSERT that, if the key exists, overwrites `columns` or else does nothing.

        With `columns`, it must follow a VALUES list and not a SELECT.
        """
        changes = ", ".join(f"{column} = excluded.{column}" for column in columns)
        return f"ON CONFLICT ({', '.join(key)}) DO " + (f"UPDATE SET {changes}" if columns else "NOTHING")

    def upsert_rows(self, sql: Statements, table: Table, rows: Sequence[dict[str, Any]]) -> None:
        """Insert or overwrite rows, in order. Each has all the table's columns."""
        names = [name for name, _, _ in table.parsed_columns()]
        values = ", ".join(f":{name}" for name in names)
        sql.many(self._upsert_from(table, f"VALUES ({values})"), rows)

    def _upsert_from(self, table: Table, source: str) -> str:
        names = [name for name, _, _ in table.parsed_columns()]
        key = table.key.split(", ")
        ending = self.upsert(key, [name for name in names if name not in key])
        return f"INSERT INTO {{{table.name}}} ({', '.join(names)}) {source} {ending}"

    @abstractmethod
    def upsert_statement(self, table: sqlalchemy.Table, columns: Sequence[str]) -> sqlalchemy.Executable:
        """An insert into one of the application's tables that overwrites `columns` if the primary key exists."""

    def columns(self, table: Table) -> list[str]:
        return [
            f"{name} {self.types[kind]}{' ' + rest if rest else ''}".replace("{now}", self.clock)
            for name, kind, rest in table.parsed_columns()
        ]

    def create(self, table: Table) -> Iterator[str]:
        """The DDL of a table and its indexes."""
        name = self.table(table.name)
        lines, indexes = self.columns(table), table.indexes
        if table.has_identity and "PRIMARY KEY" in self.types["identity"]:
            indexes = (table.key_index, *indexes)
        else:
            lines.append(f"PRIMARY KEY ({table.key})")
        yield f"CREATE TABLE {name} (\n    " + ",\n    ".join(lines) + "\n)"
        for index in indexes:
            yield (
                f"CREATE {'UNIQUE ' if index.unique else ''}INDEX dostavka_{table.name}_{index.name}"
                f" ON {name} ({index.columns}){f' WHERE {index.where}' if index.where else ''}"
            )

    def add_column(self, table: str, column: str, kind: str) -> list[str]:
        """The DDL that gives a table of an earlier version another column, of one of the `types`."""
        return [f"ALTER TABLE {self.table(table)} ADD COLUMN {column} {self.types[kind]}"]

    def preamble(self) -> list[str]:
        """DDL to run before the first table."""
        return []

    def compress_quickly(self, table: str, column: str) -> list[str]:
        """DDL that makes large values cheaper to store, where the database compresses them."""
        return []

    def routines(self) -> list[str]:
        """DDL for the stored routines that version 2 of the tables comes with, and for what only they use."""
        return []

    def drop_routines(self) -> list[str]:
        return []

    @abstractmethod
    def has_table(self, sql: Statements, name: str) -> bool: ...

    @abstractmethod
    def migrating(self, sql: Statements) -> AbstractContextManager[None]:
        """Exclude every other `setup` on this database, in a transaction if DDL can have one."""

    def connected(self, sql: Statements, driver_connection: Any) -> None:  # noqa: B027
        """Prepare a connection that the library keeps, so that `connections` can find it by its tag."""

    @abstractmethod
    def begin(self, sql: Statements) -> list[str]:
        """Open one of the library's own transactions, at READ COMMITTED."""

    def prepare_for_handlers(self, sql: Statements) -> float | None:
        """Note what a handler could change on a new connection: `sql.home` and `sql.role`.

        Returns the seconds after which the server ends a transaction that sits idle, if it does.
        """
        return None

    @abstractmethod
    def begin_handler(self, sql: Statements, isolation: str) -> list[str]:
        """Open a handler's transaction, in such a way that `commit_handler` can tell it from any other."""

    def has_written(self, sql: Statements) -> bool:
        """Whether the open transaction has changed or locked a row, where the server can tell."""
        return False

    def commit_handler(self) -> list[str]:
        """Commit, or fail if the transaction is no longer the one that `begin_handler` opened."""
        return [f"RELEASE SAVEPOINT {START}", "COMMIT"]

    def rollback_handler(self) -> list[str]:
        return ["ROLLBACK"]

    def own_rights(self, sql: Statements) -> AbstractContextManager[None]:
        """Within a handler's transaction, set aside any role that the handler has taken."""
        return nullcontext()

    def with_own_rights(self, sql: Statements, statements: list[str]) -> list[str]:
        """As `own_rights`, for statements in a script."""
        return statements

    def receipt_statements(self, sql: Statements, receipt: Receipt) -> list[str]:
        """Finished statements that write a receipt or fail, if the dialect has a faster way than `inbox.finish`."""
        return []

    def require_claim(self, sql: Statements, receipt: Receipt) -> None:  # noqa: B027
        """Raise `Superseded` if the server has crashed or been replaced since the messages were read."""

    def flush(self, sql: Statements, process: str, from_seq: int = LOWEST_SEQ) -> None:  # noqa: B027
        """Wait until a process's lazy commits are durable, and record their messages as handled, from a number on."""

    def end(self, how: str) -> list[str]:
        """COMMIT or ROLLBACK, and undo whatever `begin` set."""
        return [how]

    def connections(self, sql: Statements, tag: str) -> list[int]:
        """The connections whose tag is `tag`, or `tag`, a colon and a number.

        Behind a transaction pooler, only those that are in a transaction can be found.
        """
        return []

    def terminate(self, sql: Statements, tag: str) -> None:  # noqa: B027
        """End the connections that `connections` finds."""

    def open_transactions(self, sql: Statements) -> list[tuple[int, float, str]] | None:
        """The oldest few of others' transactions: each one's connection, its age, and the statement that ends it.

        None if the database cannot say. No statement's text is read, since it may hold the application's data.
        """
        return None

    def is_superseded(self, error: BaseException) -> bool:
        """Whether a driver's error is that of `receipt_statements`, which found their message gone."""
        return False

    def is_stale_connection(self, error: BaseException) -> bool:
        """Whether a driver's error would not happen on a new connection, as with an outdated cached plan."""
        return False

    def is_idle_timeout(self, error: BaseException) -> bool:
        """Whether a driver's error says that the server ended a transaction for taking too long."""
        return False

    def is_conflict(self, error: BaseException) -> bool:
        """Whether a driver's error is a deadlock or the like, which is no message's fault."""
        return False

    @abstractmethod
    def is_missing_table(self, error: BaseException) -> bool: ...

    def notify(self, sql: Statements, payloads: list[str]) -> None:  # noqa: B027
        """Wake the processes that listen, if `notifies`."""

    def notify_and_count(self, sql: Statements, payload: str) -> int:
        """As `notify`, at a higher cost. Return the outbox's latest number, or 0 if that cannot be read."""
        return 0

    def tidy(self, sql: Statements, table: str) -> None:  # noqa: B027
        """Reclaim the space of a queue table's deleted rows, if they slow its scans."""

    def delete(self, sql: Statements, table: str, where: str, seqs: list[int], /, **values: Any) -> int:
        """Delete a queue table's rows that have these numbers and meet a condition. Return how many."""
        these, numbers = self.among(seqs)
        return sql.run(f"DELETE FROM {table} WHERE {where} AND {these}", **values, **numbers)

    def move(
        self,
        sql: Statements,
        source: str,
        target: str,
        columns: str,
        where: str,
        seqs: list[int],
        /,
        **values: Any,
    ) -> None:
        """As `delete`, and atomically put the rows in another table."""
        these, numbers = self.among(seqs)
        with sql.transaction():
            sql.run(
                f"INSERT INTO {target} ({columns}) SELECT {columns} FROM {source} WHERE {where} AND {these}",
                **values,
                **numbers,
            )
            self.delete(sql, source, where, seqs, **values)

    def lock_arrivals(self, sql: Statements, subscription: str) -> None:
        """Keep every other connection's `receive` out of an inbox, until the open transaction ends."""
        sql.rows("SELECT 1 FROM {subscriptions} WHERE name = :name {lock}", name=subscription)

    def receive(self, sql: Statements, subscription: str, arrivals: Sequence[Arrival]) -> int:
        """Give each of these distinct messages a receipt and an inbox row, in order, unless it has a receipt."""

        def numbers() -> dict[tuple[str, str], int]:
            rows = sql.rows(
                "SELECT id, source, seq FROM {receipts} WHERE id IN :ids AND subscription = :subscription",
                ids=[arrival.id for arrival in arrivals],
                subscription=subscription,
            )
            return {(message_id, source): seq for message_id, source, seq in rows}

        with sql.transaction():
            # One writer at a time for a subscription, so nothing arrives between the look and the insert.
            self.lock_arrivals(sql, subscription)
            known = numbers()
            now = sql.value("SELECT {now}")
            rows: list[dict[str, Any]] = [
                {name: getattr(arrival, name) for name in Arrival.__slots__}
                | {"subscription": subscription, "now": now, "size": len(arrival.body)}
                | {"written_at": min(arrival.written_at or now, now)}  # the producer's clock may be ahead
                | (
                    {
                        "state": int(State.DEAD if arrival.reason else State.READY),
                        "passed": int(bool(arrival.reason)),
                    }
                )
                for arrival in arrivals
                if (arrival.id, arrival.source) not in known
            ]
            sql.many(
                "INSERT INTO {receipts} (subscription, id, source, type, message_key, correlation_id, at,"
                " written_at) VALUES (:subscription, :id, :source, :type, :key, :correlation_id, :now, :written_at)",
                rows,
            )
            known = numbers()
            sql.many(
                "INSERT INTO {inbox} (subscription, state, seq, id, source, type, message_key, size, body,"
                " properties, received_at, reason, error, passed, written_at) VALUES (:subscription, :state, :seq, :id,"
                " :source, :type, :key, :size, :body, :properties, :now, :reason, :error, :passed, :written_at)",
                [row | {"seq": known[row["id"], row["source"]]} for row in rows],
            )
        return len(rows)


def causes(error: BaseException | None) -> Iterator[Any]:
    """An error and those it wraps, down to the driver's own."""
    for _ in range(8):
        if error is not None:
            yield error
            error = getattr(error, "orig", None) or error.__cause__
