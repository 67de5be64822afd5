"""The drain rates as an SVG bar chart."""

from html import escape

from .catalog import STACKS
from .targets import median

WIDTH, LABELS, BARS, TOP, ROW = 820, 310, 370, 52, 30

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


def svg(cases: dict[str, list[dict]]) -> str:
    title = "Events per second, outbox to committed effect (median, range, × textbook)"
    scale = BARS / max(run["value"] for runs in cases.values() for run in runs)
    height = TOP + ROW * len(cases) + 8
    shapes = []
    for index, (name, runs) in enumerate(sorted(cases.items(), key=lambda case: -median(case[1]))):
        stack, rate, y = STACKS[name], median(runs), TOP + ROW * index
        ours = "ours" if stack.is_dostavka else ""
        low, high = (LABELS + scale * pick(run["value"] for run in runs) for pick in (min, max))
        times = f" ({rate / median(cases['textbook']):.1f}×)" if "textbook" in cases else ""
        shapes += [
            f'<text class="{ours}" x="{LABELS - 10}" y="{y + 15}" text-anchor="end">'
            f"{escape(stack.title)}</text>",
            f'<rect class="bar {ours}" x="{LABELS}" y="{y}" width="{rate * scale:.1f}" height="20" rx="2"/>',
            f'<path class="range" d="M{low:.1f} {y + 10}H{high:.1f}"/>',
            f'<text class="{ours}" x="{high + 8:.1f}" y="{y + 15}">{rate:,.0f}{times}</text>',
        ]
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" width="{WIDTH}">',
            f"<title>{title}</title>",
            f"<style>{STYLE}</style>",
            f'<rect class="page" width="{WIDTH}" height="{height}" rx="6"/>',
            f'<text class="title" x="16" y="28">{title}</text>',
            *shapes,
            "</svg>\n",
        ]
    )
