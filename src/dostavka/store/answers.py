"""The answers that a service has received to its commands, kept for `Service.answer`."""

from collections.abc import Sequence
from typing import NamedTuple

from dostavka.store.sql import Sql

_READ_AT_ONCE = 500


class KeptAnswer(NamedTuple):
    """A reply or a refusal as it travelled. `service` is the full name of the command's sender."""

    service: str
    command_id: str
    type: str
    message_key: str | None
    body: bytes
    properties: bytes


def keep(sql: Sql, answers: Sequence[KeptAnswer]) -> None:
    """A repeat adds a second row, which `find` passes over."""
    with sql.transaction():
        sql.many(
            "INSERT INTO {answers} (service, at, command_id, type, message_key, body, properties)"
            " VALUES (:service, {now}, :command_id, :type, :message_key, :body, :properties)",
            [answer._asdict() for answer in answers],
        )


def find(sql: Sql, service: str, command_ids: list[str]) -> dict[str, KeptAnswer]:
    """The first answer to each of these commands that has one."""
    found: dict[str, KeptAnswer] = {}
    for start in range(0, len(command_ids), _READ_AT_ONCE):
        # The table's key begins with the service. Wrapping it keeps planners from walking all its rows.
        rows = sql.rows(
            "SELECT command_id, type, message_key, body, properties FROM {answers}"
            " WHERE command_id IN :ids AND coalesce(service, '') = :service ORDER BY seq + 0",
            ids=command_ids[start : start + _READ_AT_ONCE],
            service=service,
        )
        for command_id, type, key, body, properties in rows:
            found.setdefault(command_id, KeptAnswer(service, command_id, type, key, body, properties))
    return found


def has_queue(sql: Sql, service: str) -> bool:
    """Whether some process has made the service a queue for answers at the broker."""
    return sql.exists("{answer_queues} WHERE service = :service", service=service)


def note_queue(sql: Sql, service: str) -> None:
    sql.run(
        "INSERT INTO {answer_queues} (service) VALUES (:service) " + sql.dialect.upsert(["service"]),
        service=service,
    )
