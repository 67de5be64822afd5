"""Tells whether an inbox is full of work, or only of a few keys' long lines."""

from dostavka.store.inbox import all_ready
from dostavka.store.sql import Sql


def of_busiest_keys(sql: Sql, subscription: str, keys: int, newest: int) -> int:
    """How many of the newest ready messages belong to the few keys that have the most of them."""
    recent = f"SELECT message_key FROM {{inbox}} WHERE {all_ready(sql)} ORDER BY seq DESC {sql.dialect.first(newest)}"
    counts = sql.column(
        f"SELECT count(*) AS messages FROM ({recent}) m WHERE message_key IS NOT NULL"
        f" GROUP BY message_key ORDER BY messages DESC {sql.dialect.limit(keys)}",
        subscription=subscription,
    )
    return sum(counts)
