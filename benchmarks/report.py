"""Results as Markdown, with columns aligned so that a terminal shows them well too."""

import statistics

from .catalog import STACKS
from .scenarios import SCENARIOS
from .targets import TARGETS, Target, median


def figure(value: float) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 20 else f"{value:.2f}"


def table(rows: list[dict[str, str]]) -> str:
    columns = list(dict.fromkeys(name for row in rows for name in row))
    cells = [columns, *([row.get(name, "") for name in columns] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    lines = [[first.ljust(widths[0]), *map(str.rjust, rest, widths[1:])] for first, *rest in cells]
    lines.insert(1, ["-" * widths[0], *("-" * (width - 1) + ":" for width in widths[1:])])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def case_row(label: str, runs: list[dict], unit: str, textbook: list[dict] | None) -> dict[str, str]:
    values = [run["value"] for run in runs]
    row = {"Case": STACKS[label].title if label in STACKS else label, unit: figure(median(runs))}
    if len(runs) > 1:
        row["Range"] = f"{figure(min(values))} to {figure(max(values))}"
    if textbook:
        row["× textbook"] = figure(median(runs) / median(textbook))
    if "p99" in runs[0]:
        row["p99"] = figure(statistics.median(run["p99"] for run in runs))
    if "events" in runs[0]:
        row["Events"] = f"{statistics.median(run['events'] for run in runs):,.0f}"
    for role in runs[0]["cpu"]:
        if "events" in runs[0]:
            cost = statistics.median(1e6 * run["cpu"][role] / run["events"] for run in runs)
            row[f"{role} µs"] = f"{cost:,.0f}"
        else:
            row[f"{role} %"] = figure(statistics.median(100 * r["cpu"][role] / r["seconds"] for r in runs))
    if "peak_mb" in runs[0]:
        row["Peak MB"] = f"{max(run['peak_mb'] for run in runs):.0f}"
    if "connections" in runs[0]:
        row["Peak connections"] = f"{max(run['connections'] for run in runs)}"
    if "disorder" in runs[0]:
        row["Out of order"] = f"{max(run['disorder'] for run in runs):,}"
    return row


def target_row(target: Target, value: float) -> dict[str, str]:
    def verdict(bound):
        if bound is None:
            return ""
        outcome = "met" if target.reaches(value, bound) else "MISSED"
        return f"{'≤' if target.at_most else '≥'} {bound:,g}{target.unit}: {outcome}"

    result = figure(value) + target.unit
    return {
        "Measure": target.title,
        "Result": result,
        "Floor": verdict(target.floor),
        "Aim": verdict(target.aim),
    }


def markdown(results: dict) -> str:
    parts, verdicts = [], []
    for name, scenario in SCENARIOS.items():
        if name not in results:
            continue
        cases = results[name]["cases"]
        rows = [case_row(label, runs, scenario.unit, cases.get("textbook")) for label, runs in cases.items()]
        parts.append(f"### {scenario.title}")
        if rows:
            parts.append(table(rows))
        parts += [f"FAILED: {failure}" for failure in results[name]["failures"]]
        for target in (target for target in TARGETS if target.scenario == name):
            try:
                verdicts.append(target_row(target, target.measure(cases)))
            except KeyError:
                verdicts.append({"Measure": target.title, "Result": "not measured"})
    machines = [result["machine"] for result in results.values()]
    fsync = statistics.median(machine["fsync_us"] for machine in machines)
    return "\n\n".join(
        [
            *parts,
            "### Floors and aims",
            table(verdicts),
            "Figures are medians over the rounds. The µs columns give CPU time per event.",
            *dict.fromkeys(f"{machine['hardware']}. {machine['versions']}." for machine in machines),
            f"An fsync on this disk takes {fsync:,.0f} µs.",
        ]
    )
