"""What the database remembers of each subscription's queue and bindings."""

from dostavka.errors import SchemaError
from dostavka.store.sql import Row, Sql

_BINDING = "subscription = :name AND route = :route"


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


def retiring(sql: Sql, service: str, unhandled_for: float | None = None) -> list[Row]:
    """The subscription and route of each binding that `setup` has marked, or of those unhandled for so long."""
    return sql.rows(
        "SELECT r.subscription, r.route FROM {retiring} r JOIN {subscriptions} s ON s.name = r.subscription"
        " WHERE s.service = :service AND r.is_wanted_again = 0"
        + ("" if unhandled_for is None else " AND r.handled_at < {now} - :seconds"),
        service=service,
        seconds=unhandled_for,
    )


def ever_retiring(sql: Sql, service: str) -> list[Row]:
    """As `retiring`, with the bindings whose mark a later `setup` has taken away."""
    return sql.rows(
        "SELECT r.subscription, r.route FROM {retiring} r JOIN {subscriptions} s ON s.name = r.subscription"
        " WHERE s.service = :service",
        service=service,
    )


def mark_retiring(sql: Sql, name: str, route: str) -> None:
    """A binding that is marked already keeps its date."""
    sql.run(f"DELETE FROM {{retiring}} WHERE {_BINDING} AND is_wanted_again = 1", name=name, route=route)
    sql.run(
        "INSERT INTO {retiring} (subscription, route, handled_at) VALUES (:name, :route, {now}) "
        + sql.dialect.upsert(["subscription", "route"]),
        name=name,
        route=route,
    )


def unmark_retiring(sql: Sql, name: str, route: str) -> None:
    sql.run(f"UPDATE {{retiring}} SET is_wanted_again = 1 WHERE {_BINDING}", name=name, route=route)


def note_handled(sql: Sql, name: str, route: str) -> None:
    sql.run(f"UPDATE {{retiring}} SET handled_at = {{now}} WHERE {_BINDING}", name=name, route=route)


def unbind_if_retiring(sql: Sql, name: str, route: str) -> None:
    """A `setup` may have taken the mark away just now. The next declaration then binds the queue again."""
    sql.run(
        f"DELETE FROM {{bindings}} WHERE {_BINDING}"
        f" AND EXISTS (SELECT 1 FROM {{retiring}} WHERE {_BINDING} AND is_wanted_again = 0)",
        name=name,
        route=route,
    )
