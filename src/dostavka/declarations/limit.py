"""How fast a handler may start, and how many of it may run at once."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from difflib import get_close_matches
from typing import Any

from dostavka.contracts import Message
from dostavka.declarations.signatures import is_async, name_of, require_arguments
from dostavka.errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Limit:
    """Bounds a handler across all of its service's processes. Every argument is optional.

        @service.on(OrderPlaced, limit=Limit(rate=10, running=5, per="account_id"))
        def charge(event: OrderPlaced, ctx: Context) -> None: ...

    A message that is over the limit is throttled: it waits in the inbox, with its key's later messages
    behind it. It spends no attempt, holds no worker or connection, and does not count against `backlog`.

    Every call of the handler is a start, also one that is then rolled back, and a batch is one call.
    The places of a process that crashes are free again once the others have taken over its work.

    Args:
        rate: The most starts in `every` seconds. They are evenly spread, so idle time saves up no burst.
        every: The period of `rate`, in seconds or as a `timedelta`.
        running: The most calls at once.
        per: Gives each tenant a limit of its own. It is the name of a field, or a function of the message
            and the context. The function must be quick, may be called more than once, and has no session.
        name: Handlers of one service whose limits have the same name share one limit. Without a name, each
            handler has its own.
    """

    rate: float | None = None
    every: float | timedelta = 1
    running: int | None = None
    per: str | Callable[[Any, Any], object] | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.rate is not None and not _is_positive(self.rate):
            raise ConfigurationError(
                f"Limit(rate=) must be a number above 0, as in Limit(rate=100, every=60), not {self.rate!r}"
            )
        if not _is_positive(self._period):
            raise ConfigurationError(
                f"Limit(every=) must be a number of seconds above 0, or a timedelta, not {self.every!r}"
            )
        if self.rate is None and self._period != 1:
            raise ConfigurationError("Limit(every=) is the period of rate=; add that, as in rate=100")
        if self.running is not None and not (type(self.running) is int and self.running >= 1):
            raise ConfigurationError(
                f"Limit(running=) must be a whole number of at least 1, not {self.running!r}"
            )
        if self.name is not None and not (isinstance(self.name, str) and _NAME.fullmatch(self.name)):
            raise ConfigurationError(
                f"Limit(name=) must be up to 100 letters, digits, dots, dashes and underscores, not {self.name!r}"
            )
        if callable(self.per):
            require_arguments(self.per, "message", "ctx")
            if is_async(self.per):
                raise ConfigurationError(
                    f"Limit(per={name_of(self.per)}) must be a plain function that waits for nothing; remove async"
                )
        elif self.per is not None and not isinstance(self.per, str):
            raise ConfigurationError(
                f"Limit(per=) takes a field's name, or a function of the message and the context, not {self.per!r}"
            )

    @property
    def _period(self) -> float:
        return self.every.total_seconds() if isinstance(self.every, timedelta) else self.every

    @property
    def spacing(self) -> float:
        """The seconds from one start to the next. 0 without a `rate`."""
        return 0.0 if self.rate is None else self._period / self.rate


_NAME = re.compile(r"[A-Za-z0-9_.-]{1,100}")


def _is_positive(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def check_fits(limit: object, contracts: tuple[type[Message], ...]) -> None:
    """Refuse what is given as a handler's `limit=`, unless it can work for these contracts."""
    if not isinstance(limit, Limit):
        raise ConfigurationError(f"limit= takes a Limit, as in limit=Limit(rate=10), not {limit!r}")
    if not isinstance(limit.per, str):
        return
    for contract in contracts:
        if limit.per not in contract.model_fields:
            likely = get_close_matches(limit.per, contract.model_fields, n=1)
            fix = f"did you mean {likely[0]!r}?" if likely else "name one, or pass a function (message, ctx)"
            raise ConfigurationError(f"Limit(per={limit.per!r}) is no field of {contract.__name__}; {fix}")


def check_agrees(limit: Limit, other: Limit) -> None:
    """Two limits of one name may find the tenant in different ways. All else must be equal."""
    has_same_numbers = math.isclose(limit.spacing, other.spacing) and limit.running == other.running
    if not has_same_numbers or (limit.per is None) != (other.per is None):
        raise ConfigurationError(
            f"two limits are named {limit.name!r}, and differ in rate=, every=, running= or in having per=;"
            " give both handlers the same Limit, or use two names"
        )
