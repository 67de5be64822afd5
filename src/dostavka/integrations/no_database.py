"""Stands in for the database of a service that was declared with none, so that its contracts can be read."""

from collections.abc import Callable
from typing import Any, NoReturn

from dostavka.errors import ConfigurationError


class NoDatabase:
    def __str__(self) -> str:
        return "no database"

    def check_handler(self, handler: Callable[..., Any]) -> None:
        """Either kind may be right for the database that the service has elsewhere."""

    @property
    def dialect(self) -> NoReturn:
        _refuse()

    def connection(self, tag: str = "") -> NoReturn:
        _refuse()

    def write(self, session: Any, work: object, service: str, committed: object) -> NoReturn:
        _refuse()


def _refuse() -> NoReturn:
    raise ConfigurationError(
        "the service has database=None, which is enough only for `dostavka contracts`;"
        " set its database URL, or give it a sessionmaker, an Engine or a Django connection"
    )
