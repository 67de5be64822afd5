"""Finds what no code owns any more: a subscription without handlers, and a service that nothing runs."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from dostavka.declarations.declaration import Declaration
from dostavka.errors import DostavkaError, summary
from dostavka.operations import takeover
from dostavka.operations.common import Question, command, run
from dostavka.store import fills, holds, owned, registry, renames
from dostavka.store.records import State
from dostavka.store.renames import Kind
from dostavka.store.reports import counts
from dostavka.store.sql import Sql


@dataclass(frozen=True)
class Leftover:
    """A name that has rows in a service's database, and that neither its code nor any process answers to."""

    kind: Kind
    name: str
    waiting: int
    """Messages in its inbox, or in a service's outbox and inboxes. Dead letters are counted apart."""
    dead: int
    scheduled: int = 0
    """A service's delayed messages, due or not."""
    queued: int | None = None
    """Messages in its subscriptions' queues at the broker. None if there is no broker, or no answer."""
    queue_problem: str | None = None
    successor: str | None = None
    """The name in this code that it has most likely been renamed to."""
    is_awaited: bool = False
    """Whether the successor is known for sure, and handles nothing until it has the rows."""

    @property
    def contents(self) -> str:
        """What waits under the name, in words."""
        numbers = (
            (self.waiting, "waiting" if self.kind == "service" else "in its inbox"),
            (self.scheduled, "delayed"),
            (self.queued, "at the broker"),
            (self.dead, "dead"),
        )
        parts = [f"{number:,} {where}" for number, where in numbers if number]
        if self.queue_problem:
            parts.append("an unknown number at the broker")
        return ", ".join(parts) or "no messages"

    @property
    def has_messages(self) -> bool:
        """Whether anything waits in it, as far as could be read."""
        return bool(self.waiting or self.dead or self.scheduled or self.queued)

    @property
    def text(self) -> str:
        """What it is and what it holds, in words."""
        if self.kind == "service":
            return f"no process runs the service {self.name}, which has {self.contents}"
        return f"no code handles the subscription {self.name}, which has {self.contents}"

    @property
    def fix(self) -> str:
        """The commands that move it or remove it."""
        if self.kind == "service" and self.successor is None:
            return f"start it, or if it was renamed, run `dostavka rename NEW_APP --service {self.name}`"
        if self.kind == "service":
            move = command("rename", "--service", self.name)
            return f"start it, or if {self.successor} is its new name, move its messages with `{move}`"
        move = command("rename", self.name, self.successor or "NEW_NAME")
        if self.is_awaited:
            return f"finish its rename with `{move}`"
        return f"if it was renamed, move it with `{move}`, or else remove it with `{command('retire', self.name)}`"


def leftovers(
    service: Declaration, *, peers: Iterable[Declaration] = (), broker_timeout: float | None = 3.0
) -> list[Leftover]:
    """What a rename or a removal has left behind in a service's database and at its broker. Changes nothing.

    Those are the service's subscriptions that have no handlers and no process, and any other service of the
    namespace that has messages waiting and no process.

    Args:
        service: The service.
        peers: The services that are known to exist, and so may only have been stopped.
        broker_timeout: The seconds to wait for the broker. With None only the database is read.
    """
    found = run(service, lambda sql: list(_read(sql, service, {one.full_name for one in (service, *peers)})))
    complete = with_queues(service, found, broker_timeout)
    return [one for one in complete if one.kind == "subscription" or one.has_messages]


class Found(NamedTuple):
    """A leftover as the database knows it, and the names of its queues, which have yet to be measured."""

    leftover: Leftover
    queues: list[str]


def with_queues(service: Declaration, found: list[Found], timeout: float | None) -> list[Leftover]:
    """The leftovers with what waits for them at the broker. With no `timeout`, the broker is not asked."""
    if service.broker is None or timeout is None:
        return [one.leftover for one in found]
    inspect = service.broker.inspect
    asked = [[Question(partial(inspect, queue), timeout) for queue in one.queues] for one in found]
    complete = []
    for (leftover, _), questions in zip(found, asked, strict=True):
        try:
            states = [question.answer() for question in questions]
            complete.append(replace(leftover, queued=sum(state.messages for state in states if state)))
        except DostavkaError as error:
            complete.append(replace(leftover, queue_problem=summary(error)))
    return complete


def _read(sql: Sql, service: Declaration, known_services: set[str]) -> Iterator[Found]:
    registered, handled = renames.subscriptions(sql), {one.queue_name for one in service.handled}
    for name in sorted(registered.keys() - handled):
        if registered[name].service == service.full_name and not takeover.running(
            sql, service.full_name, name
        ):
            yield of_subscription(sql, service, name)
    for other in sorted(renames.services(sql, service.namespace) - known_services):
        if not takeover.running(sql, other):
            yield of_service(sql, service, other)


def of_subscription(sql: Sql, service: Declaration, name: str) -> Found:
    """What the subscription of this full name has left in the database."""
    waiting, dead = _count(sql, holds.inbox_table(name))
    waits = fills.read_all(sql)
    awaiting = [
        one.name
        for one in service.handled
        if one.queue_name in waits and waits[one.queue_name].origin == name
    ]
    leftover = Leftover(
        "subscription",
        name.removeprefix(f"{service.namespace}."),
        waiting,
        dead,
        successor=awaiting[0] if awaiting else _likely_successor(sql, service, name),
        is_awaited=bool(awaiting),
    )
    return Found(leftover, [name])


def _likely_successor(sql: Sql, service: Declaration, name: str) -> str | None:
    """The younger subscription that takes the most of the same types."""
    registered, routes = renames.subscriptions(sql), registry.routes(sql, name)
    younger = [
        one
        for one in service.handled
        if one.queue_name not in registered
        or registered[one.queue_name].created_at > registered[name].created_at
    ]
    best = max(younger, key=lambda one: len(one.routes & routes), default=None)
    return best.name if best is not None and best.routes & routes else None


def of_service(sql: Sql, service: Declaration, name: str) -> Found:
    """What the service of this full name has left in the database, with all its subscriptions."""
    queues = [queue for queue, one in renames.subscriptions(sql).items() if one.service == name]
    unsent, dead = _count(sql, holds.outbox_table(name))
    inboxes = [_count(sql, holds.inbox_table(queue)) for queue in queues]
    routes = {route for queue in queues for route in registry.routes(sql, queue)}
    is_alike = not routes or any(one.routes & routes for one in service.handled)
    leftover = Leftover(
        "service",
        name.removeprefix(f"{service.namespace}."),
        unsent + sum(waiting for waiting, _ in inboxes),
        dead + sum(dead_there for _, dead_there in inboxes),
        scheduled=owned.count(sql, owned.OF_SERVICES["scheduled"], name),
        successor=service.name if is_alike else None,
    )
    return Found(leftover, queues)


def _count(sql: Sql, queue_table: holds.QueueTable) -> tuple[int, int]:
    """How many messages wait, and how many are dead."""
    numbers = {state: found[0] for state, found in counts.by_state(sql, queue_table).items()}
    dead = numbers.pop(State.DEAD, 0)
    return sum(numbers.values()), dead
