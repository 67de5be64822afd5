"""One service's engine parts, stepped by hand on the caller's thread."""

from collections.abc import Callable
from contextlib import suppress
from typing import cast

from dostavka.declarations.subscription import Subscription
from dostavka.errors import ConfigurationError
from dostavka.handling.dispatcher import Dispatcher
from dostavka.handling.presence import Presence
from dostavka.handling.worker import Worker
from dostavka.relay.relay import Relay
from dostavka.service import Service
from dostavka.store import holds, sandbox
from dostavka.store.database import Link
from dostavka.testing.hostility import Crash, CrashingLink, Hostility
from dostavka.testing.witness import Witness
from dostavka.transports.port import Publisher


class _Alone(Presence):
    """No other process knows the test's namespace, so a claim outlasts even a stop in the debugger."""

    def holds(self, epoch: int) -> bool:
        return True


class Stepper:
    def __init__(
        self,
        service: Service,
        witness: Witness,
        publisher: Callable[["Stepper"], Publisher],
        hostility: Hostility | None,
    ) -> None:
        self.service = service
        self.witness = witness
        self.presence = _Alone(service.full_name, [one.queue_name for one in service.handled])
        self.link, self.handlers_link = self._link(0), self._link(1)
        self.inboxes = [Inbox(self, one, hostility) for one in service.handled]
        self._relay = Relay(service, self.presence.id, self.link, lambda: publisher(self))

    def _link(self, slot: int) -> Link:
        try:
            return self.service.database.link(self.presence.tag(slot))
        except ConfigurationError:  # an in-memory database has one connection, which a link can only borrow
            return self.service.database.link()

    def relay(self) -> bool:
        """Send all that is due. True if there was any."""
        before, line = self._relay.moved, holds.outbox_line(self.service.full_name)
        while True:
            self._relay.hurry()
            self._relay.step()
            if not self.link.run(sandbox.has_ready, line):
                return self._relay.moved > before

    def next_due(self) -> float | None:
        names = [one.subscription.queue_name for one in self.inboxes]
        return self.link.run(sandbox.next_due, self.service.full_name, names)

    def disconnect(self) -> None:
        self.link.close()
        self.handlers_link.close()


class Inbox:
    def __init__(self, owner: Stepper, subscription: Subscription, hostility: Hostility | None) -> None:
        self.service = owner.service
        self.subscription = subscription
        self.link = owner.link
        self._line = holds.inbox_line(subscription.queue_name)
        self._dispatcher = dispatcher = Dispatcher(owner.service, subscription, owner.presence, owner.link)
        link = owner.handlers_link
        if hostility is not None:
            link = cast(Link, CrashingLink(link, subscription.queue_name, dispatcher.scheduler, hostility))
        self._worker = Worker(owner.service, dispatcher, link, owner.presence.tag(1))

    def run_tasks(self) -> None:
        for task in self.subscription.tasks:
            while task(self.link) == 0:
                pass

    def work(self) -> bool:
        """Handle all that is due. True if any message was handled, or has failed."""
        dispatcher, worked = self._dispatcher, False
        while True:
            handled = dispatcher.moved
            dispatcher.hurry()
            dispatcher.step()
            ran = False
            while self._run_group():
                ran = True
            if dispatcher.board.paused or (dispatcher.board.tripped and dispatcher.moved == handled):
                return worked  # a tripped subscription always has another probe to make
            worked |= ran
            if not ran and not self.link.run(sandbox.has_ready, self._line):
                return worked

    def _run_group(self) -> bool:
        with suppress(Crash):
            return self._worker.step() == 0
        return True
