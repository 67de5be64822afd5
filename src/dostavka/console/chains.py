"""The picture of a chain: each message under the handler that caused it, with a bar for its time."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

from dostavka.operations import Journey, Reception

_THINNEST_BAR = 0.8


@dataclass(frozen=True)
class Row:
    """A message leaving its producer or, with a `reception`, its handling in one subscription."""

    depth: int
    journey: Journey
    reception: Reception | None = None

    @property
    def start(self) -> datetime | None:
        """When it was written or received. None if it has not been, or no time is on record."""
        return self.reception.received_at if self.reception else self.journey.committed_at

    @property
    def end(self) -> datetime | None:
        """None while it still waits, or if no time is on record."""
        if self.reception is None:
            return self.journey.confirmed_at
        if self.reception.state == "discarded":
            return self.reception.history[-1].at
        return self.reception.handled_at

    @property
    def is_waiting(self) -> bool:
        """Whether this part of its way is unfinished."""
        return (self.reception or self.journey).wait is not None


@dataclass(frozen=True)
class Chain:
    """The rows of a chain's picture, on one scale of time.

    Attributes:
        rows: From top to bottom.
        began: The time of the first recorded step.
        seconds: From then to the last.
    """

    rows: list[Row]
    began: datetime | None
    seconds: float

    def bar(self, row: Row) -> tuple[float, float] | None:
        """The left edge and the width, out of 100. What still waits reaches the right edge."""
        if row.start is None:
            return None
        left = min(self._position(row.start), 100 - _THINNEST_BAR)
        right = 100.0 if row.is_waiting else self._position(row.end or row.start)
        return round(left, 2), round(max(right - left, _THINNEST_BAR), 2)

    def _position(self, at: datetime) -> float:
        return 100 * (at - (self.began or at)).total_seconds() / (self.seconds or 1)


def chain(journeys: Sequence[Journey]) -> Chain:
    """A message whose cause is not among these starts a tree of its own."""
    effects: defaultdict[str | None, list[Journey]] = defaultdict(list)
    for journey in journeys:
        effects[journey.causation_id].append(journey)
    rows: list[Row] = []
    drawn: set[tuple[str, str]] = set()

    def draw(journey: Journey, depth: int) -> None:
        if (journey.source, journey.id) in drawn:
            return
        drawn.add((journey.source, journey.id))
        rows.append(Row(depth, journey))
        # A message records which service wrote it, but not which of that service's subscriptions.
        last_of_service = {reception.service: reception for reception in journey.receptions}
        for reception in sorted(journey.receptions, key=lambda one: one.service):
            rows.append(Row(depth + 1, journey, reception))
            for effect in effects[journey.id]:
                if last_of_service.get(effect.producer or "") is reception:
                    draw(effect, depth + 2)
        for effect in effects[journey.id]:
            draw(effect, depth + 1)

    # Causes first: the clocks of two databases may put an effect before its cause.
    ids = {journey.id for journey in journeys}
    for journey in sorted(journeys, key=lambda one: one.causation_id in ids):
        draw(journey, 0)
    times = [step.at for journey in journeys for step in journey.timeline]
    if not times:
        return Chain(rows, None, 0.0)
    return Chain(rows, min(times), (max(times) - min(times)).total_seconds())
