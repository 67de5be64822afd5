"""What the database remembers of each subscription's queue at the broker."""

from dostavka.errors import SchemaError
from dostavka.store.sql import Sql


def owner(sql: Sql, name: str) -> tuple[str, int]:
    """The subscription's service, and the millisecond in which this database first recorded it."""
    row = sql.row("SELECT service, created_at FROM {subscriptions} WHERE name = :name", name=name)
    if row is None:
        raise SchemaError(f"the subscription {name} is missing from the database; run `dostavka setup APP`")
    return row[0], int(row[1] * 1000)


def declared(sql: Sql, name: str) -> int:
    return int(sql.value("SELECT declared FROM {subscriptions} WHERE name = :name", name=name) or 0)


def set_declared(sql: Sql, name: str, level: int) -> None:
    # Nearly always it is unchanged, and a read takes no lock.
    if declared(sql, name) != level:
        sql.run(
            "UPDATE {subscriptions} SET declared = :level WHERE name = :name", level=int(level), name=name
        )
