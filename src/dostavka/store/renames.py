"""The names that services and subscriptions have had, and the statements of a move from one to another."""

from collections.abc import Iterator
from typing import Any, Literal, NamedTuple

from pydantic_core import from_json

from dostavka.store import fills, owned
from dostavka.store.holds import outbox_table
from dostavka.store.records import State, route_to
from dostavka.store.sql import Sql

Kind = Literal["service", "subscription"]

# Rows that describe running processes, or that the new name has of its own. They are dropped, not moved.
_NOT_MOVED = (
    "leases",
    "claims",
    "fills",
    "bindings",
    "retiring",
    "slowdowns",
    "rearranged",
    "processes",
    "places",
)
_ANY_STATE = f"state IN ({', '.join(f'{state:d}' for state in State)})"


class Name(NamedTuple):
    """What is known of a name that has taken part in a rename. All three are full names."""

    stored_as: str
    """The name that its rows have now."""
    first: str
    """The name from which its idempotency keys are made, which must never change."""


def names(sql: Sql, kind: Kind) -> dict[str, Name]:
    rows = sql.rows("SELECT name, stored_as, first_name FROM {names} WHERE kind = :kind", kind=kind)
    return {name: Name(stored_as, first) for name, stored_as, first in rows}


def record(sql: Sql, kind: Kind, name: str, known: Name) -> None:
    sql.run(
        "INSERT INTO {names} (kind, name, stored_as, first_name) VALUES (:kind, :name, :stored_as, :first) "
        + sql.dialect.upsert(["kind", "name"], ["stored_as", "first_name"]),
        kind=kind,
        name=name,
        **known._asdict(),
    )


def record_move(sql: Sql, kind: Kind, old: str, new: str, first: str) -> None:
    """Point every name that led to the old one at the new one."""
    earlier = [name for name, known in names(sql, kind).items() if known.stored_as == old]
    for name in sorted({old, new, *earlier}):
        record(sql, kind, name, Name(new, first))


class Registered(NamedTuple):
    """A subscription's row."""

    service: str
    created_at: float
    gap_at: float | None


def subscriptions(sql: Sql) -> dict[str, Registered]:
    """All that this database has, of every service."""
    rows = sql.rows("SELECT name, service, created_at, gap_at FROM {subscriptions}")
    return {name: Registered(*rest) for name, *rest in rows}


def declarations(sql: Sql, namespace: str) -> dict[str, dict[str, Any]]:
    """What each service of a namespace declared when it was last set up or started."""
    everyone = {name: from_json(text) for name, text in sql.rows("SELECT name, declaration FROM {services}")}
    return {name: declared for name, declared in everyone.items() if declared.get("namespace") == namespace}


def services(sql: Sql, namespace: str) -> set[str]:
    """The full names of a namespace's services, with those that have written messages and never been set up."""
    writers = set()
    for table in ("{outbox}", "{scheduled}"):
        name = ""
        # One step through the index for each service. DISTINCT would read every message.
        while name := sql.value(f"SELECT min(service) FROM {table} WHERE service > :after", after=name):
            writers.add(name)
    unknown = writers - set(sql.column("SELECT name FROM {services}"))
    return {name for name in unknown if name.startswith(f"{namespace}.")} | declarations(
        sql, namespace
    ).keys()


def unbind(sql: Sql, subscription: str) -> None:
    sql.run("DELETE FROM {bindings} WHERE subscription = :name", name=subscription)


def readdress(sql: Sql, service: str, old: str, new: str) -> None:
    """Send to a subscription's new queue what its service has written for the old one."""
    sql.run(
        f"UPDATE {{outbox}} {{by_key}} SET route = :new WHERE service = :service AND {_ANY_STATE} AND route = :old",
        service=service,
        old=route_to("", old),
        new=route_to("", new),
    )


def drop_addressed(sql: Sql, service: str, subscription: str) -> None:
    """Delete what a service has written for one subscription's queue alone."""
    sql.run(
        f"DELETE FROM {{outbox}} WHERE service = :service AND {_ANY_STATE} AND route = :route",
        service=service,
        route=route_to("", subscription),
    )


def rows_to_move(sql: Sql, tables: dict[str, owned.Owned], name: str) -> int:
    return sum(owned.count(sql, table, name) for key, table in tables.items() if key not in _NOT_MOVED)


class Moved(NamedTuple):
    rows: int
    handled_twice: int = 0
    """Messages that had been handled under both names before the move."""


def move_subscription(sql: Sql, old: str, new: str) -> Iterator[Moved]:
    """Give a subscription's rows to another, a batch at a time. Neither may be handling."""
    for batch in owned.batches(sql, owned.OF_SUBSCRIPTIONS["receipts"], old):
        with sql.transaction():
            moved = _move_receipts(sql, batch, old, new)
        yield moved
    # A processor that found timers without their clock would start a new one, from zero.
    for name in dict.fromkeys(["clocks", *owned.OF_SUBSCRIPTIONS]):
        if name != "receipts" and name not in _NOT_MOVED:
            yield from map(Moved, owned.move(sql, owned.OF_SUBSCRIPTIONS[name], old, new))
    paused_at, gap_at = sql.rows("SELECT paused_at, gap_at FROM {subscriptions} WHERE name = :old", old=old)[
        0
    ]
    for column, time in (("paused_at", paused_at), ("gap_at", gap_at)):
        sql.run(
            f"UPDATE {{subscriptions}} SET {column} = :time WHERE name = :new AND {column} IS NULL",
            time=time,
            new=new,
        )


def _move_receipts(sql: Sql, batch: owned.Batch, old: str, new: str) -> Moved:
    """While both names were bound, both got each message. Keep the copy that was handled, or else the old one."""
    sql.dialect.lock_arrivals(sql, new)
    rows = sql.rows(f"SELECT id, source, seq, at FROM {{receipts}} WHERE {batch.where}", **batch.values)
    if not rows:
        return Moved(0)
    under_new = fills.receipts_with_ids(sql, new, [row[0] for row in rows])
    pairs = [((seq, at), under_new[id, source]) for id, source, seq, at in rows if (id, source) in under_new]

    waiting_in_new = fills.waiting_among(sql, new, [seq for _, (seq, _) in pairs])
    fills.delete_waiting(sql, new, list(waiting_in_new))
    fills.delete_receipts(sql, new, [theirs for _, theirs in pairs if theirs[0] in waiting_in_new])
    fills.delete_references(sql, new, list(waiting_in_new))

    handled_in_new = [ours for ours, theirs in pairs if theirs[0] not in waiting_in_new]
    waiting_in_old = fills.waiting_among(sql, old, [seq for seq, _ in handled_in_new])
    fills.delete_waiting(sql, old, list(waiting_in_old))
    fills.delete_receipts(sql, old, handled_in_new)
    fills.delete_references(sql, old, [seq for seq, _ in handled_in_new])

    sql.run(f"UPDATE {{receipts}} SET subscription = :new WHERE {batch.where}", new=new, **batch.values)
    return Moved(len(rows), len(handled_in_new) - len(waiting_in_old))


def delete_subscription(sql: Sql, name: str) -> Iterator[int]:
    """Delete all its rows, a batch at a time. Its own row goes last, so that what is left can be found again."""
    for table in owned.OF_SUBSCRIPTIONS.values():
        yield from owned.delete(sql, table, name)
    with sql.transaction():
        sql.run("DELETE FROM {names} WHERE kind = 'subscription' AND stored_as = :name", name=name)
        sql.run("DELETE FROM {subscriptions} WHERE name = :name", name=name)


def move_service(sql: Sql, old: str, new: str, source: str) -> Iterator[int]:
    """Give a service's rows to another. Its messages keep their `source`, which is part of their identity."""
    changes = {"old": old, "new": new, "source": source}
    kept_source = "source = coalesce(source, :source)"
    # The outbox moves at once, since a relay of the new name would send a part of it ahead of the rest.
    with sql.transaction():
        moved = sql.run(
            f"UPDATE {{outbox}} {{by_key}} SET service = :new, {kept_source} WHERE service = :old", **changes
        )
        sum(owned.move(sql, owned.HOLDS, outbox_table(old).owner, outbox_table(new).owner))
        # A relay reads the unrouted and retrying messages anew when it takes the lease.
        sql.run("UPDATE {services} SET relay = NULL, relay_until = 0 WHERE name = :new", new=new)
    yield moved
    for name, table in owned.OF_SERVICES.items():
        if name in _NOT_MOVED:
            sum(owned.delete(sql, table, old))
        elif name in ("scheduled", "sent"):
            for where, values in owned.batches(sql, table, old):
                yield sql.run(
                    f"UPDATE {table.name} SET service = :new, {kept_source} WHERE {where}",
                    **changes,
                    **values,
                )
        elif name != "outbox":
            yield from owned.move(sql, table, old, new)


def delete_service(sql: Sql, name: str) -> None:
    sql.run("DELETE FROM {services} WHERE name = :name", name=name)
