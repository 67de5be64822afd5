"""Who is there: services, subscriptions with their bindings, and live processes."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import from_json, to_json

from dostavka.errors import ConfigurationError, SchemaError
from dostavka.store.sql import Row, Sql


def register_service(sql: Sql, name: str, declaration: dict[str, Any]) -> None:
    sql.run(
        "INSERT INTO {services} (name, declaration) VALUES (:name, :declaration) "
        + sql.dialect.upsert(["name"], ["declaration"]),
        name=name,
        declaration=to_json(declaration).decode(),
    )


def has_service(sql: Sql, name: str) -> bool:
    return sql.dialect.has_table(sql, "services") and bool(
        sql.rows("SELECT 1 FROM {services} WHERE name = :name", name=name)
    )


def register_subscription(sql: Sql, name: str, service: str, routes: Iterable[str]) -> None:
    """Add a subscription and its bindings. They commit together, so its types start to flow together."""
    with sql.transaction():
        sql.run(
            "INSERT INTO {subscriptions} (name, service, created_at, claims) VALUES (:name, :service, {now}, :claims) "
            + sql.dialect.upsert(["name"]),
            name=name,
            service=service,
            claims="{}",
        )
        owner = sql.value("SELECT service FROM {subscriptions} WHERE name = :name", name=name)
        if owner != service:
            raise ConfigurationError(
                f"the subscription {name} belongs to the service {owner}, and {service} would take its messages;"
                " give one of them another subscription= name, or if the service has been renamed, its renamed_from="
            )
        sql.many(
            "INSERT INTO {bindings} (route, subscription) VALUES (:route, :name) "
            + sql.dialect.upsert(["route", "subscription"]),
            [{"route": route, "name": name} for route in sorted(routes)],
        )


def routes(sql: Sql, name: str) -> set[str]:
    return set(sql.column("SELECT route FROM {bindings} WHERE subscription = :name", name=name))


def bindings(sql: Sql, service: str) -> list[Row]:
    """The subscription and route of each of a service's bindings."""
    return sql.rows(
        "SELECT b.subscription, b.route FROM {bindings} b JOIN {subscriptions} s ON s.name = b.subscription"
        " WHERE s.service = :service",
        service=service,
    )


def subscribers(sql: Sql) -> list[Row]:
    """The route and subscription of every binding."""
    return sql.rows("SELECT route, subscription FROM {bindings}")


def receiver(sql: Sql, name: str) -> tuple[set[str], float] | None:
    """A subscription's routes and how long it keeps its receipts, if it is in this database."""
    declaration = sql.value(
        "SELECT v.declaration FROM {subscriptions} s JOIN {services} v ON v.name = s.service WHERE s.name = :name",
        name=name,
    )
    if declaration is None:
        return None
    return routes(sql, name), float(from_json(declaration)["receipts"])


def set_gap(sql: Sql, name: str) -> float:
    """Note that the subscription may have missed messages. Return when the subscription began."""
    sql.run("UPDATE {subscriptions} SET gap_at = {now} WHERE name = :name", name=name)
    return created_at(sql, name)


def created_at(sql: Sql, name: str) -> float:
    """When a subscription was first set up."""
    return float(sql.value("SELECT created_at FROM {subscriptions} WHERE name = :name", name=name))


def clear_gap(sql: Sql, name: str) -> None:
    sql.run("UPDATE {subscriptions} SET gap_at = NULL WHERE name = :name AND gap_at IS NOT NULL", name=name)


def is_paused(sql: Sql, name: str) -> bool:
    """Whether an operator has paused a subscription, or it waits for its history."""
    row = sql.row(
        "SELECT coalesce(paused_at, (SELECT began_at FROM {fills} WHERE subscription = :name))"
        " FROM {subscriptions} WHERE name = :name",
        name=name,
    )
    if row is None:
        raise SchemaError(f"the subscription {name} is missing from the database; run `dostavka setup APP`")
    return row[0] is not None


def set_paused(sql: Sql, name: str, paused: bool) -> None:
    """Pause or resume a subscription's handlers. Resuming also ends any slow-down."""
    value = "coalesce(paused_at, {now})" if paused else "NULL"
    sql.run(f"UPDATE {{subscriptions}} SET paused_at = {value} WHERE name = :name", name=name)
    if not paused:
        sql.run("DELETE FROM {slowdowns} WHERE subscription = :name", name=name)


def renew_relay(sql: Sql, service: str, process: str, seconds: float) -> bool:
    return _lease(sql, service, process, seconds, "relay = :process")


def take_relay(sql: Sql, service: str, process: str, seconds: float) -> bool:
    return _lease(sql, service, process, seconds, f"(relay = :process OR {_is_over('relay_until')})")


def _is_over(until: str) -> str:
    """A lease that ends later than a new one would was taken before the database's clock was set back."""
    return f"{until} < {{now}} OR {until} > {{now}} + :seconds + 0.4"


def _lease(sql: Sql, service: str, process: str, seconds: float, condition: str) -> bool:
    lease = "UPDATE {services} SET relay = :process, relay_until = {now} + :seconds WHERE name = :service"
    return bool(sql.run(f"{lease} AND {condition}", service=service, process=process, seconds=seconds))


def lease_intake(sql: Sql, name: str, reader: str, seconds: float) -> bool:
    """Take or renew the right to read a subscription's queue. During a rename, only the old name has it."""
    return bool(
        sql.run(
            "UPDATE {subscriptions} SET intake = :reader, intake_until = {now} + :seconds"
            f" WHERE name = :name AND (intake = :reader OR {_is_over('intake_until')})"
            " AND NOT EXISTS (SELECT 1 FROM {fills} WHERE subscription = :name AND origin IS NOT NULL)",
            name=name,
            reader=reader,
            seconds=seconds,
        )
    )


def leave_relay(sql: Sql, service: str, process: str) -> None:
    sql.run(
        "UPDATE {services} SET relay = NULL, relay_until = 0 WHERE name = :service AND relay = :process",
        service=service,
        process=process,
    )


def beat(sql: Sql, process: str, service: str, report: dict[str, Any]) -> None:
    sql.run(
        "INSERT INTO {processes} (id, service, started_at, seen_at, report) VALUES (:id, :service, {now}, {now}, :report) "
        + sql.dialect.upsert(["id"], ["seen_at", "report"]),
        id=process,
        service=service,
        report=to_json(report).decode(),
    )


def processes(sql: Sql, service: str) -> dict[str, tuple[float, dict[str, Any]]]:
    """For each of a service's processes, the seconds since its last sign of life, and its report."""
    rows = sql.rows(
        "SELECT id, {now} - seen_at, report FROM {processes} WHERE service = :service", service=service
    )
    return {process: (float(silence), from_json(report)) for process, silence, report in rows}


def remove_process(sql: Sql, process: str) -> None:
    sql.run("DELETE FROM {processes} WHERE id = :id", id=process)
