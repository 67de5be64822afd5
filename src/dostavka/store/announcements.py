"""Which dead letters the dead-letter hooks have yet to hear of.

A row's `announce_at` is NULL from its failure on. A process that is calling the hooks moves it a little into
the future, so that another takes over if it dies, and then to `_NEVER`.
"""

from dostavka.store.holds import QueueTable
from dostavka.store.records import State
from dostavka.store.sql import Sql

_NEVER = 1e15
_DEAD = f"state = {State.DEAD:d}"
_DUE = f"{_DEAD} AND (announce_at IS NULL OR announce_at <= {{now}})"


def due(sql: Sql, queue_table: QueueTable, limit: int) -> list[int]:
    return sql.column(
        f"SELECT seq FROM {queue_table.table} WHERE {queue_table.rows} AND {_DUE}"
        f" ORDER BY seq {sql.dialect.first(limit)}",
        name=queue_table.name,
    )


def claim(sql: Sql, queue_table: QueueTable, seq: int, seconds: float) -> bool:
    """False if another process was quicker, or the message is no longer dead."""
    return (
        sql.run(
            f"UPDATE {queue_table.table} {{by_key}} SET announce_at = {{now}} + :seconds"
            f" WHERE {queue_table.rows} AND {_DUE} AND seq = :seq",
            name=queue_table.name,
            seconds=seconds,
            seq=seq,
        )
        > 0
    )


def finish(sql: Sql, queue_table: QueueTable, seq: int) -> None:
    """A message that has been replayed and has died again meanwhile stays due."""
    sql.run(
        f"UPDATE {queue_table.table} {{by_key}} SET announce_at = :never"
        f" WHERE {queue_table.rows} AND {_DEAD} AND announce_at IS NOT NULL AND seq = :seq",
        name=queue_table.name,
        never=_NEVER,
        seq=seq,
    )
