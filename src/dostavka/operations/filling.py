"""`fill`: gives a subscription its producers' history, ahead of the live messages that wait for it.

It copies from the producers' databases straight into the inbox, so each batch commits together with the
record of how far it has got. The subscription handles nothing until all is in place.
"""

import heapq
import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import NamedTuple

from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.intake.arrivals import unpack
from dostavka.operations import takeover
from dostavka.operations.common import OperationError, command, run, span
from dostavka.operations.takeover import Progress, Turn
from dostavka.relay.rounds import Round
from dostavka.relay.screening import screen
from dostavka.store import fills, migrations, registry, renames, written
from dostavka.store.fills import Fill, Purpose
from dostavka.store.records import REBUILT, Arrival, Outgoing
from dostavka.store.sql import Sql
from dostavka.store.written import History, Written
from dostavka.transports.answers import ReturnKey
from dostavka.transports.database import arrival_of
from dostavka.transports.resent import expired
from dostavka.transports.routing import Address, properties_of

log = logging.getLogger("dostavka")


@dataclass(frozen=True)
class Filled:
    """What a `fill` has done. The counts include its earlier runs, if it was interrupted."""

    service: str
    subscription: str
    messages: int
    """How many messages of the subscription's types the history holds."""
    added: int
    """Those of them that it did not have. The others were waiting in it, or had been handled."""
    rebuilt: bool
    resumed: bool
    has_gap: bool
    """Whether a gap is still reported. Clear that once the history of every producer has been given."""


def fill(
    service: Declaration,
    subscription: str,
    *producers: Declaration,
    since: datetime | None = None,
    rebuild: bool = False,
    reset: Callable[[], object] | None = None,
    partial: bool = False,
    timeout: float = 60.0,
    progress: Progress | None = None,
    by: str = "the application",
) -> Filled:
    """Give a subscription what its producers have written, in order, ahead of all that it has not yet handled.

    Messages that it has a receipt for are not repeated. It handles nothing meanwhile. If the call fails or
    its process dies, the subscription stays waiting, and the same call goes on from the last batch.

    Args:
        service: The subscription's service.
        subscription: The subscription's name.
        producers: The services whose history it gets. Several are merged by the time of writing.
        since: Leave out what was written earlier.
        rebuild: First forget what the subscription has handled, with its processor state and revisions, so that
            its handlers run on the whole history again. Discarded messages stay discarded.
        reset: For a rebuild: empties the application's own tables. It is called once no handler is running,
            and again if the rebuild is interrupted before any history has been copied.
        partial: Rebuild even though the history lacks messages that the subscription has handled.
        timeout: The seconds to wait for running handlers to finish.
        progress: Called after each batch, with the number of messages done and the total.
        by: Who asked, for the log.

    Raises:
        OperationError: The request is refused, or the handlers did not stop in time.
        DatabaseError: One of the databases failed.
    """
    target = takeover.declared(service, subscription)
    name, producers = target.queue_name, tuple({one.full_name: one for one in producers}.values())
    _check_request(producers, since, rebuild, reset is not None or partial)
    earlier = run(service, fills.read_all).get(name)
    _check_turn(service, target, earlier, rebuild)
    if rebuild and not partial and not (earlier and earlier.purpose is Purpose.REBUILD):
        _require_whole_history(service, target, producers, since)

    purpose = Purpose.REBUILD if rebuild else Purpose.FILL
    with takeover.resumable(target.name, purpose, by):
        # 1. Stop its handlers. One that went on would take live messages ahead of their history.
        registered = run(service, renames.subscriptions)[name]
        run(service, fills.begin, name, purpose, live_since=registered.gap_at)
        takeover.wait_for_handlers(service, target, timeout)
        must_reset = rebuild and not (earlier and earlier.progress.get("is_reset"))
        if must_reset and target.internal:
            _collect_own_messages(service, target, timeout)
        turn = Turn(service, name, purpose)

        # 2. For a rebuild, forget what it has handled, or its receipts would turn the history away.
        if must_reset:
            turn.progress = {}
            run(service, turn.save, is_reset=False)
            if reset is not None:
                reset()
            run(service, _reset, target, turn)

        # 3. Copy the history. Live messages keep arriving among it.
        start = since.timestamp() if since else 0.0
        resumed = turn.progress.get("since") == start and bool(turn.progress.get("copied"))
        if not resumed:
            turn.progress |= {"since": start, "copied": {}, "messages": 0, "added": 0}
        # Receipts that have never been trimmed can tell of any message, however old, whether it was handled.
        oldest = service.database.dialect.time() - service.retention.receipts
        is_young = registered.created_at > oldest and name not in run(service, renames.names, "subscription")
        _copy(service, target, producers, turn, 0.0 if rebuild or is_young else oldest, progress)

        # 4. Put the live messages behind it, and let the handlers go on.
        run(service, _release, target, turn.live_since, turn)
    takeover.wake(service, target)
    messages, added = turn.progress["messages"], turn.progress["added"]
    log.info("%s: %s finished a %s of %d messages, and added %d", name, by, purpose, messages, added)
    return Filled(service.name, target.name, messages, added, rebuild, resumed, registered.gap_at is not None)


def end_fill(service: Declaration, subscription: str, *, by: str = "the application") -> bool:
    """Let a subscription that waits for history go on, with what it has been resent so far ahead of the rest.

    Returns False if it was not waiting. What is in its queue is stored first, but not what is still in a
    producer's outbox.

    Args:
        service: The service.
        subscription: The name of the subscription that waits.
        by: Who asked, for the log.
    """
    target = takeover.declared(service, subscription)
    waiting = run(service, fills.read_all).get(target.queue_name)
    if waiting is None:
        return False
    # A rebuild can be given up before or after its reset, but not in the middle of it.
    _check_turn(service, target, waiting, rebuild=waiting.progress.get("is_reset") is not False)
    if service.broker is not None and target.foreign_queue is None and not waiting.progress:
        takeover.drain(service, service.broker, target.queue_name, target, timeout=60.0)
    run(service, _release, target, waiting.live_since, None)
    takeover.wake(service, target)
    log.info("%s: %s ended its wait for history", target.queue_name, by)
    return True


def waiting_advice(service: Declaration, name: str, waiting: Fill) -> str:
    """Why a subscription handles nothing, a semicolon, and the command that lets it go on."""
    if waiting.purpose is Purpose.RENAME and waiting.origin is None:
        return f"{name} is being moved to another name; finish that `dostavka rename`"
    if waiting.origin is not None:
        old = waiting.origin.removeprefix(f"{service.namespace}.")
        fix = command("rename", old, name)
        return f"{name} waits for the messages and receipts of {old}; once no process runs {old}, run `{fix}`"
    fix = command(
        "fill", name, "--from", "PRODUCER_APP", *["--rebuild"] * (waiting.purpose is Purpose.REBUILD)
    )
    if waiting.purpose in (Purpose.NEW, Purpose.GAP):
        return f"{name} handles nothing until it has its history; run `{fix}`"
    return (
        f"{name} handles nothing until its {waiting.purpose} is done; if that was interrupted, repeat `{fix}`"
    )


def _check_request(
    producers: Sequence[Declaration], since: datetime | None, rebuild: bool, has_rebuild_options: bool
) -> None:
    if not producers:
        raise OperationError("name the services whose history it gets, as in --from shop.app:service")
    if since is not None and since.utcoffset() is None:
        raise OperationError("since needs a time zone, as in datetime.now(UTC)")
    if has_rebuild_options and not rebuild:
        raise OperationError("--reset and --partial belong to a rebuild; add --rebuild, or leave them out")
    for producer in producers:
        # Found out before the subscription is stopped.
        producer.database.connection().run(migrations.check)
        if not run(producer, registry.has_service, producer.full_name):
            raise OperationError(
                f"the database of {producer.name} does not know that service; check its URL and name"
            )


def _check_turn(service: Declaration, target: Subscription, earlier: Fill | None, rebuild: bool) -> None:
    if earlier and (
        earlier.purpose is Purpose.RENAME or (earlier.purpose is Purpose.REBUILD and not rebuild)
    ):
        raise OperationError(waiting_advice(service, target.name, earlier))


def _require_whole_history(
    service: Declaration, target: Subscription, producers: Sequence[Declaration], since: datetime | None
) -> None:
    """A rebuild deletes what the subscription has learnt, and only the history can bring that back."""
    fix = "name every producer with --from, or give --partial to rebuild from what is left"
    if since is not None:
        raise OperationError("with --since, a rebuild would lose what came earlier; add --partial to do so")
    firsts = run(service, fills.first_messages, target.queue_name, sorted(target.internal))
    for source, message_id in firsts.items():
        if not any(run(one, written.has_message, one.full_name, message_id) for one in producers):
            raise OperationError(
                f"{target.name} has received {message_id!r} from {source!r}, which is not in the history,"
                f" so a rebuild would lose its effect; {fix}"
            )
    age = service.database.dialect.time() - run(service, renames.subscriptions)[target.queue_name].created_at
    for one in producers:
        if age > max(one.retention.sent, service.retention.receipts):
            raise OperationError(
                f"{target.name} is {span(age)} old and {one.name} keeps its history for {span(one.retention.sent)},"
                " so a rebuild may lose earlier effects; give --partial to rebuild from what is left"
            )


def _collect_own_messages(service: Declaration, target: Subscription, timeout: float) -> None:
    """What a processor has sent to itself stems from its old state. None may arrive after the reset."""
    run(service, renames.drop_addressed, service.full_name, target.queue_name)
    if service.broker is not None and target.foreign_queue is None:
        takeover.drain(service, service.broker, target.queue_name, target, timeout)


def _reset(sql: Sql, target: Subscription, turn: Turn) -> None:
    for _ in fills.reset(sql, target.queue_name, sorted(target.internal)):
        turn.save(sql)
    turn.save(sql, is_reset=True)


class _Next(NamedTuple):
    """A message of the merged histories."""

    producer: Declaration
    message: Written


def _copy(
    service: Declaration,
    target: Subscription,
    producers: Sequence[Declaration],
    turn: Turn,
    oldest: float,
    progress: Progress | None,
) -> None:
    """`oldest` is the time from which the subscription's receipts are complete."""

    def store(sql: Sql, batch: list[_Next], arrivals: list[Arrival]) -> None:
        copied = turn.progress["copied"] | {one.producer.full_name: one.message["seq"] for one in batch}
        with sql.transaction():
            turn.save(sql)
            added = fills.place(sql, target.queue_name, arrivals)
            messages = turn.progress["messages"] + len(batch)
            turn.save(sql, copied=copied, messages=messages, added=turn.progress["added"] + added)

    with ExitStack() as stack:
        connection = stack.enter_context(closing(service.database.connection("dostavka:fill")))
        histories = [stack.enter_context(closing(_history(one, target, turn))) for one in producers]
        done = turn.progress["messages"]
        counter = takeover.Counter(progress, done + sum(map(len, histories)), done)
        merged = heapq.merge(*map(_messages, producers, histories), key=lambda one: one.message["created_at"])
        for batch in _batches(merged):
            connection.run(store, batch, _arrivals(service, target, batch, oldest, turn.purpose))
            counter.add(len(batch))


def _history(producer: Declaration, target: Subscription, turn: Turn) -> History:
    since, copied = turn.progress["since"], turn.progress["copied"].get(producer.full_name, -1)
    routes = target.routes

    @lru_cache(10_000)
    def is_bound(route: str) -> bool:
        return Address.of(str(route), producer.namespace).matches_any(routes)

    def wanted(seq: int, created_at: float, route: str) -> bool:
        return seq > copied and created_at >= since and is_bound(route)

    history = History(producer.database.connection(), producer.full_name, wanted)
    # The outbox too: an event that no one had subscribed to is older than later ones that have been sent.
    history.list_unsent()
    history.list_sent(since)
    return history


def _messages(producer: Declaration, history: History) -> Iterator[_Next]:
    for batch in history.batches():
        for message in batch:
            yield _Next(producer, message)


def _batches(messages: Iterator[_Next]) -> Iterator[list[_Next]]:
    batch, size = [], 0
    for one in messages:
        batch.append(one)
        size += len(one.message["body"])
        if len(batch) == written.AT_ONCE or size >= written.BYTES_AT_ONCE:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _arrivals(
    service: Declaration, target: Subscription, batch: list[_Next], oldest: float, purpose: Purpose
) -> list[Arrival]:
    """The inbox rows that the subscription's transport would have made of these messages."""
    arrivals = []
    for producer, message in batch:
        outgoing = written.as_outgoing(message, producer.stored_name)
        # Plain SQL may have left a row in the outbox that the relay has yet to refuse.
        if not screen([outgoing], Round(has_more=False)):
            continue
        outgoing.headers_json = written.resent_headers(message, first_fill=False)
        properties = properties_of(outgoing, Address.of(outgoing.route, producer.namespace))
        if purpose is Purpose.REBUILD:
            properties[REBUILT] = True
        if service.broker is None:
            found = [arrival := arrival_of(outgoing, properties)]
            if return_key := ReturnKey.in_answer(outgoing.headers, target.lasting_name):
                arrival.key = return_key.inbox_key(arrival.key)
        else:
            found = unpack(target, outgoing.body, properties | _amqp_properties(outgoing))[0]
        if message["created_at"] < oldest:
            found = [expired(arrival) for arrival in found]
        arrivals += found
    return arrivals


def _amqp_properties(message: Outgoing) -> dict[str, str]:
    correlation = {} if message.correlation_id is None else {"correlation_id": message.correlation_id}
    return {"app_id": message.source} | correlation


def _release(sql: Sql, target: Subscription, live_since: float, turn: Turn | None) -> None:
    with sql.transaction():
        if turn is not None:
            turn.save(sql)
        fills.put_live_last(sql, target.queue_name, live_since, sorted(target.internal))
        fills.end(sql, target.queue_name)
