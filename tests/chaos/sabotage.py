"""Each function removes one safeguard from its process, to show that the checker notices."""

import contextlib
import secrets
from dataclasses import replace

from dostavka import Service
from dostavka.errors import BrokerUnavailable
from dostavka.relay.relay import Relay
from dostavka.store import holds, inbox
from dostavka.transports.port import CONFIRMED


def without_confirms(patch=setattr):
    """The relay counts a message as sent though its confirm never came."""
    offer = Relay._offer

    def hope(relay, messages, then=()):
        with contextlib.suppress(BrokerUnavailable):
            return offer(relay, messages)
        return [CONFIRMED] * len(messages)

    patch(Relay, "_offer", hope)


def without_receipts(patch=setattr):
    """No receipt matches a message that arrives again."""
    receive = inbox.receive

    def as_new(sql, subscription, arrivals):
        return receive(sql, subscription, [replace(one, source=secrets.token_hex(16)) for one in arrivals])

    patch(inbox, "receive", as_new)


def without_atomicity(patch=setattr):
    """A message commits by itself, outside the application's transaction."""
    patch(Service, "_write", lambda service, session, work: service.database.connection().run(work))


def without_holds(patch=setattr):
    """A message that waits for its retry does not hold its key."""
    patch(holds, "hold", lambda *_: None)


REMOVALS = {
    "lost": without_confirms,
    "repeated": without_receipts,
    "phantom": without_atomicity,
    "out_of_order": without_holds,
}
