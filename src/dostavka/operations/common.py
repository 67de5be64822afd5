"""What the operations share: names, times, keys, and asking the broker without waiting on it."""

import contextlib
import re
import shlex
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Concatenate, ParamSpec, TypeVar

from dostavka.background import BackgroundCall
from dostavka.declarations.declaration import Declaration
from dostavka.errors import BrokerUnavailable, DostavkaError
from dostavka.store import holds, migrations
from dostavka.store.holds import QueueTable
from dostavka.store.reports import counts
from dostavka.store.sql import Sql

P = ParamSpec("P")
T = TypeVar("T")

# A character that `printable` has spelt out.
_ESCAPE = re.compile(r"\\(?:[nrt]|x[0-9a-f]{2}|u[0-9a-f]{4}|U000[0-9a-f]{5})")


class OperationError(DostavkaError):
    """An operator's request names something that does not exist, or is not precise enough."""


def run(
    service: Declaration, work: Callable[Concatenate[Sql, P], T], /, *args: P.args, **kwargs: P.kwargs
) -> T:
    """Run statements on the service's database, once its tables are known to be of this version."""

    def checked(sql: Sql) -> T:
        migrations.check(sql)
        return work(sql, *args, **kwargs)

    return service.database.connection().run(checked)


def short_name(service: Declaration, queue_name: str) -> str:
    """A subscription's name without its namespace."""
    name = queue_name.removeprefix(f"{service.namespace}.")
    for one in service.subscriptions.values():
        if one.stored_name == name:
            return one.name
    # Rows may be left under the very name that a subscription with `renamed_from=` has in the code.
    return queue_name if name in service.subscriptions and name != queue_name else name


def has_limits(service: Declaration, subscription: str | None) -> bool:
    """Whether any handler of a subscription has a `Limit`."""
    return subscription in service.subscriptions and bool(service.subscriptions[subscription].limits)


def queue_tables(sql: Sql, service: Declaration) -> dict[str | None, QueueTable]:
    """The outbox under None, then each inbox by its subscription's name, even if its handlers are gone."""
    found: dict[str | None, QueueTable] = {None: holds.outbox_table(service.full_name)}
    for name, *_ in counts.subscriptions(sql, service.full_name):
        found[short_name(service, name)] = holds.inbox_table(name)
    return found


def subscription_name(sql: Sql, service: Declaration, name: str) -> str:
    """The name of one of the service's subscriptions, given with or without its namespace."""
    known = [one for one in queue_tables(sql, service) if one is not None]
    for spelling in (name, short_name(service, name)):
        if spelling in known:
            return spelling
    fix = f"it has {', '.join(known)}" if known else "it has none"
    if name in service.subscriptions:
        fix = "run `dostavka setup APP` to create it"
    raise OperationError(f"{service.name} has no subscription {name!r} in its database; {fix}")


def moment(seconds: float) -> datetime:
    """A stored time, in seconds since 1970, as a datetime in UTC."""
    return datetime.fromtimestamp(seconds, UTC)


def maybe_moment(seconds: float | None) -> datetime | None:
    """As `moment`, for a time that may be missing."""
    return None if seconds is None else moment(seconds)


def rfc3339(seconds: float) -> str:
    """The whole second at or before a time."""
    return moment(int(seconds)).strftime("%Y-%m-%dT%H:%M:%SZ")


def span(seconds: float) -> str:
    """A length of time in its largest unit that leaves two digits of precision or so."""
    for unit, size in (("d", 86_400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.1f} s" if seconds < 10 else f"{seconds:.0f} s"


def plural(count: int, noun: str) -> str:
    """A number with its noun, as in "1 message" and "1,200 messages"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def spellings(term: str) -> list[str]:
    """What an id or key may really be that was copied from a page or a terminal, the likeliest first."""
    trimmed = term.strip()
    unescaped = _ESCAPE.sub(lambda found: found[0].encode().decode("unicode_escape"), trimmed)
    # Browsers copy a no-break space as a plain one.
    return list(dict.fromkeys([term, trimmed, unescaped, trimmed.replace(" ", "\u00a0")]))


def command(verb: str, *arguments: str) -> str:
    """A command to paste. Ids come from messages, so they are quoted for the shell."""
    return shlex.join(["dostavka", *verb.split(), "APP", *arguments])


def for_app(advice: str, app: str) -> str:
    """Advice with the service's reference in place of APP."""
    return re.sub(
        r"(dostavka [a-z]+(?: [a-z]+)?) APP\b",
        lambda found: f"{found[1]} {shlex.quote(app)}",
        advice,
        count=1 if advice.startswith("dostavka") else 0,  # a bare command may go on to quote a message's id
    )


def replay_command(subscription: str | None, message_id: str) -> str:
    """The command that replays one dead letter of a subscription, or with None of the outbox."""
    place = ["--outbox"] if subscription is None else ["--subscription", subscription]
    return command("dead replay", *place, "--id", message_id)


class Question(BackgroundCall[T]):
    """A background call to the broker, which has `timeout` seconds to answer."""

    def __init__(self, ask: Callable[[], T], timeout: float) -> None:
        super().__init__(ask)
        self._timeout = timeout

    def answer(self) -> T:
        """Raises `BrokerUnavailable` if the time runs out."""
        with contextlib.suppress(TimeoutError):
            return self.result(self._timeout)
        raise BrokerUnavailable(
            f"the broker did not answer within {self._timeout:g} s; check that it is running and reachable"
        )
