"""MySQL and MariaDB, on InnoDB."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from decimal import Decimal
from typing import Any

import sqlalchemy

from dostavka.errors import ConfigurationError, Superseded
from dostavka.store.dialects.base import START, Dialect, causes
from dostavka.store.records import PARTITIONS, Receipt
from dostavka.store.schema.table import Table
from dostavka.store.statements import Row, Statements

_OLDEST = {"MySQL": (8, 0, 13), "MariaDB": (10, 6, 0)}
_ROW_ALIASES_SINCE = (8, 0, 19)
_VARBINARY = (15, 253, 254)  # the protocol's short string types; bodies come as blobs
_SETUP = "LEFT(CONCAT('dostavka setup ', DATABASE()), 64)"
_IN_TRANSACTION = 1  # a bit of the server's status


class MySQL(Dialect):
    name = "mysql"
    drivers = {"pymysql": ("pymysql", "mysql")}
    locks_gaps = True
    types = {
        "identity": "bigint NOT NULL AUTO_INCREMENT",
        # Every text collation folds case, accents or trailing spaces, and would merge distinct ids.
        "name": "varbinary(255)",
        "route": "varbinary(511)",
        "text": "longtext",
        "bytes": "longblob",
        "small": "smallint",
        "int": "integer",
        "big": "bigint",
        "time": "double",
    }
    # UNIX_TIMESTAMP goes through the session's time zone, where an hour occurs twice a year.
    clock = "(TIMESTAMPDIFF(MICROSECOND, '1970-01-01', UTC_TIMESTAMP(6)) / 1e6)"
    fragments = Dialect.fragments | {
        # Only on the primary key does an UPDATE pass over locked rows that it would not change.
        "by_key": "FORCE INDEX (PRIMARY)",
        "server": "@@GLOBAL.server_id",
        "partition": f"(CRC32(coalesce(message_key, id)) & {PARTITIONS - 1})",
    }

    _has_row_aliases = False
    """MySQL has deprecated `VALUES(column)` for these, and MariaDB lacks them. Known once `has_table` has asked."""

    def commits_alone(self, connection: Any) -> bool:
        return bool(connection.get_autocommit()) and not connection.server_status & _IN_TRANSACTION

    def fetch(self, cursor: Any) -> list[Row]:
        description = getattr(cursor, "cursor", cursor).description  # a SQLAlchemy result wraps its cursor
        names = [column[1] in _VARBINARY for column in description or ()]
        return [tuple(map(_plain, row, names)) for row in cursor.fetchall()]

    def concatenated(self, left: str, right: str) -> str:
        return f"CONCAT({left}, {right})"

    def upsert(self, key: Sequence[str], columns: Sequence[str] = ()) -> str:
        if not columns:
            return f"ON DUPLICATE KEY UPDATE {key[0]} = {key[0]}"
        alias, new_value = ("AS offered ", "offered.{}") if self._has_row_aliases else ("", "VALUES({})")
        changes = ", ".join(f"{column} = {new_value.format(column)}" for column in columns)
        return f"{alias}ON DUPLICATE KEY UPDATE {changes}"

    def upsert_statement(self, table: sqlalchemy.Table, columns: Sequence[str]) -> sqlalchemy.Executable:
        from sqlalchemy.dialects.mysql import insert

        statement = insert(table)
        return statement.on_duplicate_key_update({name: statement.inserted[name] for name in columns})

    def create(self, table: Table) -> Iterator[str]:
        # DDL commits, so each table is one statement that an interrupted setup can repeat.
        lines = [*self.columns(table), f"PRIMARY KEY ({table.key})"]
        lines += [
            f"UNIQUE KEY dostavka_number ({name})"
            for name, kind, _ in table.parsed_columns()
            if kind == "identity"
        ]
        lines += [
            f"{'UNIQUE ' if index.unique else ''}KEY dostavka_{index.name} ({index.columns})"
            for index in table.indexes
        ]
        yield (
            f"CREATE TABLE IF NOT EXISTS {self.table(table.name)} (\n    "
            + ",\n    ".join(lines)
            + "\n) ENGINE=InnoDB ROW_FORMAT=DYNAMIC CHARSET=utf8mb4 COLLATE=utf8mb4_bin"
        )

    def add_column(self, table: str, column: str, kind: str) -> list[str]:
        # An interrupted setup repeats this, and only MariaDB has ADD COLUMN IF NOT EXISTS.
        (alter,) = super().add_column(table, column, kind)
        exists = (
            "SELECT 1 FROM information_schema.columns WHERE table_schema = DATABASE()"
            f" AND table_name = '{self.table(table)}' AND column_name = '{column}'"
        )
        return [
            f"SET @dostavka_alter = IF(EXISTS ({exists}), 'DO 0', '{alter}')",
            "PREPARE dostavka_alter FROM @dostavka_alter",
            "EXECUTE dostavka_alter",
            "DEALLOCATE PREPARE dostavka_alter",
        ]

    def has_table(self, sql: Statements, name: str) -> bool:
        # Both setup and run begin with this question.
        version, charset = sql.rows("SELECT VERSION(), @@character_set_client")[0]
        check_server(version, charset)
        product, number = _product(version)
        self._has_row_aliases = product == "MySQL" and number >= _ROW_ALIASES_SINCE
        return bool(
            sql.rows(
                "SELECT 1 FROM information_schema.tables WHERE table_schema = DATABASE() AND table_name = :name",
                name=self.table(name),
            )
        )

    @contextmanager
    def migrating(self, sql: Statements) -> Iterator[None]:
        while sql.value(f"SELECT GET_LOCK({_SETUP}, 60)") == 0:
            pass
        try:
            yield
        finally:
            sql.script(f"DO RELEASE_LOCK({_SETUP})")

    def connected(self, sql: Statements, driver_connection: Any) -> None:
        # At the server's default level even a lone statement locks the gaps in which writers insert.
        sql.script("SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED")
        if sql.value("SELECT @@character_set_client") in ("utf8", "utf8mb3"):
            sql.script("SET NAMES utf8mb4")
        # A connection has no name that others can see, but the locks that it holds have.
        for name in (sql.tag, sql.tag.rpartition(":")[0]):
            sql.rows("SELECT GET_LOCK(CONCAT(:name, '#', CONNECTION_ID()), 0)", name=name)

    def begin(self, sql: Statements) -> list[str]:
        return [
            # A frozen process's locks may be in the way of the very start-up that would end them.
            "SET @dostavka_wait = @@wait_timeout, wait_timeout = 10",
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            "START TRANSACTION",
        ]

    def end(self, how: str) -> list[str]:
        return [how, "SET wait_timeout = @dostavka_wait"]

    def prepare_for_handlers(self, sql: Statements) -> float | None:
        sql.home = "`{}`".format(sql.value("SELECT DATABASE()").replace("`", "``"))
        limits = sql.rows(
            "SHOW VARIABLES WHERE Variable_name IN ('wait_timeout', 'idle_transaction_timeout',"
            " 'idle_write_transaction_timeout')"
        )
        return min(float(seconds) for _, seconds in limits if float(seconds))

    def begin_handler(self, sql: Statements, isolation: str) -> list[str]:
        # A deadlock undoes the whole transaction. With autocommit on, a handler that swallowed it would
        # go on to commit each further statement alone.
        level = [] if isolation == "READ COMMITTED" else [f"SET TRANSACTION ISOLATION LEVEL {isolation}"]
        return ["SET autocommit = 0", *level, f"SAVEPOINT {START}"]

    def require_claim(self, sql: Statements, receipt: Receipt) -> None:
        claim = "{claims} WHERE subscription = :subscription AND token = :token AND server = {server}"
        if receipt.checks_claim and not sql.exists(
            claim, subscription=receipt.subscription, token=receipt.token
        ):
            raise Superseded

    def connections(self, sql: Statements, tag: str) -> list[int]:
        return sql.column(
            "SELECT id FROM information_schema.processlist"
            " WHERE id <> CONNECTION_ID() AND IS_USED_LOCK(CONCAT(:tag, '#', id)) IS NOT NULL",
            tag=tag,
        )

    def terminate(self, sql: Statements, tag: str) -> None:
        for connection in self.connections(sql, tag):
            with suppress(Exception):  # it has ended since
                sql.script(f"KILL {connection:d}")

    def open_transactions(self, sql: Statements) -> list[tuple[int, float, str]]:
        rows = sql.rows(
            "SELECT p.id, TIMESTAMPDIFF(SECOND, t.trx_started, CONVERT_TZ(UTC_TIMESTAMP(), '+00:00', 'SYSTEM')) AS age"
            " FROM information_schema.innodb_trx t JOIN information_schema.processlist p"
            " ON p.id = t.trx_mysql_thread_id WHERE p.db = DATABASE() AND p.id <> CONNECTION_ID()"
            " ORDER BY age DESC LIMIT 10"
        )
        return [(connection, float(age), f"KILL {connection:d}") for connection, age in rows]

    def is_conflict(self, error: BaseException) -> bool:
        # A stale snapshot, a lock wait, a deadlock, and the savepoint that a deadlock has taken with it.
        return bool(_codes(error) & {1020, 1205, 1213, 1305})

    def is_stale_connection(self, error: BaseException) -> bool:
        # The server, or this connection, is read-only, as a primary is after a switchover.
        return bool(_codes(error) & {1290, 1792, 1836})

    def is_missing_table(self, error: BaseException) -> bool:
        return "dostavka_" in str(error) and 1146 in _codes(error)

    def delete(self, sql: Statements, table: str, where: str, seqs: list[int], /, **values: Any) -> int:
        return sql.run(f"DELETE {table} FROM {_listed(table)} WHERE {where}", seqs=seqs, **values)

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
        with sql.transaction():
            # The lock keeps two relays from copying the same rows.
            sql.run(
                f"INSERT INTO {target} ({columns}) SELECT {columns} FROM {_listed(source)} WHERE {where} FOR UPDATE",
                seqs=seqs,
                **values,
            )
            self.delete(sql, source, where, seqs, **values)


def _listed(table: str) -> str:
    """A queue table's rows with the numbers in `:seqs`, as a join that looks up each one and touches no other.

    Given `seq IN :seqs` on a short queue, the planner would scan, and wait at every row that an open
    transaction has written.
    """
    # Within a subquery, because MySQL refuses FOR UPDATE beside JSON_TABLE and MariaDB has no FOR UPDATE OF.
    numbers = (
        "SELECT listed_seq FROM JSON_TABLE(JSON_ARRAY :seqs, '$[*]' COLUMNS (listed_seq bigint PATH '$')) j"
    )
    index = "PRIMARY" if table == "{inbox}" else "dostavka_number"
    return f"({numbers}) listed STRAIGHT_JOIN {table} FORCE INDEX ({index}) ON seq = listed_seq"


def _product(version: str) -> tuple[str, tuple[int, ...]]:
    number = tuple(map(int, re.findall(r"\d+", version.removeprefix("5.5.5-"))[:3]))
    return "MariaDB" if "MariaDB" in version else "MySQL", number


def check_server(version: str, charset: str) -> None:
    product, number = _product(version)
    if number < _OLDEST[product]:
        oldest = ".".join(map(str, _OLDEST[product]))
        raise ConfigurationError(f"{product} {version} is not supported; upgrade to {oldest} or later")
    if not charset.startswith("utf8"):
        raise ConfigurationError(f"the connection's charset {charset} cannot carry every id; use utf8mb4")


def _plain(value: Any, is_name: bool) -> Any:
    if type(value) is Decimal:
        return int(value) if value == int(value) else float(value)
    return value.decode(errors="surrogateescape") if is_name and type(value) is bytes else value


def _codes(error: BaseException) -> set[int]:
    return {cause.args[0] for cause in causes(error) if len(cause.args) == 2 and type(cause.args[0]) is int}
