"""Deliveries that a subscription drops on purpose, such as the types that it skips."""

from dostavka.store import holds, inbox
from dostavka.store.records import Delivery
from dostavka.store.sql import Sql

_ADD = "UPDATE {dropped} SET messages = messages + :count WHERE subscription = :subscription"


def add(sql: Sql, subscription: str, count: int) -> None:
    if not sql.run(_ADD, subscription=subscription, count=count):
        sql.run(
            "INSERT INTO {dropped} (subscription, messages) VALUES (:subscription, 0) "
            + sql.dialect.upsert(["subscription"]),
            subscription=subscription,
        )
        sql.run(_ADD, subscription=subscription, count=count)


def total(sql: Sql, subscription: str) -> int:
    statement = "SELECT sum(messages) FROM {dropped} WHERE subscription = :subscription"
    return int(sql.value(statement, subscription=subscription) or 0)


def drop_stored(sql: Sql, subscription: str, delivery: Delivery) -> None:
    """Drop a message that is in the inbox already, and let its key go on."""
    with sql.transaction():
        statement = f"DELETE FROM {{inbox}} WHERE {inbox.THE_MESSAGE}"
        if sql.run(statement, subscription=subscription, **inbox.identity(delivery)):
            inbox.note(sql, subscription, delivery.seq, 0, "discarded")
            add(sql, subscription, 1)
    if delivery.key is not None:
        holds.release(sql, holds.inbox_table(subscription), [delivery.key])
