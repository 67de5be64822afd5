"""Wakes the relay when the application's transaction, which has written messages, commits."""

import functools
from collections.abc import Callable
from typing import Any

from sqlalchemy import Connection, event
from sqlalchemy.orm import Session

_WAKERS = "dostavka_wakers"


def after_commit(holder: Session | Connection, service: str, wake: Callable[[], None]) -> None:
    if isinstance(holder, Session) and isinstance(holder.bind, Connection):
        holder = holder.bind  # which may commit without the session
    if isinstance(holder, Session):
        _listen_to_sessions()
    elif _WAKERS not in vars(holder):
        # A connection's event comes just before its commit. A relay that finds nothing looks again at once.
        event.listen(holder, "commit", _wake)
    vars(holder).setdefault(_WAKERS, {})[service] = wake


def _wake(holder: Any) -> None:
    wakers = vars(holder).get(_WAKERS)
    while wakers:
        wakers.popitem()[1]()


def _wake_after_session(session: Session) -> None:
    if _WAKERS in vars(session) and not session.in_nested_transaction():
        _wake(session)


@functools.cache
def _listen_to_sessions() -> None:
    event.listen(Session, "after_commit", _wake_after_session)
