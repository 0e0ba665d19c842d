"""The charts say what the tables of docs/performance.md say."""

from xml.etree import ElementTree

import pytest

pytest.importorskip("matplotlib", reason="the charts are drawn with matplotlib")

from bench import charts


def texts_by_chart(folder):
    """Every ratio is written beside its bar. The shapes' numbers vary with matplotlib's version."""
    return {
        path.name: [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]
        for path in folder.glob("*.svg")
    }


def test_the_charts_are_current(tmp_path):
    charts.main(["--folder", str(tmp_path)])
    drawn = texts_by_chart(tmp_path)
    assert len(drawn) == len(charts.CHARTS)
    assert texts_by_chart(charts.DOCS / "charts") == drawn, "run python -m bench.charts"


def test_bars_come_from_the_ratios_of_one_section():
    page = """## Masks
| Row | Forward ratio | Backward ratio |
|---|---|---|
| tree | 49 | |
| bias | 0.93 | 1.29 |

### Others
| Row | Ratio |
|---|---|
| other | 2 |
"""
    bars = charts.bars_of(page, charts.Chart("masks", "Masks", ""))
    assert [(bar.label, bar.ratio) for bar in bars] == [
        ("tree, forward", "49"),
        ("bias, forward", "0.93"),
        ("bias, backward", "1.29"),
    ]
