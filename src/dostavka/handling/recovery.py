"""Puts work back in motion: a dead process's claims, and dead letters that this process can read."""

import logging
from dataclasses import replace

from pydantic_core import from_json

from dostavka.declarations.subscription import Subscription
from dostavka.errors import ContractError
from dostavka.handling import failures
from dostavka.intake.arrivals import identify
from dostavka.store import inbox, registry
from dostavka.store.records import Reason, State, Suspicion
from dostavka.store.registry import Board
from dostavka.store.sql import Sql

log = logging.getLogger("dostavka")

_CRASHED = "its process died while no other handler was running"


def take_over(sql: Sql, subscription: Subscription, board: Board, process: str) -> None:
    """Free a dead process's keys. Only a message that was alone in it spends an attempt."""
    name, claims = subscription.queue_name, dict(board.claims)
    seqs = claims.pop(process, ([], []))[1]
    with sql.transaction():
        if not seqs or not registry.write_claims(sql, name, replace(board), claims):
            return
        for seq, key, attempts, message_id, kind in inbox.suspect(sql, name, seqs):
            failure = failures.counted(
                seq, key, attempts, subscription.handler_of(kind), Reason.CRASHED, _CRASHED
            )
            inbox.fail(sql, name, replace(failure, suspicion=Suspicion.LIKELY))
            log.error("%s: %r %r killed its process on attempt %d", name, kind, message_id, failure.attempts)
    log.warning("%s: took over the work of a process that died", name)


def release_readable(sql: Sql, subscription: Subscription, tried: set[int]) -> None:
    """Release the dead letters that another version of the code refused and this one can read."""
    name, reader = subscription.queue_name, subscription.reader
    refused = inbox.refused(sql, name)
    tried &= {seq for seq, _ in refused}
    released = 0
    for seq, reason in refused:
        if seq in tried:
            continue
        try:
            body, properties = inbox.content(sql, name, seq, State.DEAD)
            reader.decode(body, from_json(properties))
        except (ContractError, inbox.Superseded):
            tried.add(seq)
            continue
        if reason == Reason.CONTRACT:
            released += inbox.revive(sql, name, seq, "released")
        elif "undecodable" not in from_json(properties) and readmit(sql, subscription, seq, "released"):
            released += 1
        else:
            tried.add(seq)
    if released:
        log.info("%s: released %d dead letters that this version can read", name, released)


def readmit(sql: Sql, subscription: Subscription, seq: int, event: str) -> bool:
    """Receive an unreadable dead letter again, if it can now be identified, so that it gets a true receipt."""
    name = subscription.queue_name
    try:
        body, stored = inbox.content(sql, name, seq, State.DEAD)
    except inbox.Superseded:
        return False
    properties = from_json(stored)
    properties.pop("undecodable", None)
    arrival = identify(subscription, body, properties)
    if arrival.reason:
        return False
    with sql.transaction():
        if not inbox.remove_dead(sql, name, seq, event):
            return False
        inbox.receive(sql, name, [arrival])
    return True
