"""What is run. A scenario turns a list of stacks into cases, and every round runs each case once."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial

from . import pipe
from .catalog import STACKS, WRITING, Stack
from .trial import Trial

# Given a way to open a trial, a stack's name and `--events`, yields a label and a result for each case.
Cases = Callable[[Callable[..., Trial], str, int | None], Iterator[tuple[str, dict]]]


def any_stack(stack: Stack) -> bool:
    return stack not in WRITING.values()


def on_postgres(stack: Stack) -> bool:
    return any_stack(stack) and stack.database == "postgresql"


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
    once: tuple[str, ...] = ()  # More stacks, which run in the first round only.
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


def large_bodies(open_trial, name, events):
    with open_trial(name, bytes=50_000) as trial:
        yield name, trial.drain(events or 2500)


def latency(open_trial, name, events, rate):
    with open_trial(name, rate=rate, notify=True) as trial:
        yield name, trial.latency(events or 4 * rate)


def one_writer(open_trial, name, _events):
    with open_trial(name) as trial:
        yield name, trial.write(1, [0], seconds=2)[0]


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


def open_transaction(open_trial, name, events):
    small = events or 40_000
    with open_trial(name) as trial:
        yield f"{name}, no open transaction", trial.drain(small)
    for label, renews_tally in ("behind one", False), ("behind one, tally renewed", True):
        with open_trial(name) as trial:
            trial.hold_snapshots()
            trial.drain(5 * small)
            if renews_tally:
                trial.renew_tally()
            yield f"{name}, {label}", trial.drain(small)


def piped(_open_trial, _name, events, processor):
    yield from pipe.measure(processor, events or 100_000)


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
ORDERED_RIVALS = ("faststream", "celery", "dbos", "procrastinate")
OTHER_HANDLERS = tuple(
    f"dostavka-{name}" for name in ("async", "async-orm", "publishing", "failing", "no-database", "batch")
)
SCENARIOS = {
    "remote": Scenario(
        "A backlog drained, remote database (1 ms a flush, 0.3 ms a reply)",
        "events/s",
        [drain_remote],
        (*PAIR, "dostavka-orm", "dostavka-django"),
        once=OTHER_HANDLERS + ORDERED_RIVALS,
        suits=on_postgres,
        remote=True,
    ),
    "drain": Scenario(
        "A backlog drained, local database",
        "events/s",
        [drain],
        PAIR,
        once=(
            "dostavka-orm",
            "dostavka-django",
            *OTHER_HANDLERS,
            *ORDERED_RIVALS,
            "faststream-fast",
            "limit",
            "dostavka-mariadb",
            "dostavka-database",
            "dostavka-sqlite",
            "dostavka-processor",
        ),
        suits=any_stack,
    ),
    "features": Scenario(
        "What a feature costs a Core handler, local database",
        "events/s",
        [drain],
        ("dostavka", "dostavka-middleware", "dostavka-limit", "dostavka-step", "dostavka-telemetry"),
    ),
    "large-bodies": Scenario(
        "Events of 50 KB, local database", "events/s", [large_bodies], (*PAIR, "dostavka-batch"), rounds=1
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
    **{
        name: Scenario(
            f"Commit to effect at {rate:,} events/s",
            "ms",
            [partial(latency, rate=rate)],
            stacks,
            postgres={"track_commit_timestamp": "on"},
        )
        for name, rate, stacks in [("latency", 100, PAIR), ("latency-1000", 1000, ("dostavka",))]
    },
    "frameworks": Scenario(
        "Business transactions through an ORM, one writer",
        "commits/s",
        [one_writer],
        tuple(WRITING),
        suits=lambda _: False,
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
    "open-transaction": Scenario(
        "After 200,000 events behind an open transaction",
        "events/s",
        [open_transaction],
        ("dostavka-batch",),
        rounds=1,
    ),
    "pipe": Scenario(
        "dostavka pipe",
        "lines/s",
        [partial(piped, processor=name) for name in pipe.PROCESSORS],
        ("dostavka",),
        rounds=1,
        suits=lambda _: False,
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
HANDLERS = {
    name: replace(SCENARIOS[name], once=())
    for name in ("remote", "drain", "processes", "processes-waiting", "async", "async-500")
}
