"""Run scenarios on throw-away servers, or report the saved results. Needs Linux.

Exits with 1 if a run fails or loses, repeats or reorders an event. A missed floor is only reported.
"""

import argparse
import json
import signal
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path

from tests.servers import Postgres, RabbitMQ, RemotePostgres

from . import chart, connections, machine, report
from .catalog import STACKS
from .processes import CACHE, PY_SPY, RunFailed
from .scenarios import HANDLERS, SCENARIOS, Scenario
from .trial import Bench, Trial

DISTURBED = 0.01
TRIES = 3


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "scenarios",
        nargs="*",
        help=f"any of {', '.join(SCENARIOS)} (default: all); handlers, for the floors of "
        "per-message handlers alone; or report",
    )
    add("--stacks", type=lambda names: names.split(","), help=f"separated by commas: {', '.join(STACKS)}")
    add(
        "--rounds",
        type=int,
        help="default: 3, but 1 for backlog, state, idle and most stacks of remote and drain",
    )
    add("--events", type=int, help="per run, in place of the defaults; backlog also runs ten times as many")
    add("--tries", type=int, default=TRIES, help=f"for a run that the host disturbs (default: {TRIES})")
    add("--profile", action="store_true", help="record Dostavka's processes with py-spy; saves no results")
    add(
        "--results",
        type=Path,
        default=CACHE / "results.json",
        help="a run replaces its scenario in this file",
    )
    add("--chart", type=Path, help="write the local and remote drain rates to this SVG file")
    arguments = parser.parse_args()
    if arguments.scenarios != ["report"]:
        scenarios = [*SCENARIOS, "handlers"]
        for given, known in (arguments.scenarios, scenarios), (arguments.stacks or [], STACKS):
            if unknown := [name for name in given if name not in known]:
                parser.error(f"unknown name {unknown[0]!r}; choose from {', '.join(known)}")
    if any(
        number is not None and number < 1 for number in (arguments.rounds, arguments.events, arguments.tries)
    ):
        parser.error("--rounds, --events and --tries must be at least 1")
    if arguments.profile and not PY_SPY.exists():
        parser.error("--profile needs py-spy in this environment: pip install py-spy")
    return arguments


def plan(arguments: argparse.Namespace) -> dict[str, Scenario]:
    """Return the scenarios to run, with the stacks and rounds that were asked for."""
    chosen = {}
    for name in arguments.scenarios or SCENARIOS:
        chosen |= HANDLERS if name == "handlers" else {name: SCENARIOS[name]}
    planned = {}
    for name, scenario in chosen.items():
        if scenario.remote and (problem := RemotePostgres.problem()):
            if arguments.scenarios:
                sys.exit(problem)
            print(f"Skipping {name}. {problem}", file=sys.stderr)
            continue
        if arguments.stacks:
            stacks = [
                one for one in arguments.stacks if one in scenario.stacks or scenario.suits(STACKS[one])
            ]
            scenario = replace(scenario, stacks=tuple(stacks), once=())
        if arguments.rounds:
            scenario = replace(
                scenario, rounds=arguments.rounds, stacks=scenario.stacks + scenario.once, once=()
            )
        if scenario.stacks:
            planned[name] = scenario
        else:
            print(f"Skipping {name}: it cannot run {', '.join(arguments.stacks)}.", file=sys.stderr)
    if not planned:
        sys.exit("Nothing is left to run: choose other scenarios or stacks.")
    return planned


def undisturbed(cases: Callable[[], Iterable[tuple[str, dict]]], tries: int) -> list[tuple[str, dict]]:
    """Run again while the host withholds processor time. The choice never looks at the result."""
    tried = []
    for _ in range(tries):
        found = list(cases())
        tried.append((stolen := max(outcome["stolen"] for _, outcome in found), found))
        if stolen <= DISTURBED:
            break
        print(f"  the host withheld {stolen:.1%} of the processor's time", file=sys.stderr)
    return min(tried, key=lambda one: one[0])[1]


def run(name: str, scenario: Scenario, bench: Bench, arguments: argparse.Namespace) -> dict:
    result = {"machine": machine.describe(bench), "cases": {}, "failures": []}

    def open_trial(stack, label=None, **options):
        return Trial(bench, f"{name} {label or stack}", STACKS[stack], **options)

    for number in range(scenario.rounds):
        stacks = scenario.stacks + scenario.once if number == 0 else scenario.stacks
        for step in scenario.steps:
            for stack in stacks[:: -1 if number % 2 else 1]:  # No stack always follows the same one.
                try:
                    cases = partial(step, open_trial, stack, arguments.events)
                    for label, outcome in undisturbed(cases, arguments.tries):
                        result["cases"].setdefault(label, []).append(outcome)
                        figure = report.figure(outcome["value"])
                        print(f"{name} {number + 1}, {label}: {figure} {scenario.unit}", file=sys.stderr)
                except RunFailed as error:
                    print(f"{name} {number + 1}, {stack}: {error}", file=sys.stderr)
                    result["failures"].append(f"{stack}: {str(error).splitlines()[0]}")
    return result


def load(path: Path) -> dict:
    return json.loads(path.read_text()) if path.exists() else {}


def database_server(scenario: Scenario) -> Postgres:
    settings = connections.LOG_SETTINGS | scenario.postgres
    return RemotePostgres(settings) if scenario.remote else Postgres(fsync=True, settings=settings)


def measure(arguments: argparse.Namespace) -> dict:
    scenarios = plan(arguments)
    results, began = {}, time.monotonic()
    with RabbitMQ() as rabbitmq:
        for name, scenario in scenarios.items():
            with database_server(scenario) as postgres:
                bench = Bench(postgres, rabbitmq, arguments.profile)
                results[name] = run(name, scenario, bench, arguments)
            if not arguments.profile:
                arguments.results.parent.mkdir(parents=True, exist_ok=True)
                arguments.results.write_text(json.dumps(load(arguments.results) | results, indent=1))
    print(f"Took {time.monotonic() - began:.0f} s.\n", file=sys.stderr)
    return results


def main() -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Unwind, so that the servers are stopped.
    arguments = parse()
    results = load(arguments.results) if arguments.scenarios == ["report"] else measure(arguments)
    if not results:
        sys.exit(f"No results in {arguments.results}: run `python -m benchmarks` first.")
    print(report.markdown(results))
    if arguments.chart:
        panels = chart.panels(results)
        if not panels:
            sys.exit("The chart needs drain rates: run `python -m benchmarks drain remote` first.")
        arguments.chart.write_text(chart.svg(panels))
    sys.exit(any(result["failures"] for result in results.values()))


if __name__ == "__main__":
    main()
