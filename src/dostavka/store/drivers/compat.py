"""The private names of database drivers that have no public substitute."""

from typing import Any


def asyncpg_socket(connection: Any) -> int:
    return int(connection._transport.get_extra_info("socket").fileno())


def asyncpg_believe_in_transaction(connection: Any, believes: bool) -> None:
    """asyncpg streams rows only within a transaction that it believes to have begun itself."""
    connection._top_xact = connection.transaction() if believes else None


def asyncpg_stop_caching_statements(connection: Any) -> None:
    """The public way is an argument of `connect`, which the application calls."""
    connection._stmt_cache.set_max_size(0)
    connection._stmt_cache_enabled = False


def mysql_socket(connection: Any) -> int:
    """mysqlclient has a public method for it, and PyMySQL does not."""
    return int(connection.fileno() if hasattr(connection, "fileno") else connection._sock.fileno())
