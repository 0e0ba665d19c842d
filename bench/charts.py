"""Draws docs/charts from the tables of docs/performance.md, where each figure stands once."""

import argparse
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

DOCS = Path(__file__).parent.parent / "docs"

# The background is clear, and these show on white and on black.
GREY, LEAD, LOSS = "#78818c", "#2f81d6", "#dd6b20"
STYLE: dict[Any, Any] = {
    "svg.fonttype": "none",
    "svg.hashsalt": "onepass",  # The same tables then give the same file.
    "font.family": "sans-serif",
    "font.size": 9.5,
    "figure.constrained_layout.w_pad": 0.15,
    "text.color": GREY,
    "axes.labelcolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
}
TICKS = (0.5, 0.8, 1, 1.5, 2, 3, 5, 10, 20, 50)
INCHES_FOR_A_BAR = 0.23


@dataclass(frozen=True)
class Chart:
    name: str
    heading: str  # The tables are those between it and the next heading.
    title: str
    label_columns: int = 1


CHARTS = [
    Chart("summary", "Summary", "onepass on an H100: the geometric mean of each group of rows"),
    Chart("forward", "Forward", "The forward pass on an H100"),
    Chart("paged", "Paged caches", "Paged caches on an H100"),
    Chart("backward", "Backward", "The backward pass on an H100"),
    Chart("masks", "Masks", "Masks, bias and dropout on an H100"),
    Chart("cpu", "The CPU", "Two Zen 5 cores: the geometric mean of each group of rows", 2),
]


@dataclass(frozen=True)
class Bar:
    label: str
    ratio: str
    worst: str | None


def _table_rows(page: str, heading: str) -> Iterator[list[tuple[str, str]]]:
    """Each row's cells, beside the titles of their columns."""
    section = re.search(rf"^#+ {heading}\n(.*?)(?=^#+ |\Z)", page, re.MULTILINE | re.DOTALL)
    if section is None:
        raise ValueError(f"the page has no heading {heading!r}")
    for table in re.findall(r"(?:^\|.*\n)+", section[1], re.MULTILINE):
        titles, _, *rows = (
            [cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines()
        )
        yield from (list(zip(titles, row, strict=True)) for row in rows)


def bars_of(page: str, chart: Chart) -> list[Bar]:
    """One for each cell of a column "Ratio", or of one such as "Forward ratio"."""
    bars = []
    for row in _table_rows(page, chart.heading):
        names = [cell for _, cell in row[: chart.label_columns]]
        for title, cell in row:
            *kind, last = title.lower().split()
            if last == "ratio" and cell:
                bars.append(Bar(", ".join(names + kind), cell, dict(row).get("Worst row")))
    if not bars:
        raise ValueError(f"no table under {chart.heading!r} has a column of ratios")
    return bars


@matplotlib.rc_context(STYLE)
def draw(chart: Chart, bars: Sequence[Bar], path: Path) -> None:
    """Bars start at 1 on a logarithmic axis, so that a loss is as long as the same gain."""
    figure = Figure(figsize=(8, 0.9 + INCHES_FOR_A_BAR * len(bars)), layout="constrained")
    figure.suptitle(chart.title, fontweight="bold", fontsize=11)
    axes = figure.add_subplot(xscale="log", frame_on=False)
    ratios = [float(bar.ratio) for bar in bars]
    least = min(float(bar.worst or bar.ratio) for bar in bars)
    for place, (bar, ratio) in enumerate(zip(bars, ratios, strict=True)):
        axes.barh(place, ratio - 1, 0.7, left=1, color=LEAD if ratio >= 1 else LOSS)
        note = bar.ratio + (f" (worst row {bar.worst})" if bar.worst else "")
        axes.annotate(note, (max(ratio, 1), place), (4, 0), textcoords="offset points", va="center")
    left = min(least, 1) * 0.97
    right = max(ratios) * (max(ratios) / left) ** (0.45 if bars[0].worst else 0.1)
    ticks = [tick for tick in TICKS if left <= tick <= right]
    axes.set_xticks(ticks, [f"{tick:g}" for tick in ticks])
    axes.set_yticks(range(len(bars)), [bar.label for bar in bars])
    axes.minorticks_off()
    axes.tick_params(axis="y", length=0)
    axes.axvline(1, color=GREY, linewidth=0.8)
    axes.set(xlim=(left, right), ylim=(len(bars) - 0.4, -0.6))
    axes.set_xlabel("The fastest peer's time over ours: above 1, onepass leads")
    figure.savefig(path, transparent=True, metadata={"Date": None, "Creator": None})


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.charts", description=__doc__)
    parser.add_argument("--folder", type=Path, default=DOCS / "charts", help="where they go")
    folder = parser.parse_args(argv).folder
    folder.mkdir(parents=True, exist_ok=True)
    page = (DOCS / "performance.md").read_text()
    for chart in CHARTS:
        draw(chart, bars_of(page, chart), folder / f"{chart.name}.svg")


if __name__ == "__main__":
    main()
