"""The bookkeeping of `python -m bench.masks`. Nothing here depends on a time."""

import json
from dataclasses import replace

import pytest

import onepass
from bench.contenders import OURS, PLANLESS
from bench.masks.__main__ import main
from bench.masks.check import density
from bench.masks.contenders import measure_passes
from bench.masks.workloads import standard


@pytest.fixture(autouse=True)
def _short_bursts(monkeypatch):
    monkeypatch.setattr("bench.timing.REST_IN_BURSTS", 0)
    monkeypatch.setattr("bench.timing.PLANS_IN_A_PASS", 1)


def small(name):
    (workload,) = (each for each in standard(shrink=40) if each.name == name)
    return replace(workload, heads=2, kv_heads=min(workload.kv_heads // 8, 2), peer=None)


@pytest.mark.parametrize("name", [workload.name for workload in standard()])
def test_every_row_passes_its_check(name):
    workload = small(name)
    rows = measure_passes(workload, "cpu")
    assert [row.left_out for row in rows] == [{}] * (1 + workload.backward)
    assert set(rows[0].times_us) == ({OURS, PLANLESS} if workload.prepared else {OURS})


@pytest.mark.parametrize(
    ("name", "change"),
    [("prefix", {"mask": None}), ("bias", {"bias": None}), ("dropout", {"dropout": 0})],
)
def test_an_ignored_option_is_noticed(monkeypatch, name, change):
    attention = onepass.attention
    monkeypatch.setattr(onepass, "attention", lambda *x, **given: attention(*x, **given | change))
    for row in measure_passes(small(name), "cpu"):
        assert "wrong result" in row.left_out[OURS]


def test_the_density_counts_visible_pairs():
    assert density(small("dropout"), "cpu") == pytest.approx(103 / 2 / 102)


def test_a_whole_run(tmp_path, capsys):
    path = tmp_path / "masks.json"
    assert main(f"--device cpu --shrink 200 --name intervals --json {path}".split()) == 0
    assert "onepass plan" in capsys.readouterr().out
    assert [len(each["rows"]) for each in json.loads(path.read_text()).values()] == [1, 1]
