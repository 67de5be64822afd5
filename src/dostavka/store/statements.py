"""Runs the library's statements on a DB-API cursor, whatever the driver.

A statement names tables and dialect fragments in braces (`{inbox}`, `{now}`) and values with a colon
(`:seq`). A list value stands for a parenthesised list, as in `seq IN :seqs`.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, Protocol

Row = tuple[Any, ...]

ONE_PLAN = "/* one plan */"

_MARKS = {"pysqlite": "?", "aiosqlite": "?", "asyncpg": "$"}

_ROW_BY_ROW = ("psycopg2", "pymysql", "django")
"""The drivers whose `executemany` may make a round trip for each row."""
_ROWS_IN_AN_INSERT = 80
"""So few that the values fit in SQLite's smallest limit, which is 999."""
_BYTES_IN_AN_INSERT = 256 << 10
"""So few that the statement fits in a small packet of MySQL's. A larger row goes alone."""


class Syntax(Protocol):
    """The part of a dialect that it takes to run a statement. `Dialect` says what each method does."""

    def parse(self, statement: str, home: str | None = None) -> tuple[list[str], list[str]]: ...

    def text_list(self, values: list[str]) -> tuple[str, list[str]]: ...

    def fetch(self, cursor: Any) -> list[Row]: ...

    def begin(self, sql: Statements) -> list[str]: ...

    def end(self, how: str) -> list[str]: ...


class Statements:
    """Outside `transaction`, each statement on one of the library's own connections commits alone."""

    def __init__(self, cursor: Any, dialect: Syntax, driver: str, tag: str = "", begun: bool = False) -> None:
        self.cursor = cursor
        self.dialect = dialect
        self.driver = driver
        self.tag = tag
        self.begun = begun
        self.keeps_plans = False
        self._mark = _MARKS.get(driver, "%s")
        self.home: str | None = None
        """Where the tables are, quoted. Set on handlers' connections, whose search path a handler may change."""
        self.role: str | None = None
        """The role that the connection began with. Set where a handler may change that."""
        self.is_direct = False
        """Set once it is known that no pooler is between, so that settings may outlive a transaction."""

    def rows(self, statement: str, /, **values: Any) -> list[Row]:
        return self.dialect.fetch(self._execute(*self.render(statement, values)))

    def row(self, statement: str, /, **values: Any) -> Row | None:
        rows = self.rows(statement, **values)
        return rows[0] if rows else None

    def value(self, statement: str, /, **values: Any) -> Any:
        rows = self.rows(statement, **values)
        return rows[0][0] if rows else None

    def exists(self, rows: str, /, **values: Any) -> bool:
        """Whether there is any row, given what would follow FROM."""
        return bool(self.value(f"SELECT CASE WHEN EXISTS (SELECT 1 FROM {rows}) THEN 1 ELSE 0 END", **values))

    def column(self, statement: str, /, **values: Any) -> list[Any]:
        return [row[0] for row in self.rows(statement, **values)]

    def run(self, statement: str, /, **values: Any) -> int:
        """Return the number of rows that the statement matched."""
        return int(self._execute(*self.render(statement, values)).rowcount)

    def many(self, statement: str, rows: Sequence[dict[str, Any]]) -> None:
        """Run a statement without list values once for each row, in order."""
        if len(rows) == 1:
            self._execute(*self.render(statement, rows[0]))
        elif rows:
            names = self.dialect.parse(statement, self.home)[1]
            text = self.render(statement, rows[0])[0]
            self._execute_many(text, [tuple([row[name] for name in names]) for row in rows])

    def insert(self, into: str, row: str, rows: Sequence[dict[str, Any]]) -> None:
        """Insert rows in order, in few round trips. `into` is the table with its columns, and `row` a row of VALUES."""
        if self.driver not in _ROW_BY_ROW:
            self.many(f"INSERT INTO {into} VALUES {row}", rows)
            return
        start = self.render(f"INSERT INTO {into} VALUES ", {})[0]
        for some in _for_one_insert([self.render(row, values) for values in rows]):
            text = start + ", ".join([text for text, _ in some])
            self._execute(text, tuple([value for _, values in some for value in values]))

    def script(self, *statements: str) -> None:
        """Run finished statements, in one round trip where the driver can."""
        for statement in statements:
            self.cursor.execute(statement)

    def send(self, *statements: str) -> Callable[[], None] | None:
        """As `script`. If the driver can go on without the answer, returns the function that waits for it."""
        self.script(*statements)
        return None

    @contextmanager
    def transaction(self, isolation: None = None, *then: str) -> Iterator[None]:
        """Commit on success. After an error `run` rolls back, and so learns whether the connection is lost."""
        if self.begun:
            yield
            return
        self.begun = True
        self.script(*self.dialect.begin(self), *then)
        yield
        self.script(*self.dialect.end("COMMIT"))
        self.begun = False

    def render(self, statement: str, values: dict[str, Any]) -> tuple[str, tuple[Any, ...]]:
        pieces, names = self.dialect.parse(statement, self.home)
        given = tuple([values[name] for name in names])
        if list not in map(type, given):
            return _marked("\0".join(pieces), self._mark), given
        parts = [pieces[0]]
        arguments: list[Any] = []
        for name, value, piece in zip(names, given, pieces[1:], strict=True):
            if type(value) is not list:
                arguments.append(value)
                parts.append("\0")
            elif value and type(value[0]) is int:
                parts.append(f"({','.join(map(str, map(int, value)))})")
            elif value:
                fragment, more = self.dialect.text_list(value)
                arguments += more
                parts.append(fragment)
            else:
                raise ValueError(f"the list :{name} is empty")
            parts.append(piece)
        return _marked.__wrapped__("".join(parts), self._mark), tuple(arguments)

    def _execute(self, text: str, arguments: tuple[Any, ...]) -> Any:
        if self.driver == "psycopg":
            # Queue tables swing between empty and huge; a plan cached for one is ruinous for the other.
            self.cursor.execute(text, arguments, prepare=None if ONE_PLAN in text else False)
        else:
            self.cursor.execute(text, arguments)
        return self.cursor

    def _execute_many(self, text: str, rows: list[tuple[Any, ...]]) -> None:
        self.cursor.executemany(text, rows)


def _for_one_insert(rows: list[tuple[str, Row]]) -> Iterator[list[tuple[str, Row]]]:
    """Divide rendered rows among statements."""
    some: list[tuple[str, Row]] = []
    total = 0
    for text, values in rows:
        size = sum([len(value) for value in values if isinstance(value, str | bytes)])
        if some and (len(some) == _ROWS_IN_AN_INSERT or total + size > _BYTES_IN_AN_INSERT):
            yield some
            some, total = [], 0
        some.append((text, values))
        total += size
    if some:
        yield some


@lru_cache(1000)
def _marked(text: str, mark: str) -> str:
    """Put the driver's placeholder where the text has NUL. psycopg works less if it gets one object again."""
    if mark == "$":
        first, *rest = text.split("\0")
        return first + "".join(f"${number}{part}" for number, part in enumerate(rest, 1))
    return (text if mark == "?" else text.replace("%", "%%")).replace("\0", mark)
