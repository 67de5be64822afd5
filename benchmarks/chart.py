"""The drain rates as an SVG bar chart: a row for each stack, and a panel for each kind of database."""

from html import escape

from .catalog import STACKS
from .targets import median

PANELS = {"remote": "Remote: 1 ms a flush, 0.3 ms a reply", "drain": "Local database"}
TITLE = (
    "Events per second, outbox to committed effect (median, range, × textbook). Each panel has its own scale."
)

# In pixels. A panel is its longest bar and room for the figures after it.
LABELS, BARS, FIGURES, TOP, ROW = 320, 230, 130, 76, 30

# The chart brings its own background: a page's theme need not be the one that the browser reports.
STYLE = """
text { font: 14px system-ui, sans-serif; fill: #1f2328 }
.page { fill: #fff } .bar { fill: #9aa4af } .bar.ours { fill: #0b62d6 } .range { stroke: #1f2328 }
text.ours, .title { font-weight: 600 }
@media (prefers-color-scheme: dark) {
  text { fill: #e6edf3 }
  .page { fill: #0d1117 } .bar { fill: #636e7b } .bar.ours { fill: #4493f8 } .range { stroke: #e6edf3 }
}
"""

Cases = dict[str, list[dict]]


def panels(results: dict) -> dict[str, Cases]:
    """Return the heading and the cases of each panel that has been measured."""
    found = {heading: results.get(scenario, {}).get("cases") for scenario, heading in PANELS.items()}
    return {heading: cases for heading, cases in found.items() if cases}


def svg(measured: dict[str, Cases]) -> str:
    rows = fastest_first(measured)
    width = max(LABELS + (BARS + FIGURES) * len(measured), 880)  # The title needs this much.
    height = TOP + ROW * len(rows) + 8
    shapes = [label(name, TOP + ROW * row) for row, name in enumerate(rows)]
    for column, (heading, cases) in enumerate(measured.items()):
        x = LABELS + (BARS + FIGURES) * column
        shapes.append(f'<text class="title" x="{x}" y="{TOP - 14}">{heading}</text>')
        for name in cases:
            shapes += bar(name, cases, x, TOP + ROW * rows.index(name))
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {height}" width="{width}">',
            f"<title>{TITLE}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="page" width="{width}" height="{height}" rx="6"/>',
            f'<text class="title" x="16" y="28">{TITLE}</text>',
            *shapes,
            "</svg>\n",
        ]
    )


def fastest_first(measured: dict[str, Cases]) -> list[str]:
    """Order the stacks by the first panel. Those that it lacks follow, in the order of the next."""
    names = []
    for cases in measured.values():
        rates = {name: median(runs) for name, runs in cases.items() if name not in names}
        names += sorted(rates, key=rates.get, reverse=True)
    return names


def emphasis(name: str) -> str:
    return "ours" if STACKS[name].is_dostavka else ""


def label(name: str, y: int) -> str:
    title = escape(STACKS[name].title)
    return f'<text class="{emphasis(name)}" x="{LABELS - 10}" y="{y + 15}" text-anchor="end">{title}</text>'


def bar(name: str, cases: Cases, x: int, y: int) -> list[str]:
    """Draw a stack's median, range and figures, to the scale of its own panel."""
    scale = BARS / max(run["value"] for runs in cases.values() for run in runs)
    rate, ours = median(cases[name]), emphasis(name)
    ends = [x + scale * run["value"] for run in cases[name]]
    times = f" ({rate / median(cases['textbook']):.1f}×)" if "textbook" in cases else ""
    return [
        f'<rect class="bar {ours}" x="{x}" y="{y}" width="{rate * scale:.1f}" height="20" rx="2"/>',
        f'<path class="range" d="M{min(ends):.1f} {y + 10}H{max(ends):.1f}"/>',
        f'<text class="{ours}" x="{max(ends) + 8:.1f}" y="{y + 15}">{rate:,.0f}{times}</text>',
    ]
