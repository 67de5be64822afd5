"""When a failed message is tried again."""

import random
from collections.abc import Mapping
from dataclasses import dataclass, field

from dostavka.errors import ConfigurationError


@dataclass(frozen=True)
class Retry:
    """When a failed message is tried again. After its last attempt it becomes a dead letter.

        @service.on(OrderPlaced, retry=Retry(attempts=5, on={CardDeclined: Retry(attempts=1)}))

    Each failed attempt is rolled back, and the message's key waits with it. The count is stored, so a restart
    does not begin it again. The defaults span at least 16 minutes.

    Args:
        attempts: How many there are, the first one included.
        delay: The seconds before the second attempt. Every pause gets up to a quarter more, at random.
        factor: What each pause is multiplied by to give the next.
        max_delay: The seconds at which the pauses stop growing.
        on: Other policies for exception types. The most specific type wins.
    """

    attempts: int = 15
    delay: float = 1.0
    factor: float = 2.0
    max_delay: float = 120.0
    on: Mapping[type[BaseException], "Retry"] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, least in (("attempts", 1), ("delay", 0), ("factor", 1), ("max_delay", 0)):
            require_number(f"Retry({name}=)", getattr(self, name), least, whole=name == "attempts")
        for kind, policy in self.on.items():
            if not (isinstance(kind, type) and issubclass(kind, BaseException) and isinstance(policy, Retry)):
                raise ConfigurationError(
                    "Retry(on=) maps exception types to policies, as in {KeyError: Retry(1)}"
                )

    def for_error(self, error: BaseException) -> "Retry":
        """The policy that applies to an error."""
        return next((self.on[kind] for kind in type(error).__mro__ if kind in self.on), self)

    @property
    def span(self) -> float:
        """The seconds from the first attempt to the last, at the least. Only the first thousand count."""
        return sum(map(self._shortest_pause, range(1, min(self.attempts, 1000))))

    def pause(self, attempt: int) -> float:
        """The seconds to wait after an attempt. Jitter only adds, so the stated span always holds."""
        return self._shortest_pause(attempt) * random.uniform(1, 1.25)

    def _shortest_pause(self, attempt: int) -> float:
        try:
            grown = self.delay * float(self.factor) ** (attempt - 1)
        except OverflowError:
            grown = float("inf") if self.delay else 0.0
        return float(min(grown, max(self.max_delay, self.delay)))


def require_number(name: str, value: object, least: float, *, whole: bool = False) -> None:
    """Refuse an option that is no finite number of at least `least`. `name` names it in the error."""
    if not (isinstance(value, int) or (isinstance(value, float) and not whole)) or not least <= value < float(
        "inf"
    ):
        kind = "a whole number" if whole else "a number"
        raise ConfigurationError(f"{name} must be {kind} of at least {least}, not {value!r}")
