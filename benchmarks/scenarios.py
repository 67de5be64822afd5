"""What is run. A scenario turns a list of stacks into cases, and every round runs each case once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from .catalog import STACKS
from .trial import Trial

# Given a way to open a trial, a stack's name and `--events`, yields a label and a result for each case.
Cases = Callable[[Callable[..., Trial], str, int | None], Iterator[tuple[str, dict]]]


@dataclass(frozen=True)
class Scenario:
    title: str
    unit: str
    steps: list[Cases]  # Each is run for every stack before the next, so that rivals run side by side.
    stacks: tuple[str, ...]
    rounds: int = 3
    postgres: dict = field(default_factory=dict)


def drain(open_trial, name, events):
    with open_trial(name) as trial:
        yield name, trial.drain(events or STACKS[name].events)


def latency(open_trial, name, events):
    with open_trial(name, rate=100, notify=True) as trial:
        yield name, trial.latency(events or 400)


def writers(open_trial, name, _events, count, delay):
    label = f"{name}, {writers_label(count, delay)}"
    with open_trial(name, label) as trial:
        yield label, trial.write(count, delay, seconds=2)


def writers_label(count, delay):
    return f"{count} writer{'s' * (count > 1)}{', 1 ms flush' * bool(delay)}"


WRITERS = [(1, 0), (8, 0), (1, 1000), (8, 1000)]


def hot_key(open_trial, name, events):
    label = f"{name}, one key"
    with open_trial(name, label, keys=1) as trial:
        yield label, trial.drain(events or 5000)
    if STACKS[name].is_dostavka:
        with open_trial(name) as trial:
            yield f"{name}, many keys", trial.drain(events or STACKS[name].events)


def backlog(open_trial, name, events):
    small = events or 100_000
    with open_trial(name, f"{name}, small") as trial:
        yield f"{name}, small", trial.drain(small)
    with open_trial(name, f"{name}, large") as trial:
        yield f"{name}, large", trial.drain(10 * small)
        trial.name += ", after"
        yield f"{name}, small after large", trial.drain(small)


def many_keys(open_trial, name, events):
    events = events or 200_000
    with open_trial(name, keys=max(1, events // 2)) as trial:  # Each key's state is created, then read back.
        yield name, trial.drain(events)


def slow_handlers(open_trial, name, events):
    for count in 1, 16:
        label = f"{name}, concurrency {count}"
        with open_trial(name, label, wait=0.02, settings={"concurrency": count}) as trial:
            yield label, trial.drain(count * (events or 4000) // 16)


def idle(open_trial, name, _events):
    with open_trial(name, whole=True) as trial:
        yield name, trial.idle(seconds=10)


PAIR = ("textbook", "dostavka")
SCENARIOS = {
    "drain": Scenario("A backlog drained", "events/s", [drain], tuple(STACKS)),
    "latency": Scenario(
        "Commit to effect at 100 events/s", "ms", [latency], PAIR, postgres={"track_commit_timestamp": "on"}
    ),
    "writers": Scenario(
        "Business transactions",
        "commits/s",
        [partial(writers, count=count, delay=delay) for count, delay in WRITERS],
        PAIR,
    ),
    "hot-key": Scenario("One hot key", "events/s", [hot_key], PAIR),
    "backlog": Scenario("Large backlog and history", "events/s", [backlog], ("dostavka-batch",), rounds=1),
    "state": Scenario(
        "State over 100,000 keys", "events/s", [many_keys], ("dostavka", "dostavka-processor"), rounds=1
    ),
    "slow-handlers": Scenario("Handlers that wait 20 ms", "events/s", [slow_handlers], ("dostavka",)),
    "idle": Scenario("An idle service", "% of a core", [idle], ("dostavka",), rounds=1),
}
