"""The bookkeeping of `python -m bench --backward`. Nothing here depends on a time."""

import json
from dataclasses import replace

import pytest

from bench import backward, workloads
from bench.__main__ import main
from bench.contenders import ORDERED_FA3, OURS
from bench.recorded import add_recorded_fa3
from bench.report import Report
from bench.rows import Row, measure

STANDARD = {workload.name: workload for workload in backward.backward_rows(workloads.load())}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.inputs.COLD_BYTES", 200_000)
    monkeypatch.setattr("bench.backward.ROWS_AT_ONCE", 50)
    common = {"group": "tiny", "heads": 4, "kv_heads": 2, "dim": 64, "causal": True}
    ragged = [[2, 9], [1, 70]]
    rows = [
        {"name": "dense", "q": [[2, 128]], "kv": [[2, 128]], "backward": True},
        {"name": "ragged", "q": ragged, "kv": ragged, "window": 15, "backward": True},
        {"name": "forward only", "q": [[1, 1]], "kv": [[1, 9]]},
    ]
    path = tmp_path / "tiny.jsonl"
    path.write_text("".join(json.dumps(common | row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("name", "floor"),
    [("d64-s1024-causal", 215), ("deepseek-192-128-4k", 2233), ("encoder-ragged", 84.7)],
)
def test_floors(name, floor):
    assert STANDARD[name].floor_us == pytest.approx(floor, rel=0.004)


def test_a_whole_run(device, tiny, capsys):
    peer = "sdpa" if device == "cpu" else "fa2"
    assert (
        main(f"--backward --workloads {tiny} --device {device} --peers {peer} --json".split()) == 0
    )
    dense, ragged = json.loads(capsys.readouterr().out)["rows"]
    assert set(dense["times_us"]) == {OURS, peer}
    assert set(ragged["times_us"]) == ({OURS} if device == "cpu" else {OURS, peer})


def test_a_wrong_gradient_is_not_timed(tiny):
    def swapped(workload):
        call = backward.ours(workload)
        return lambda inputs: [call(inputs)[index] for index in (0, 2, 1)]

    contenders = {
        "unmasked": lambda workload: backward.ours(replace(workload, causal=False)),
        "swapped": swapped,
    }
    row = measure(workloads.load(tiny)[0], contenders, "cpu", checker=backward.GradientCheck)
    assert not row.times_us
    assert [reason[-5:] for reason in row.left_out.values()] == ["in dq", "in dk"]


def test_both_of_flash_attention_3s_modes_are_recorded():
    rows = [
        Row(STANDARD["llama8b-4k"], {OURS: 442, "cudnn": 800}),
        Row(STANDARD["d256-s1024-full"], {OURS: 900}),
    ]
    add_recorded_fa3(rows, "NVIDIA H100 80GB HBM3", backward=True)
    assert [row.recorded for row in rows] == [["fa3", ORDERED_FA3], ["fa3"]]
    assert rows[0].ratio == 679 / 442
    text = Report("cuda", "H100", {}, rows=rows).as_text()
    assert "dense: 2.000x FlashAttention-3's deterministic mode" in text
