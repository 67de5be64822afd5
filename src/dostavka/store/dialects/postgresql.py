"""PostgreSQL. Behind a transaction pooler, nothing here outlives its transaction."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import sqlalchemy
from pydantic_core import to_json

from dostavka.errors import ConfigurationError, Superseded
from dostavka.store.dialects import postgresql_heads
from dostavka.store.dialects.base import Dialect, causes
from dostavka.store.records import LOWEST_SEQ, PARTITIONS, Arrival, Receipt, State
from dostavka.store.schema.table import Table
from dostavka.store.statements import ONE_PLAN, Statements

CHANNEL = "dostavka"
_SIZE_DEPENDENT = ("enable_sort", "enable_seqscan", "jit")

# Each receipt takes its number only after the one before it has won or lost its conflict, so numbers
# follow arrival order even when two intakes overlap. The bodies travel as one value, cut up by offset.
_RECEIVE = """{one_plan}
WITH arrived AS MATERIALIZED (
    SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json))
    AS r(i text, s text, t text, k text, c text, o int, b int, q int, p int, r text, e text, w float8)
), fresh AS (
    INSERT INTO {receipts} (subscription, id, source, type, message_key, correlation_id, at, written_at)
    SELECT :subscription, i, s, t, k, c, {now}, least(w, {now}) FROM arrived ON CONFLICT DO NOTHING
    RETURNING subscription, seq, id, source, at, written_at
)
INSERT INTO {inbox} (subscription, state, seq, id, source, type, message_key, size, body, properties,
    received_at, written_at, reason, error, passed)
SELECT subscription, CASE WHEN r IS NULL THEN 0 ELSE 2 END, seq, i, s, t, k, b,
    substr(CAST(:bodies AS bytea), o, b), substr(CAST(:properties AS bytea), q, p), at, written_at, r, e,
    CASE WHEN r IS NULL THEN 0 ELSE 1 END
FROM arrived JOIN fresh ON id = i AND source = s
"""

_NOTIFY_AND_COUNT = f"""{{one_plan}} SELECT CASE WHEN has_sequence_privilege(name, 'SELECT, USAGE')
    THEN pg_sequence_last_value(CAST(name AS regclass)) END, pg_notify('{CHANNEL}', :payload)
    FROM pg_get_serial_sequence('{{outbox}}', 'seq') AS name"""

# Stops a handler from running COMMIT itself. PostgreSQL evaluates WITH HOLD cursors at commit, and this
# one's query always raises. We close it just before our own commit, which fails in any other transaction.
_BLOCK_COMMIT = (
    "DECLARE dostavka_blocker CURSOR WITH HOLD FOR SELECT current_setting('a handler must not commit')"
)
_ALLOW_COMMIT = "CLOSE dostavka_blocker"

_SUPERSEDED = "DV001"

# A procedure, because the server keeps a procedure's plans for us, also behind a pooler, and because its
# error can stop a COMMIT that was sent along with it. HOME stands for the schema of the tables.
_WRITE_RECEIPT = f"""
CREATE OR REPLACE PROCEDURE HOME.dostavka_write_receipt(
    text, bigint, text, text, text, text, boolean, double precision
) LANGUAGE plpgsql SET enable_seqscan = off AS $body$
DECLARE
    the_subscription ALIAS FOR $1; the_seq ALIAS FOR $2; the_id ALIAS FOR $3; the_source ALIAS FOR $4;
    the_process ALIAS FOR $5; the_token ALIAS FOR $6; waits_for_disk ALIAS FOR $7; the_time ALIAS FOR $8;
    written double precision;
BEGIN
    DELETE FROM HOME.dostavka_inbox
    WHERE subscription = the_subscription AND state = {State.READY:d} AND seq = the_seq
        AND id = the_id AND source = the_source
    RETURNING coalesce(written_at, received_at) INTO written;
    IF the_token IS NOT NULL AND FOUND THEN
        PERFORM FROM HOME.dostavka_claims
        WHERE subscription = the_subscription AND process = the_process AND token = the_token;
    END IF;
    IF NOT FOUND THEN
        RAISE 'another process has dealt with this message' USING ERRCODE = '{_SUPERSEDED}';
    END IF;
    /* The relay must not see a message that a crash could undo, even one that plain SQL or a trigger wrote. */
    IF waits_for_disk OR current_setting('track_counts') = 'off'
        OR pg_stat_get_xact_tuples_inserted('HOME.dostavka_outbox'::regclass) > 0
    THEN
        the_time = coalesce(the_time, date_part('epoch', statement_timestamp()));
        INSERT INTO HOME.dostavka_handled (subscription, at, seq, first_seq, messages, waited, seqs)
        VALUES (the_subscription, the_time, the_seq, the_seq, 1, the_time - written, ',' || the_seq || ',');
    ELSE
        INSERT INTO HOME.dostavka_unflushed (process, seq, subscription, written_at)
        VALUES (the_process, the_seq, the_subscription, written);
        SET LOCAL synchronous_commit = off;
    END IF;
END $body$"""

# This commit waits for the disk and for any synchronous standby. The log is written in order, so every
# commit whose row it can see is durable by the time that its own rows can be seen.
_FLUSH = """
WITH flushed AS (
    DELETE FROM {unflushed} WHERE process = :process AND seq >= :from_seq RETURNING subscription, seq, written_at
)
INSERT INTO {handled} (subscription, at, seq, first_seq, messages, waited, seqs)
SELECT subscription, {now}, max(seq), min(seq), count(*), {now} - min(written_at),
    ',' || string_agg(CAST(seq AS text), ',') || ','
FROM flushed GROUP BY subscription
"""

_HOME = (
    "SELECT CAST(CAST(relnamespace AS regnamespace) AS text) FROM pg_class WHERE oid = CAST('{}' AS regclass)"
)

_TAGGED = """FROM pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()
    AND (application_name = :tag OR application_name LIKE :prefix)"""


class PostgreSQL(Dialect):
    name = "postgresql"
    drivers = {
        "psycopg": ("psycopg", "postgres"),
        "psycopg_async": ("psycopg", "postgres"),
        "psycopg2": ("psycopg2", "psycopg2"),
        "asyncpg": ("asyncpg", "asyncio"),
    }
    has_schemas = True
    types = {
        "identity": "bigint GENERATED BY DEFAULT AS IDENTITY",
        "name": 'text COLLATE "C"',
        "route": 'text COLLATE "C"',
        "text": "text",
        "bytes": "bytea",
        "small": "smallint",
        "int": "integer",
        "big": "bigint",
        "time": "double precision",
    }
    clock = "date_part('epoch', statement_timestamp())"
    fragments = Dialect.fragments | {
        # A long list is a subquery, of which the planner makes a join. With no statistics yet, that compares
        # every row with every value. Inside another expression it stays one hashed lookup for each row.
        "as_filter": "IS TRUE",
        "one_plan": ONE_PLAN,
        "partition": f"(hashtext(coalesce(message_key, id)) & {PARTITIONS - 1})",
    }
    notifies = True
    by_index = tuple(f"SET LOCAL {name} = off" for name in _SIZE_DEPENDENT)
    commits_lazily = True

    def __init__(self, schema: str | None = None) -> None:
        if schema is not None and not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_-]{0,62}", schema):
            raise ConfigurationError(
                f"schema={schema!r} is not usable; use up to 63 letters, digits, _ and -"
            )
        super().__init__(schema)

    def connect_options(self, driver: str) -> dict[str, Any]:
        if driver == "asyncpg":
            return {"timeout": 10}
        # A server that vanishes without closing its connections is noticed within a minute.
        return {
            "connect_timeout": 10,
            "keepalives_idle": 20,
            "keepalives_interval": 5,
            "tcp_user_timeout": 45_000,
        }

    def table(self, name: str) -> str:
        return f'"{self.schema}".dostavka_{name}' if self.schema else f"dostavka_{name}"

    def text_list(self, values: list[str]) -> tuple[str, list[str]]:
        if len(values) <= 20:
            return super().text_list(values)
        return "(SELECT json_array_elements_text(CAST(CAST(\0 AS text) AS json)))", [to_json(values).decode()]

    def first(self, count: int) -> str:
        # With stale statistics the planner expects a few rows and would read and sort them all.
        # A limit that it cannot see makes it prefer the plan that starts fastest.
        return f"LIMIT (SELECT {count:d})"

    def from_head(self, table: str, owner: str) -> str:
        return f" AND seq >= (SELECT {{{table}_head}}({owner}))"

    def among_keys(self, keys: list[str]) -> tuple[str, object]:
        # An array avoids the same join as `as_filter`, and unlike a filter it can drive an index.
        listed = "SELECT json_array_elements_text(CAST(CAST(:keys AS text) AS json))"
        return f"message_key = ANY(ARRAY({listed}))", to_json(keys).decode()

    def upsert_rows(self, sql: Statements, table: Table, rows: Sequence[dict[str, Any]]) -> None:
        if len(rows) <= 1:
            super().upsert_rows(sql, table, rows)
            return
        columns = ", ".join(f"{name} {self.types[kind]}" for name, kind, _ in table.parsed_columns())
        source = f"SELECT * FROM json_to_recordset(CAST(CAST(:rows AS text) AS json)) AS r({columns})"
        sql.run(self._upsert_from(table, source), rows=to_json(rows).decode())

    def upsert_statement(self, table: sqlalchemy.Table, columns: Sequence[str]) -> sqlalchemy.Executable:
        from sqlalchemy.dialects.postgresql import insert

        statement = insert(table)
        changes = {name: statement.excluded[name] for name in columns}
        return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changes)

    def claiming(self, sql: Statements) -> str:
        # Planning is most of a small claim's time. A plan can be kept if no table's size could change it.
        if sql.is_direct and not sql.keeps_plans and not sql.begun:
            sql.script(*(f"SET {name} = off" for name in (*_SIZE_DEPENDENT, "enable_bitmapscan")))
            sql.keeps_plans = True
        return self.keep_plan(sql)

    def keep_plan(self, sql: Statements) -> str:
        return "{one_plan} " if sql.keeps_plans else ""

    def is_listed(self, expression: str, name: str, values: list[int] | list[str]) -> tuple[str, object]:
        # The list is one value, so the statement's text is always the same and its plan can be kept.
        kind = "bigint" if isinstance(values[0], int) else "text"
        listed = f"SELECT CAST(json_array_elements_text(CAST(CAST(:{name} AS text) AS json)) AS {kind})"
        return f"({expression} IN ({listed})) {{as_filter}}", to_json(values).decode()

    def create(self, table: Table) -> Iterator[str]:
        yield from super().create(table)
        if not table.survives_crash:
            yield f"ALTER TABLE {self.table(table.name)} SET UNLOGGED"
        if table.hot:
            yield (
                f"ALTER TABLE {self.table(table.name)} SET (autovacuum_vacuum_scale_factor = 0.02,"
                " autovacuum_vacuum_cost_delay = 0, vacuum_truncate = false)"
            )

    def preamble(self) -> list[str]:
        # Plain IF NOT EXISTS needs the right to create schemas even when this one exists.
        create = (
            f"""DO $$ BEGIN IF to_regnamespace('"{self.schema}"') IS NULL"""
            f""" THEN CREATE SCHEMA "{self.schema}"; END IF; END $$"""
        )
        return [create] if self.schema else []

    def compress_quickly(self, table: str, column: str) -> list[str]:
        # The default method takes most of the time that a large message costs. LZ4 came with version 14,
        # and a server can be built without it.
        has_lz4 = "SELECT FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
        change = f"ALTER TABLE {self.table(table)} ALTER {column} SET COMPRESSION lz4"
        return [f"DO $$ BEGIN IF EXISTS ({has_lz4}) THEN EXECUTE '{change}'; END IF; END $$"]

    def routines(self) -> list[str]:
        return [self._at_home(statement) for statement in (_WRITE_RECEIPT, *postgresql_heads.CREATE)]

    def _at_home(self, statement: str) -> str:
        """A routine names its tables in full, since it may run under a handler's search path."""
        home = _HOME.format(self.table("inbox"))
        text = " ".join(statement.split())  # on one line, for tools that split a script at line ends
        return f"DO $do$ BEGIN EXECUTE replace($text${text}$text$, 'HOME', ({home})); END $do$"

    def drop_routines(self) -> list[str]:
        return [f"DROP PROCEDURE IF EXISTS {self.table('write_receipt')}", *postgresql_heads.drop(self.table)]

    def has_table(self, sql: Statements, name: str) -> bool:
        # Unlike to_regclass, the catalogue shows a table that another setup committed a moment ago.
        return bool(
            sql.rows(
                "SELECT 1 FROM pg_tables WHERE tablename = CAST(:name AS text) AND "
                + (
                    "schemaname = CAST(:schema AS text)"
                    if self.schema
                    else "schemaname = ANY(current_schemas(false))"
                ),
                name=f"dostavka_{name}",
                schema=self.schema,
            )
        )

    @contextmanager
    def migrating(self, sql: Statements) -> Iterator[None]:
        with sql.transaction():
            sql.script("SET LOCAL lock_timeout = 0", "SELECT pg_advisory_xact_lock(7237123159852870497)")
            yield

    def connected(self, sql: Statements, driver_connection: Any) -> None:
        if sql.is_direct and sql.tag:
            sql.script(f"SET application_name = '{sql.tag}'")

    def _tagging(self, sql: Statements) -> list[str]:
        """Behind a pooler, a server connection is ours only for the length of a transaction."""
        return [f"SET LOCAL application_name = '{sql.tag}'"] if sql.tag and not sql.is_direct else []

    def begin(self, sql: Statements) -> list[str]:
        return [
            "BEGIN ISOLATION LEVEL READ COMMITTED",
            *self._tagging(sql),
            "SET LOCAL lock_timeout = '10s'",
            # A frozen process's locks may be in the way of the very start-up that would end them.
            "SET LOCAL idle_in_transaction_session_timeout = '10s'",
        ]

    def prepare_for_handlers(self, sql: Statements) -> float | None:
        sql.home, sql.role, milliseconds = sql.rows(
            f"SELECT ({_HOME.format('{inbox}')}), current_setting('role'),"
            " (SELECT setting FROM pg_settings WHERE name = 'idle_in_transaction_session_timeout')"
        )[0]
        return int(milliseconds) / 1000 or None

    def begin_handler(self, sql: Statements, isolation: str) -> list[str]:
        return [f"BEGIN ISOLATION LEVEL {isolation}", *self._tagging(sql), _BLOCK_COMMIT]

    def has_written(self, sql: Statements) -> bool:
        return bool(sql.value("SELECT txid_current_if_assigned() IS NOT NULL"))

    def commit_handler(self) -> list[str]:
        return [_ALLOW_COMMIT, "COMMIT"]

    @contextmanager
    def own_rights(self, sql: Statements) -> Iterator[None]:
        handlers_role = sql.value("{one_plan} SELECT current_setting('role')")
        if sql.role is None or handlers_role == sql.role:
            yield
            return
        sql.script(f"SET LOCAL role = {_literal(sql.role)}")
        yield
        sql.script(f"SET LOCAL role = {_literal(handlers_role)}")

    def with_own_rights(self, sql: Statements, statements: list[str]) -> list[str]:
        if sql.role is None:
            return statements
        return [
            "SELECT set_config('dostavka.handlers_role', current_setting('role'), true),"
            f" set_config('role', {_literal(sql.role)}, true)",
            *statements,
            "SELECT set_config('role', current_setting('dostavka.handlers_role'), true)",
        ]

    def receipt_statements(self, sql: Statements, receipt: Receipt) -> list[str]:
        if len(receipt.deliveries) > 1 or sql.role is None:
            return []
        one = receipt.deliveries[0]
        token = f"'{receipt.token}'" if receipt.checks_claim else "NULL"
        has_test_clock = self.offset or self.clock is not PostgreSQL.clock
        now = self.parse("{now}")[0][0] if has_test_clock else "NULL"
        return [
            "SET CONSTRAINTS ALL IMMEDIATE",  # deferred triggers must run under the handler's role, not ours
            f"SET LOCAL role = {_literal(sql.role)}",
            f"CALL {sql.home}.dostavka_write_receipt('{receipt.subscription}', {one.seq:d}, {_literal(one.id)},"
            f" {_literal(one.source)}, '{receipt.process}', {token}, {receipt.waits_for_disk}, {now})",
        ]

    def require_claim(self, sql: Statements, receipt: Receipt) -> None:
        claim = "{one_plan} SELECT 1 FROM {claims} WHERE subscription = :subscription AND token = :token"
        if receipt.checks_claim and not sql.rows(
            claim, subscription=receipt.subscription, token=receipt.token
        ):
            raise Superseded

    def flush(self, sql: Statements, process: str, from_seq: int = LOWEST_SEQ) -> None:
        sql.run(self.keep_plan(sql) + _FLUSH, process=process, from_seq=from_seq)

    def connections(self, sql: Statements, tag: str) -> list[int]:
        return sql.column(f"SELECT pid {_TAGGED}", tag=tag, prefix=f"{tag}:%")

    def terminate(self, sql: Statements, tag: str) -> None:
        # One that waits for the standby has committed. Ending it would show its commit before the standby has it.
        not_replicating = "wait_event IS DISTINCT FROM 'SyncRep'"
        sql.rows(
            f"SELECT pg_terminate_backend(pid) {_TAGGED} AND {not_replicating}", tag=tag, prefix=f"{tag}:%"
        )

    def open_transactions(self, sql: Statements) -> list[tuple[int, float, str]]:
        rows = sql.rows(
            "SELECT pid, date_part('epoch', clock_timestamp() - xact_start) AS age FROM pg_stat_activity"
            " WHERE datname = current_database() AND backend_type = 'client backend'"
            " AND pid <> pg_backend_pid() AND xact_start IS NOT NULL ORDER BY age DESC LIMIT 10"
        )
        return [(pid, float(age), f"SELECT pg_terminate_backend({pid:d})") for pid, age in rows]

    def is_conflict(self, error: BaseException) -> bool:
        return bool(_codes(error) & {"40001", "40P01"})

    def is_superseded(self, error: BaseException) -> bool:
        return _SUPERSEDED in _codes(error)

    def is_stale_connection(self, error: BaseException) -> bool:
        codes = _codes(error)
        is_read_only = "25006" in codes
        has_outdated_plan = "0A000" in codes and any(map(_is_about_a_cached_plan, causes(error)))
        return is_read_only or has_outdated_plan

    def is_idle_timeout(self, error: BaseException) -> bool:
        return bool(_codes(error) & {"25P03", "25P04"})

    def is_missing_table(self, error: BaseException) -> bool:
        return "dostavka_" in str(error) and "42P01" in _codes(error)

    def notify(self, sql: Statements, payloads: list[str]) -> None:
        sql.script(*(f"NOTIFY {CHANNEL}, {_literal(payload)}" for payload in payloads))

    def notify_and_count(self, sql: Statements, payload: str) -> int:
        return int(sql.value(_NOTIFY_AND_COUNT, payload=payload) or 0)

    def tidy(self, sql: Statements, table: str) -> None:
        # Autovacuum comes once a minute; until then every claim walks over the deleted rows' index entries.
        sql.script(f"VACUUM (SKIP_LOCKED) {self.table(table)}")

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
        these, numbers = self.among(seqs)
        has_list = ":seqs" in these  # which is spelt out, so that no two statements are the same
        sql.run(
            ("" if has_list else self.keep_plan(sql))
            + f"WITH moved AS (DELETE FROM {source} WHERE {where} AND {these} RETURNING {columns})"
            f" INSERT INTO {target} ({columns}) SELECT {columns} FROM moved",
            **values,
            **numbers,
        )

    def lock_arrivals(self, sql: Statements, subscription: str) -> None:
        # Our `receive` takes no lock of the subscription's, to be fast. This one conflicts with its INSERT.
        sql.run("LOCK TABLE {receipts} IN SHARE ROW EXCLUSIVE MODE")

    def receive(self, sql: Statements, subscription: str, arrivals: Sequence[Arrival]) -> int:
        rows, body_at, properties_at = [], 1, 1
        for a in arrivals:
            body, properties = len(a.body), len(a.properties)
            row = {
                "i": a.id,
                "s": a.source,
                "t": a.type,
                "k": a.key,
                "o": body_at,
                "b": body,
                "w": a.written_at,
            }
            row["q"], row["p"] = properties_at, properties
            if a.correlation_id or a.reason:
                row.update(c=a.correlation_id, r=a.reason, e=a.error)
            rows.append(row)
            body_at += body
            properties_at += properties
        return sql.run(
            _RECEIVE,
            rows=to_json(rows).decode(),
            subscription=subscription,
            bodies=b"".join([a.body for a in arrivals]),
            properties=b"".join([a.properties for a in arrivals]),
        )


def _literal(text: str) -> str:
    """Text as a constant, whatever `standard_conforming_strings` is."""
    return "E'" + text.replace("\\", "\\\\").replace("'", "''") + "'"


def _codes(error: BaseException) -> set[str | None]:
    """psycopg2 has its own name for the code."""
    return {getattr(cause, name, None) for cause in causes(error) for name in ("sqlstate", "pgcode")}


def _is_about_a_cached_plan(error: Any) -> bool:
    """By the server function that raised it, since the message depends on the server's language."""
    of_psycopg = getattr(getattr(error, "diag", None), "source_function", None)
    of_asyncpg = getattr(error, "server_source_function", None)
    return "RevalidateCachedQuery" in (of_psycopg, of_asyncpg)
