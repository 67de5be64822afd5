"""The floors and aims, each computed from the results of one scenario's run."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from .catalog import FRAMEWORKS, STACKS
from .pipe import PROCESSORS
from .scenarios import COMMIT_DELAYS, ORDERED_RIVALS, WRITERS, processes_label, writers_label


def median(runs: list[dict]) -> float:
    return statistics.median(run["value"] for run in runs)


def ratio(case: str, base: str) -> Callable[[dict], float]:
    return lambda cases: median(cases[case]) / median(cases[base])


def rate(case: str) -> Callable[[dict], float]:
    return lambda cases: median(cases[case])


def peak_connections(cases: dict) -> int:
    return max(run["connections"] for run in cases["dostavka-async"])


def peak_memory(cases: dict) -> float:
    return max(run["peak_mb"] for run in cases["dostavka-batch, large"])


def memory_growth(cases: dict) -> float:
    """The worst process's peak in the second half of the drain, over its peak in the first."""
    growth = []
    for run in cases["dostavka-batch, large"]:
        for role in "relay", "consumer":
            sizes = [sample["mb"][role] for sample in run["memory"]]
            if half := len(sizes) // 2:
                growth.append(max(sizes[half:]) / max(sizes[:half]))
    if not growth:
        raise KeyError("the run was too short to show a trend")
    return max(growth)


@dataclass(frozen=True)
class Target:
    """`measure` raises KeyError when the run lacks a case that it needs."""

    scenario: str
    title: str
    measure: Callable[[dict], float]
    floor: float | None
    aim: float | None
    unit: str = "×"
    at_most: bool = False

    def reaches(self, value: float, bound: float) -> bool:
        return value <= bound if self.at_most else value >= bound


EIGHT_AGAINST_ONE = ratio(processes_label("dostavka", 8), processes_label("dostavka", 1))


def against_fastest_rival(cases: dict) -> float:
    return median(cases["dostavka"]) / max(median(cases[name]) for name in ORDERED_RIVALS)


def step_cost(cases: dict) -> float:
    return 1e6 / median(cases["dostavka-step"]) - 1e6 / median(cases["dostavka"])


def latency_p99(cases: dict) -> float:
    return statistics.median(run["p99"] for run in cases["dostavka"])


# For each stack, the floor and the aim as multiples of the textbook: locally, and on a remote database.
DRAIN_RATES = {
    "dostavka": ((2.8, 4.5), (9, 14)),
    "dostavka-orm": ((1.8, 2.5), (6, 9)),
    "dostavka-async": ((2.2, 4.5), (8, 14)),
    "dostavka-async-orm": ((1.6, 2.5), (6, 9)),
    "dostavka-django": ((2.2, 3.4), (7, 11)),
    "dostavka-publishing": ((1.8, 3), (5, 9)),
    "dostavka-failing": ((1.8, None), (6, None)),
    "dostavka-no-database": ((6, 10), (6, 10)),
    "dostavka-batch": ((13, None), (13, None)),
}

TARGETS = [
    *[
        Target(scenario, f"{place}: {STACKS[name].title} / textbook", ratio(name, "textbook"), *bounds)
        for name, both in DRAIN_RATES.items()
        for (scenario, place), bounds in zip([("drain", "Local"), ("remote", "Remote")], both, strict=True)
    ],
    Target("remote", "Remote: Core handler / fastest rival in order", against_fastest_rival, 4, 8),
    Target("drain", "Local: Core handler / fastest rival in order", against_fastest_rival, 4, 8),
    Target("drain", "Batch handler / limit", ratio("dostavka-batch", "limit"), None, 0.75),
    Target("features", "Three empty middlewares / none", ratio("dostavka-middleware", "dostavka"), 0.95, 1),
    Target("features", "A limit that does not bind / none", ratio("dostavka-limit", "dostavka"), 0.9, 1),
    Target("features", "What a step adds to a message", step_cost, None, None, " µs"),
    Target("features", "Metrics and every span / none", ratio("dostavka-telemetry", "dostavka"), 0.8, 0.9),
    Target("processes", "8 processes / 1, Core handler", EIGHT_AGAINST_ONE, 0.8, None),
    Target("processes-waiting", "8 processes / 1, handlers that wait 5 ms", EIGHT_AGAINST_ONE, 3.5, None),
    Target("async", "Async handlers that wait 200 ms", rate("dostavka-async"), 140, None, "/s"),
    Target("async-500", "The same with concurrency=500", rate("dostavka-async"), 1500, None, "/s"),
    Target("async-500", "Connections with concurrency=500", peak_connections, 20, None, "", at_most=True),
    Target("latency", "Median latency / textbook", ratio("dostavka", "textbook"), 1.6, 1, at_most=True),
    Target("latency-1000", "99th percentile at 1,000/s", latency_p99, 40, 15, " ms", at_most=True),
    *[
        Target("frameworks", f"{event} / INSERT, {one}", ratio(f"{one}-{event}", f"{one}-insert"), 0.85, 1)
        for one in FRAMEWORKS
        for event in ("publish", "hook")
    ],
    *[
        Target(
            "writers",
            f"publish / INSERT, {label}",
            ratio(f"dostavka, {label}", f"textbook, {label}"),
            0.85,
            1,
        )
        for label in (writers_label(count, delay) for delay in COMMIT_DELAYS for count in WRITERS)
    ],
    Target("hot-key", "One key / textbook", ratio("dostavka, one key", "textbook, one key"), 1, None),
    Target("hot-key", "One key / many keys", ratio("dostavka, one key", "dostavka, many keys"), None, 1),
    *[
        Target("backlog", title, ratio(f"dostavka-batch, {case}", "dostavka-batch, small"), 0.8, 1)
        for title, case in [
            ("Tenfold backlog / small backlog", "large"),
            ("With that history / without", "small after large"),
        ]
    ],
    Target("backlog", "Largest process", peak_memory, 200, None, " MB", at_most=True),
    Target("backlog", "Memory, second half / first half", memory_growth, 1.1, None, at_most=True),
    *[
        Target(
            "open-transaction",
            title,
            ratio(f"dostavka-batch, {case}", "dostavka-batch, no open transaction"),
            0.7,
            0.9,
        )
        for title, case in [
            ("Behind an open transaction / not", "behind one"),
            ("The same, without the dead rows of the handler's own table", "behind one, tally renewed"),
        ]
    ],
    *[Target("pipe", f"pipe {name} / 0.1.0", ratio(name, f"{name}, 0.1.0"), 2, 5) for name in PROCESSORS],
    Target("state", "Stateful processor / Core handler", ratio("dostavka-processor", "dostavka"), 1, None),
    Target(
        "slow-handlers",
        "16 workers / 1",
        ratio("dostavka, concurrency 16", "dostavka, concurrency 1"),
        12,
        15,
    ),
    Target("idle", "Idle service", rate("dostavka"), 1, None, "% CPU", at_most=True),
]
