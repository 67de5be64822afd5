"""A connection as the store's functions get it. Dialects are built on `Statements`, and the rest on this."""

from typing import Any

from dostavka.store.dialects.base import Dialect
from dostavka.store.statements import Row as Row
from dostavka.store.statements import Statements


class Bound(str):
    """A statement for `Sql.send`, with its values apart, so that the server's log of errors does not show them."""

    arguments: tuple[Any, ...]


class Sql(Statements):
    """Runs statements, and has the whole dialect at hand for what databases do differently."""

    dialect: Dialect
    takes_bound_statements = False
    """Whether `send` takes `Bound` statements."""


class Collector(Sql):
    """Runs nothing, and keeps the statements for a later `send` on `target`. It is for work that only writes."""

    rowcount = -1

    def __init__(self, target: Sql) -> None:
        super().__init__(None, target.dialect, target.driver, begun=True)
        self.home = target.home
        self.statements: list[str] = []
        self._mark = "$"

    def _execute(self, text: str, arguments: tuple[Any, ...]) -> Any:
        statement = Bound(text)
        statement.arguments = arguments
        self.statements.append(statement)
        return self

    def _execute_many(self, text: str, rows: list[tuple[Any, ...]]) -> None:
        for arguments in rows:
            self._execute(text, arguments)
