"""The message types whose handlers keep failing. All of a subscription's processes go by them."""

from collections.abc import Iterable

from dostavka.store.sql import Sql


def current(sql: Sql, subscription: str) -> set[str]:
    """The types that are slowed down now."""
    return set(
        sql.column(
            "SELECT type FROM {slowdowns} WHERE subscription = :subscription AND ends_at > {now}",
            subscription=subscription,
        )
    )


def begin(sql: Sql, subscription: str, types: Iterable[str], seconds: float) -> None:
    sql.many(
        "INSERT INTO {slowdowns} (subscription, type, began_at, ends_at)"
        " VALUES (:subscription, :type, {now}, {now} + :seconds) "
        + sql.dialect.upsert(["subscription", "type"], ["began_at", "ends_at"]),
        [{"subscription": subscription, "type": type, "seconds": seconds} for type in sorted(types)],
    )


def end(sql: Sql, subscription: str, types: Iterable[str]) -> None:
    sql.run(
        "DELETE FROM {slowdowns} WHERE subscription = :subscription AND type IN :types",
        subscription=subscription,
        types=sorted(types),
    )
