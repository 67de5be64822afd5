"""The results of handlers' steps.

A row is found by its message's number. It also has the message's time of arrival, so that it expires with the receipt.
"""

from collections.abc import Collection
from typing import NamedTuple

from dostavka.errors import Superseded
from dostavka.store import inbox, side_file
from dostavka.store.records import StepAddress, StepResult
from dostavka.store.sql import Sql


class StepRow(NamedTuple):
    """One of a message's stored steps. They sort in the order in which they ran."""

    at: float
    attempt: int
    ordinal: int
    name: str
    text: str


def find(sql: Sql, subscription: str, step: StepAddress) -> str | None:
    """A step's result, if it has one. Raises `Superseded` if its message is no longer waiting to be handled."""
    # The side file first: a result that is being moved is then found in the table.
    waiting = side_file.find(sql, step)
    row = sql.row(
        f"{sql.dialect.claiming(sql)}SELECT (SELECT result FROM {{steps}} WHERE seq = :seq AND name = :name)"
        f" FROM {{inbox}} WHERE {inbox.READY} AND seq = :seq AND id = :id",
        subscription=subscription,
        seq=step.seq,
        id=step.id,
        name=step.name,
    )
    if row is None:
        raise Superseded
    return row[0] or waiting


def add(sql: Sql, result: StepResult, at: float | None = None) -> None:
    """Insert a result. It fails if the step has one, and does nothing if the message's receipt has gone."""
    sql.run(
        f"{sql.dialect.claiming(sql)}INSERT INTO {{steps}}"
        " (subscription, received_at, seq, name, at, attempt, ordinal, result)"
        " SELECT r.subscription, r.at, r.seq, :name, coalesce(:at, {now}), :attempt, :ordinal, :text"
        # By id too, since after a failover a number may belong to another message.
        " FROM {receipts} r WHERE r.id = :id AND r.source = :source AND r.seq = :seq",
        **result.step._asdict(),
        at=at,
        attempt=result.attempt,
        ordinal=result.ordinal,
        text=result.text,
    )


def add_if_new(sql: Sql, result: StepResult, at: float | None = None) -> str:
    """As `add`, unless the step has a result already. Returns the one that counts, which is the first."""
    stored = _in_table(sql, result.step)
    if stored is None:
        add(sql, result, at)
    return stored or result.text


def set_aside(sql: Sql, result: StepResult) -> str:
    """As `add_if_new`, but into the side file, so that it needs no write lock."""
    side_file.add(sql, result)
    waiting = side_file.find(sql, result.step)
    return _in_table(sql, result.step) or waiting or result.text


def _in_table(sql: Sql, step: StepAddress) -> str | None:
    text: str | None = sql.value(
        "SELECT result FROM {steps} WHERE seq = :seq AND name = :name",
        **step._asdict(),
    )
    return text


def collect(sql: Sql) -> None:
    """Move the results that wait in the side file to the table. Call it outside any transaction."""
    if not side_file.results(sql):
        return
    with sql.transaction():
        # Read again under the write lock, or a result that was moved and erased meanwhile would come back.
        results = side_file.results(sql)
        for result, at in results:
            add_if_new(sql, result, at)
    side_file.remove(sql, [result.step for result, _ in results])


def of_message(sql: Sql, seq: int) -> list[StepRow]:
    """A message's stored steps, in order."""
    found = {
        result.step.name: StepRow(at, result.attempt, result.ordinal, result.step.name, result.text)
        for result, at in side_file.results(sql)
        if result.step.seq == seq
    }
    rows = sql.rows("SELECT at, attempt, ordinal, name, result FROM {steps} WHERE seq = :seq", seq=seq)
    found |= {row.name: row for row in map(StepRow._make, rows)}
    return sorted(found.values())


def remove(sql: Sql, seq: int, names: Collection[str] | None) -> None:
    """Delete these of a message's steps, or all. Call `collect` first."""
    chosen = "" if names is None else " AND name IN :names"
    sql.run(f"DELETE FROM {{steps}} WHERE seq = :seq{chosen}", seq=seq, names=list(names or ()))
