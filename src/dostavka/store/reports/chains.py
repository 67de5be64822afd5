"""Following one message to those that it caused, for `settled`."""

from dostavka.store.reports.search import WRITTEN_COLUMNS, Written
from dostavka.store.sql import Sql

# In the order in which a row moves, so that one on the move is seen twice rather than missed.
# The history's key begins with its owner. Wrapping the owner keeps planners from walking all its rows.
_SCHEDULED = "due_at, NULL FROM {scheduled} WHERE service = :service"
_OUTBOX = "NULL, NULL FROM {outbox} WHERE service = :service"
_SENT = "NULL, at FROM {sent} WHERE coalesce(service, '') = :service"


def written(sql: Sql, service: str, message_id: str) -> list[Written]:
    """What a service has written under an id, wherever it is now."""
    return _everywhere(sql, "id = :id", service=service, id=message_id)


def caused(sql: Sql, service: str, ids: list[str], chains: list[str]) -> list[Written]:
    """All that the handlers of these messages wrote, within the chains of these correlation ids."""
    condition = "correlation_id IN :chains AND causation_id IN :ids"
    return _everywhere(sql, condition, service=service, ids=ids, chains=chains)


def _everywhere(sql: Sql, condition: str, **values: object) -> list[Written]:
    return [
        Written(*row)
        for place in (_SCHEDULED, _OUTBOX, _SENT)
        for row in sql.rows(f"SELECT {WRITTEN_COLUMNS}, {place} AND {condition}", **values)
    ]
