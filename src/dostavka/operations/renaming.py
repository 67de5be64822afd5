"""`rename` and `retire`: moving what is stored under a name that no code has any more, or removing it."""

import logging
from dataclasses import dataclass, replace

from dostavka import topology
from dostavka.declarations.declaration import Declaration
from dostavka.declarations.subscription import Subscription
from dostavka.operations import takeover
from dostavka.operations.common import OperationError, command, run
from dostavka.operations.orphans import Leftover, of_service, of_subscription, with_queues
from dostavka.operations.takeover import Progress, Turn
from dostavka.store import fills, owned, queues, registry, renames
from dostavka.store.fills import Purpose
from dostavka.store.renames import Kind, Name
from dostavka.store.sql import Sql
from dostavka.transports import answers
from dostavka.transports.port import Broker, Declared, Owner, Queue

log = logging.getLogger("dostavka")

_BROKER_TIMEOUT = 10.0


@dataclass(frozen=True)
class Plan:
    """What a rename or a retirement would take, for an operator to see first."""

    leftover: Leftover
    receipts: int = 0
    states: int = 0
    """The rows of a processor's state."""
    clashing_states: int = 0
    """Those of them that the new name has too. A rename keeps the new name's."""


@dataclass(frozen=True)
class Renamed:
    """What a rename has done."""

    kind: Kind
    old: str
    new: str
    rows: int
    handled_twice: int
    """Messages that both names had handled. There are none if the code said `renamed_from=`."""


@dataclass(frozen=True)
class Retired:
    """What `retire` has deleted."""

    subscription: str
    messages: int
    """Those that had not been handled: in its inbox, dead or at the broker."""
    rows: int


def plan_rename(service: Declaration, old: str, new: str | None = None) -> Plan:
    """What `rename` would move, with the new name as `leftover.successor`. It refuses what `rename` would.

    Args:
        service: The service, as its new code declares it.
        old: The subscription's former name.
        new: Its new name, as for `rename`.
    """
    name = run(service, _unowned, service, old)
    if run(service, renames.subscriptions)[name].service != service.full_name:
        owner = _short(service, run(service, renames.subscriptions)[name].service)
        raise OperationError(
            f"{old} belongs to the service {owner}; if {service.name} is its new name,"
            f" run `{command('rename', '--service', owner)}` first"
        )
    plan = _plan(service, name)
    leftover = plan.leftover
    if leftover.is_awaited and new not in (None, leftover.successor):
        raise OperationError(f"{old} has been renamed to {leftover.successor}, not to {new}; {leftover.fix}")
    new = new or leftover.successor
    target = service.subscriptions.get(new or "")
    if target is None or not target.handlers:
        choices = ", ".join(one.name for one in service.handled) or "none"
        raise OperationError(f"say which subscription of this code {old} has become; it has {choices}")
    for one, waiting in run(service, fills.read_all).items():
        is_this_rename = waiting.purpose is Purpose.RENAME and waiting.origin in (None, name)
        is_untouched = waiting.purpose in (Purpose.NEW, Purpose.GAP)
        if one in (name, target.queue_name) and not (is_this_rename or is_untouched):
            raise OperationError(
                f"the {waiting.purpose} of {_short(service, one)} is not done; finish that first"
            )
    clashing = run(service, owned.count_rivals, owned.OF_SUBSCRIPTIONS["states"], name, target.queue_name)
    return replace(plan, leftover=replace(leftover, successor=new), clashing_states=clashing)


def rename(
    service: Declaration,
    old: str,
    new: str | None = None,
    *,
    timeout: float = 60.0,
    progress: Progress | None = None,
    by: str = "the application",
) -> Renamed:
    """Give a subscription the messages, receipts and state of its former name, and delete that name's queue.

    The old name's waiting messages go ahead of the new one's, and one that both have is handled once. The new
    name handles nothing meanwhile. If the call is interrupted it stays waiting, and the same call goes on.

    Args:
        service: The service, as the code that has the new name declares it.
        old: The former name. No process may be running it.
        new: The subscription of this code; by default the successor that `leftovers` gives.
        timeout: The seconds to wait for the new name's running handlers to finish.
        progress: Called after each batch, with the number of rows done and the total.
        by: Who asked, for the log.

    Raises:
        OperationError: The request is refused, or the handlers did not stop in time.
    """
    leftover = plan_rename(service, old, new).leftover
    name, target = f"{service.namespace}.{leftover.name}", service.subscriptions[leftover.successor or ""]
    with takeover.resumable(leftover.name, "rename", by):
        # 1. Bind the new name to all that the old one takes, so that no message falls between them.
        #    `setup` marks as retiring those bindings that the new code has no handler for.
        run(service, _begin_rename, service, name, target)
        topology.setup(service)
        takeover.wait_for_handlers(service, target, timeout)
        turn = Turn(service, target.queue_name, Purpose.RENAME, origin=name)

        # 2. Store what is still on its way to the old name, and delete its queue.
        run(service, renames.readdress, service.full_name, name, target.queue_name)
        _close_queue(service, name, target, timeout)

        # 3. Move the rows. Messages keep their numbers, so the new name's own get higher ones first.
        rows, handled_twice = run(service, _move, service, name, target, turn, progress)
    takeover.wake(service, target)
    log.warning("%s: %s moved %d rows from %s", target.queue_name, by, rows, name)
    return Renamed("subscription", leftover.name, target.name, rows, handled_twice)


def _begin_rename(sql: Sql, service: Declaration, old: str, target: Subscription) -> None:
    with sql.transaction():
        topology.register(sql, service, [target])
        registry.register_subscription(sql, target.queue_name, service.full_name, registry.routes(sql, old))
        fills.begin(sql, target.queue_name, Purpose.RENAME, origin=old)
        fills.take(sql, target.queue_name, "", Purpose.RENAME, old)
        # A process of the old code that starts now must not handle messages whose receipts have moved.
        fills.begin(sql, old, Purpose.RENAME)
    takeover.require_stopped(sql, service.full_name, old, _short(service, old))


def _close_queue(service: Declaration, name: str, reader: Subscription, timeout: float) -> None:
    if (queue := _own_queue(service, name)) and (broker := service.broker):
        if queue.declared is not Declared.NOTHING and broker.inspect(name) is None:
            run(service, registry.set_gap, name)
        broker.unbind(name, queue.bindings)
        while (state := broker.inspect(name)) and state.messages:
            takeover.drain(service, broker, name, reader, timeout)
        _delete_queue(service, broker, queue)
    run(service, renames.unbind, name)


def _own_queue(service: Declaration, name: str) -> Queue | None:
    """None if there is no broker, or another database has taken the queue over."""
    if service.broker is None:
        return None
    queue = run(service, topology.queue_of, name)
    if not service.broker.is_owner(queue):
        return None
    if (state := service.broker.inspect(name)) and state.consumers:
        raise OperationError(f"the queue {name} still has a consumer; stop it, then repeat the command")
    return queue


def _delete_queue(service: Declaration, broker: Broker, queue: Queue) -> None:
    run(service, queues.set_declared, queue.name, Declared.NOTHING)  # so that its absence shows no gap
    broker.delete(queue)


def _move(
    sql: Sql, service: Declaration, old: str, target: Subscription, turn: Turn, progress: Progress | None
) -> tuple[int, int]:
    new = target.queue_name
    if "first" not in turn.progress:
        with sql.transaction():
            turn.save(sql, first=_first_name(sql, service, old, new))
            fills.put_all_last(sql, new)
    counter = takeover.Counter(progress, renames.rows_to_move(sql, owned.OF_SUBSCRIPTIONS, old))
    handled_twice = 0
    for moved in renames.move_subscription(sql, old, new):
        turn.save(sql)
        handled_twice += moved.handled_twice
        counter.add(moved.rows)
    with sql.transaction():
        turn.save(sql)
        renames.record_move(sql, "subscription", old, new, turn.progress["first"])
        sum(renames.delete_subscription(sql, old))
        fills.end(sql, new)
    target.first_name = _short(service, turn.progress["first"])
    return counter.done, handled_twice


def _first_name(sql: Sql, service: Declaration, old: str, new: str) -> str:
    """The name that idempotency keys are made from: the old one's, unless the new one may have used its own."""
    names = renames.names(sql, "subscription")
    if new in names:
        return names[new].first
    if takeover.running(sql, service.full_name, new) or owned.count(
        sql, owned.OF_SUBSCRIPTIONS["receipts"], new
    ):
        return new
    return names.get(old, Name(old, old)).first


def plan_rename_service(service: Declaration, old: str) -> Plan:
    """What `rename_service` would move. It refuses what `rename_service` would.

    Args:
        service: The service under its new name.
        old: Its former name.
    """
    name, known = f"{service.namespace}.{old}", run(service, renames.services, service.namespace)
    if name == service.full_name:
        fix = "remove renamed_from= from it first" if old != service.name else "name its former name"
        raise OperationError(f"this code runs under the name {old}; {fix}")
    if name not in known:
        others = [_short(service, one) for one in sorted(known)]
        raise OperationError(f"the database has no service {old!r}; it has {', '.join(others) or 'none'}")
    run(service, takeover.require_stopped, name, None, old)
    (leftover,) = with_queues(service, [run(service, of_service, service, name)], _BROKER_TIMEOUT)
    return Plan(replace(leftover, successor=service.name))


def rename_service(
    service: Declaration, old: str, *, progress: Progress | None = None, by: str = "the application"
) -> Renamed:
    """Give a service the outbox, delayed messages, history and subscriptions of its former name.

    Messages keep their ids, their source and their order. The subscription that was named after the old service
    is renamed too, if this code has one named after the new. If the call is interrupted, the same call goes on.

    Args:
        service: The service, as the code that has the new name declares it.
        old: The former name, in the same namespace and database. No process may be running it.
        progress: Called after each batch, with the number of rows done and the total.
        by: Who asked, for the log.
    """
    plan_rename_service(service, old)
    name, new = f"{service.namespace}.{old}", service.full_name
    with takeover.resumable(old, "rename", by):
        for queue_name, one in run(service, renames.subscriptions).items():
            if (
                one.service == name
                and (queue := _own_queue(service, queue_name))
                and service.broker
                and queue.owner
            ):
                service.broker.hand_over(queue_name, Owner(new, queue.owner.database))
        if service.broker is not None:
            service.broker.delete(Queue(answers.queue_name(name)))  # its callers stopped with it
        rows = run(service, _move_service, service, old, progress)
    service.wake_relay()

    handled_twice = 0
    default = service.subscriptions.get(service.name)
    left = run(service, renames.subscriptions).get(name)
    is_declared = any(one.queue_name == name for one in service.handled)
    if left and left.service == new and not is_declared and default and default.handlers:
        moved = rename(service, old, service.name, progress=progress, by=by)
        rows, handled_twice = rows + moved.rows, moved.handled_twice
    run(service, renames.delete_service, name)  # last, so that an interrupted call can be repeated
    log.warning("%s: %s moved %d rows from %s", new, by, rows, name)
    return Renamed("service", old, service.name, rows, handled_twice)


def _move_service(sql: Sql, service: Declaration, old: str, progress: Progress | None) -> int:
    name = f"{service.namespace}.{old}"
    registry.register_service(sql, service.full_name, service.describe())
    counter = takeover.Counter(progress, renames.rows_to_move(sql, owned.OF_SERVICES, name))
    for rows in renames.move_service(sql, name, service.full_name, old):
        counter.add(rows)
    with sql.transaction():
        renames.record_move(sql, "service", name, service.full_name, name)
    return counter.done


def plan_retire(service: Declaration, subscription: str) -> Plan:
    """What `retire` would delete. It refuses what `retire` would.

    Args:
        service: The service.
        subscription: The name of the subscription that it no longer declares.
    """
    name = run(service, _unowned, service, subscription)
    plan = _plan(service, name)
    if any(waiting.origin == name for waiting in run(service, fills.read_all).values()):
        raise OperationError(
            f"{subscription} has been renamed, and its receipts keep the new name from repeating its messages;"
            f" finish with `{command('rename', subscription)}`"
        )
    return plan


def retire(
    service: Declaration,
    subscription: str,
    *,
    progress: Progress | None = None,
    by: str = "the application",
) -> Retired:
    """Delete a subscription's queue, bindings and rows for good, with any messages that wait in them.

    Another system's queue, and one that another database has taken over, are left alone. If the call is
    interrupted, the same call deletes the rest.

    Args:
        service: The service whose database has the subscription.
        subscription: Its name. It may have no handlers in this code, and no process may be running it.
        progress: Called after each batch, with the number of rows done and the total.
        by: Who asked, for the log.
    """
    leftover = plan_retire(service, subscription).leftover
    name = f"{service.namespace}.{leftover.name}"

    def delete(sql: Sql) -> int:
        renames.unbind(sql, name)  # first, so that the database transport brings no more
        renames.drop_addressed(sql, service.full_name, name)
        total = sum(owned.count(sql, table, name) for table in owned.OF_SUBSCRIPTIONS.values())
        counter = takeover.Counter(progress, total)
        for rows in renames.delete_subscription(sql, name):
            counter.add(rows)
        return counter.done

    with takeover.resumable(leftover.name, "retirement", by):
        if (queue := _own_queue(service, name)) and service.broker:
            _delete_queue(service, service.broker, queue)
        rows = run(service, delete)
    messages = leftover.waiting + leftover.dead + ((leftover.queued or 0) if queue else 0)
    log.warning(
        "%s: %s retired the subscription, with %d messages that it had not handled", name, by, messages
    )
    return Retired(leftover.name, messages, rows)


def _short(service: Declaration, name: str) -> str:
    return name.removeprefix(f"{service.namespace}.")


def _unowned(sql: Sql, service: Declaration, given: str) -> str:
    """The full name of a subscription that is in the database, and that no code and no process has."""
    registered = renames.subscriptions(sql)
    ours = [name for name in sorted(registered) if name.startswith(f"{service.namespace}.")]
    name = next((one for one in (f"{service.namespace}.{given}", given) if one in ours), None)
    for one in service.handled:
        if one.queue_name == name and one.stored_name != one.name:
            raise OperationError(
                f"{one.name} still runs under the name {given}; remove its renamed_from= first"
            )
        if one.queue_name == name or (name is None and one.name == given):
            raise OperationError(f"{given} has handlers in this code; deploy code without them first")
    if name is None:
        known = ", ".join(_short(service, one) for one in ours) or "none"
        raise OperationError(f"the database of {service.name} has no subscription {given!r}; it has {known}")
    takeover.require_stopped(sql, registered[name].service, name, given)
    return name


def _plan(service: Declaration, name: str) -> Plan:
    (leftover,) = with_queues(service, [run(service, of_subscription, service, name)], _BROKER_TIMEOUT)
    tables = owned.OF_SUBSCRIPTIONS
    return Plan(
        leftover, *(run(service, owned.count, tables[table], name) for table in ("receipts", "states"))
    )
