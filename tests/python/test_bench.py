"""The benchmark's bookkeeping. Nothing here depends on how long anything takes."""

import json
import math
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest

from bench import capture, workloads
from bench.__main__ import main
from bench.contenders import OURS, load_peer, ours
from bench.inputs import COLD_BYTES, Inputs, cold_set_count
from bench.recorded import add_recorded_fa3
from bench.rows import Row, measure
from support import qkv

STANDARD = {workload.name: workload for workload in workloads.load()}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.inputs.COLD_BYTES", 200_000)
    monkeypatch.setattr("bench.real.GPU_QUERY_ROWS", 1000)
    monkeypatch.setattr("bench.timing.SUSTAINED_SECONDS", 0.01)
    common = {"group": "tiny", "heads": 4, "kv_heads": 2, "dim": 64, "causal": True}
    rows = [
        {"name": "dense", "q": [[2, 128]], "kv": [[2, 128]]},
        {"name": "ragged", "q": [[2, 9], [1, 70]], "kv": [[2, 30], [1, 70]], "window": 15},
        {"name": "paged", "q": [[1, 1]], "kv": [[1, 64]], "page": 16},
    ]
    path = tmp_path / "tiny.jsonl"
    path.write_text("".join(json.dumps(common | row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize(
    ("name", "floor"),
    [
        ("d64-s1024-causal", 85.9),
        ("deepseek-192-128-4k", 859),
        ("encoder-ragged", 42.4),
        ("packed-docs", 1833),
        ("window1024-d256-8k", 161),
    ],
)
def test_floors(name, floor):
    assert STANDARD[name].floor_us == pytest.approx(floor, rel=0.004)


def test_input_sets_outgrow_the_cache():
    workload = STANDARD["llama8b-512"]
    assert cold_set_count(workload, "cuda") * workload.input_bytes > COLD_BYTES


def test_a_whole_run(device, tiny, tmp_path, capsys):
    real, results = tmp_path / "real.safetensors", tmp_path / "results.json"
    capture.save([Inputs(*qkv("cpu", (1, 128))) for _ in range(2)], real)
    peer = "sdpa" if device == "cpu" else "fa2"
    command = f"--workloads {tiny} --device {device} --peers {peer} --json {results} --real {real}"
    assert main([*command.split(), "--sustained", "dense", "--skip", "first-call"]) == 0

    report = json.loads(results.read_text())
    dense, ragged = report["rows"]
    assert dense["ratio"] == dense["times_us"][peer] / dense["times_us"][OURS]
    assert report["group_means"] == {"tiny": pytest.approx(dense["ratio"])}
    assert (list(ragged["times_us"]), ragged["ratio"]) == ([OURS], None)
    assert ragged["left_out"] == {peer: "SDPA takes no packed batch"}
    assert [row["name"] for row in report["sustained"]] == ["dense"]
    assert set(report["host_us"]) == {OURS, "sdpa"}
    printed = capsys.readouterr().out
    assert "not supported yet (paged cache): paged" in printed
    assert "2 of 2 layers accurate" in printed


def test_a_filter_that_matches_nothing_is_refused(capsys):
    assert main(["--name", "llama*", "--group", "mla"]) == 2
    assert "no workload named llama* in the group mla" in capsys.readouterr().err


def test_a_wrong_result_is_not_timed(tiny):
    contenders = {
        "unmasked": lambda workload: ours(replace(workload, causal=False)),
        "nan": lambda workload: lambda inputs: inputs.q * math.nan,
    }
    row = measure(workloads.load(tiny)[0], contenders, "cpu")
    assert not row.times_us
    assert [reason[:12] for reason in row.left_out.values()] == ["wrong result"] * 2


def test_flash_attention_gets_the_packed_batch_and_window(tiny, monkeypatch):
    def varlen(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert (max_seqlen_q, max_seqlen_k) == (70, 70)
        assert options == {"causal": True, "window_size": (15, -1)}
        return ours(workload)(Inputs(q, k, v, cu_seqlens_q, cu_seqlens_k))

    workload = workloads.load(tiny)[1]
    stand_in = SimpleNamespace(flash_attn_varlen_func=varlen)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", stand_in)
    assert measure(workload, {"fa3": load_peer("fa3")}, "cpu").left_out == {}


@pytest.mark.parametrize(
    ("gpu", "cudnn_us", "used"),
    [("NVIDIA H100 80GB HBM3", 262, True), ("NVIDIA H100 PCIe", 275, False), ("H200", 255, False)],
)
def test_recorded_times_need_a_comparable_run(gpu, cudnn_us, used):
    standard = Row(STANDARD["llama8b-4k"], {OURS: 180, "cudnn": cudnn_us})
    namesake = Row(replace(standard.workload, heads=8), {OURS: 50})
    add_recorded_fa3([standard, namesake], gpu)
    assert standard.recorded == ["fa3"] * used
    assert standard.ratio == (198 if used else cudnn_us) / 180
    assert namesake.ratio is None
