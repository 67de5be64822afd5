"""What is run. A scenario turns a list of stacks into cases, and every round runs each case once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from .catalog import STACKS, Stack
from .trial import Trial

# Given a way to open a trial, a stack's name and `--events`, yields a label and a result for each case.
Cases = Callable[[Callable[..., Trial], str, int | None], Iterator[tuple[str, dict]]]


def any_stack(_: Stack) -> bool:
    return True


def on_postgres(stack: Stack) -> bool:
    return not stack.sqlite


def dostavka_stack(stack: Stack) -> bool:
    return stack.is_dostavka


def can_wait(stack: Stack) -> bool:
    """Whether the stack calls a handler for each message, which waits if the job says so."""
    return stack.is_dostavka and stack.module != "processor" and stack.options.get("handler") != "batch"


def can_scale_out(stack: Stack) -> bool:
    # Calls that each process notes in its own memory cannot be put in one order.
    return can_wait(stack) and stack.module != "no_database"


@dataclass(frozen=True)
class Scenario:
    title: str
    unit: str
    steps: list[Cases]  # Each is run for every stack before the next, so that rivals run side by side.
    stacks: tuple[str, ...]
    rounds: int = 3
    once: tuple[str, ...] = ()  # More stacks, which no floor needs. They run in the first round only.
    suits: Callable[[Stack], bool] = dostavka_stack  # Which others `--stacks` may name.
    remote: bool = False
    postgres: dict = field(default_factory=dict)


def drain(open_trial, name, events):
    with open_trial(name) as trial:
        yield name, trial.drain(events or STACKS[name].events)


def drain_remote(open_trial, name, events):
    yield from drain(open_trial, name, events or STACKS[name].remote_events)


def processes(open_trial, name, events, count, default_events=None, **options):
    label = processes_label(name, count)
    with open_trial(name, label, **options) as trial:
        yield label, trial.drain(events or default_events or STACKS[name].events, processes=count)


def processes_label(name, count):
    return f"{name}, {count} process{'es' * (count > 1)}"


def long_waits(open_trial, name, events, default_events, **settings):
    with open_trial(name, wait=0.2, settings=settings) as trial:
        yield name, trial.drain(events or default_events)


def latency(open_trial, name, events):
    with open_trial(name, rate=100, notify=True) as trial:
        yield name, trial.latency(events or 400)


def writers(open_trial, name, _events, count):
    with open_trial(name, f"{name}, {writers_label(count, 0)}") as trial:
        outcomes = trial.write(count, COMMIT_DELAYS, seconds=2)
    for delay, outcome in zip(COMMIT_DELAYS, outcomes, strict=True):
        yield f"{name}, {writers_label(count, delay)}", outcome


def writers_label(count, delay):
    return f"{count} writer{'s' * (count > 1)}{', 1 ms flush' * bool(delay)}"


WRITERS = (1, 8)
COMMIT_DELAYS = (0, 1000)  # Microseconds.


def hot_key(open_trial, name, events):
    label = f"{name}, one key"
    with open_trial(name, label, keys=1) as trial:
        yield label, trial.drain(events or 3500)
    if STACKS[name].is_dostavka:
        with open_trial(name) as trial:
            yield f"{name}, many keys", trial.drain(events or STACKS[name].events)


def backlog(open_trial, name, events):
    small = events or 40_000
    with open_trial(name, f"{name}, small") as trial:
        yield f"{name}, small", trial.drain(small)
    with open_trial(name, f"{name}, large") as trial:
        yield f"{name}, large", trial.drain(10 * small)
        trial.name += ", after"
        yield f"{name}, small after large", trial.drain(small)


def many_keys(open_trial, name, events):
    # The baseline's run is shorter, to save a minute. That can only favour it, since its table stays smaller.
    events = events or (200_000 if STACKS[name].module == "processor" else 20_000)
    with open_trial(name, keys=max(1, events // 2)) as trial:  # Each key's state is created, then read back.
        yield name, trial.drain(events)


def slow_handlers(open_trial, name, events):
    for count in 1, 16:
        label = f"{name}, concurrency {count}"
        with open_trial(name, label, wait=0.02, settings={"concurrency": count}) as trial:
            yield label, trial.drain(count * (events or 2800) // 16)


def idle(open_trial, name, _events):
    with open_trial(name, whole=True) as trial:
        yield name, trial.idle(seconds=10)


PAIR = ("textbook", "dostavka")
SCENARIOS = {
    "drain": Scenario(
        "A backlog drained, local database",
        "events/s",
        [drain],
        ("faststream", "textbook", "dostavka", "dostavka-unobserved", "dostavka-batch"),
        once=(
            "limit",
            "faststream-fast",
            "dostavka-orm",
            "dostavka-django",
            "dostavka-database",
            "dostavka-sqlite",
            "dostavka-processor",
            "dostavka-telemetry",
        ),
        suits=any_stack,
    ),
    "remote": Scenario(
        "A backlog drained, remote database (1 ms a flush, 0.3 ms a reply)",
        "events/s",
        [drain_remote],
        ("textbook", "dostavka", "dostavka-orm", "dostavka-django"),
        suits=on_postgres,
        remote=True,
    ),
    "processes": Scenario(
        "Several consumer processes",
        "events/s",
        [partial(processes, count=1), partial(processes, count=8)],
        ("dostavka",),
        suits=can_scale_out,
    ),
    "processes-waiting": Scenario(
        "Several consumer processes, handlers that wait 5 ms, concurrency=4",
        "events/s",
        [
            partial(processes, count=count, default_events=events, wait=0.005, settings={"concurrency": 4})
            for count, events in [(1, 2500), (8, 12_000)]
        ],
        ("dostavka",),
        suits=can_scale_out,
    ),
    "async": Scenario(
        "Handlers that wait 200 ms before their first statement, default settings",
        "events/s",
        [partial(long_waits, default_events=800)],
        ("dostavka-async",),
        suits=can_wait,
    ),
    "async-500": Scenario(
        "Handlers that wait 200 ms before their first statement, concurrency=500",
        "events/s",
        [partial(long_waits, default_events=10_000, concurrency=500)],
        ("dostavka-async",),
        suits=can_wait,
        postgres={"max_connections": 600},  # A connection for each handler is then counted, not refused.
    ),
    "latency": Scenario(
        "Commit to effect at 100 events/s", "ms", [latency], PAIR, postgres={"track_commit_timestamp": "on"}
    ),
    "writers": Scenario(
        "Business transactions",
        "commits/s",
        [partial(writers, count=count) for count in WRITERS],
        PAIR,
        postgres={"commit_siblings": 0},  # A lone writer waits out the delay too.
    ),
    "hot-key": Scenario("One hot key", "events/s", [hot_key], PAIR, suits=any_stack),
    "backlog": Scenario(
        "Large backlog and history", "events/s", [backlog], ("dostavka-batch",), rounds=1, suits=any_stack
    ),
    "state": Scenario(
        "State over many keys, two events each",
        "events/s",
        [many_keys],
        ("dostavka", "dostavka-processor"),
        rounds=1,
    ),
    "slow-handlers": Scenario(
        "Handlers that wait 20 ms", "events/s", [slow_handlers], ("dostavka",), suits=can_wait
    ),
    "idle": Scenario("An idle service", "% of a core", [idle], ("dostavka",), rounds=1),
}

# What `python -m benchmarks handlers` runs: the floors of per-message handlers, without the other rivals.
HANDLERS = {"drain": replace(SCENARIOS["drain"], stacks=PAIR, once=())} | {
    name: SCENARIOS[name] for name in ("remote", "processes", "processes-waiting", "async", "async-500")
}
