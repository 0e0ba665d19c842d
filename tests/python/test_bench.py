"""The benchmark's bookkeeping. Nothing here depends on how long anything takes."""

import json
import math
import statistics
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import capture, workloads
from bench.__main__ import main
from bench.contenders import OURS, PLANLESS, load_peer, ours
from bench.inputs import COLD_BYTES, Inputs, cold_set_count, random_inputs
from bench.recorded import add_recorded_fa3
from bench.reference import SampledCheck
from bench.rows import Row, measure
from support import qkv

STANDARD = {workload.name: workload for workload in workloads.load()}


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.inputs.COLD_BYTES", 200_000)
    monkeypatch.setattr("bench.real.GPU_QUERY_ROWS", 1000)
    monkeypatch.setattr("bench.overheads.PLANNED_SEQUENCES", 8)
    monkeypatch.setattr("bench.timing.SUSTAINED_SECONDS", 0.01)
    common = {"group": "tiny", "heads": 4, "kv_heads": 2, "dim": 64, "causal": True}
    rows = [
        {"name": "dense", "q": [[2, 128]], "kv": [[2, 128]]},
        {"name": "ragged", "q": [[2, 9], [1, 70]], "kv": [[2, 30], [1, 70]], "window": 15},
        {"name": "paged", "q": [[2, 1]], "kv": [[2, 70]], "page": 16},
        {"name": "fp8", "q": [[1, 64]], "kv": [[1, 64]], "dtype": "e4m3"},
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
        ("fp8-d128-s16384-causal", 723),
        ("decode-skewed", 174),
        ("decode-fp8-32x5120", 106),
        ("mla-h128-64x4096", 101),
        ("mixed-2048+64", 440),
        ("prefix-64x8192+256", 32.1),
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
    dense, ragged, paged, float8 = report["rows"]
    assert dense["ratio"] == dense["times_us"][peer] / dense["times_us"][OURS]
    assert set(paged["times_us"]) == {OURS, PLANLESS, peer}
    assert (paged["fastest_peer"], list(paged["plan_us"])) == (peer, [OURS])
    if device == "cpu":
        assert (list(ragged["times_us"]), ragged["ratio"]) == ([OURS], None)
        assert ragged["left_out"] == {peer: "SDPA takes no packed batch"}
        compared = [dense, paged]
    else:
        assert (list(ragged["times_us"]), ragged["left_out"]) == ([OURS, peer], {})
        compared = [dense, ragged, paged]
    mean = statistics.geometric_mean(row["ratio"] for row in compared)
    assert report["group_means"] == {"tiny": pytest.approx(mean)}
    assert list(float8["times_us"]) == [OURS]
    assert [row["name"] for row in report["sustained"]] == ["dense"]
    assert set(report["host_us"]) == {OURS, "paged decode", "sdpa"}
    assert len(report["plan_us"]) == 2
    printed = capsys.readouterr().out
    assert "2 of 2 layers accurate" in printed


def test_a_filter_that_matches_nothing_is_refused(capsys):
    assert main(["--name", "llama*", "--group", "mla"]) == 2
    assert "no workload named llama* in the group mla" in capsys.readouterr().err


@pytest.mark.parametrize("option", ["--real", "--batch-invariant", "--quantize"])
def test_what_the_backward_pass_lacks_is_refused(option, capsys):
    assert main(["--backward", option]) == 2
    assert option in capsys.readouterr().err


def test_a_missing_gpu_is_named(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        main(["--device", "cuda"])
    assert "PyTorch sees no GPU" in capsys.readouterr().err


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


def shrunk(workload):
    """The same kind of batch, with few sequences, heads and tokens."""
    return replace(
        workload,
        query_lengths=tuple(min(n, 40) for n in workload.query_lengths[-3:]),
        key_lengths=tuple(600 + n % 97 for n in workload.key_lengths[-3:]),
        shared_prefix=min(workload.shared_prefix, 512),
        heads=4 * min(workload.kv_heads, 2),
        kv_heads=min(workload.kv_heads, 2),
    )


@pytest.mark.usefixtures("flash_attention_3")
@pytest.mark.parametrize("name", [name for name, workload in STANDARD.items() if workload.page])
def test_every_paged_row_is_served_and_its_check_can_fail(name):
    workload = shrunk(STANDARD[name])
    inputs = random_inputs(workload, "cpu")
    check = SampledCheck(workload, inputs)
    calls = [ours(workload), ours(workload, planned=False, batch_invariant=True)]
    if workload.cache_dtype is None:
        calls.append(load_peer("fa3")(workload))
    assert [check.fault(call(inputs)) for call in calls] == [None] * len(calls)
    assert check.fault(calls[0](replace(inputs, seqused_k=inputs.seqused_k // 2)))


def test_only_the_prefix_shares_pages():
    table = random_inputs(replace(STANDARD["prefix-64x8192+256"], dim=1, dim_v=1), "cpu").page_table
    assert (table[:, :512] == table[0, :512]).all()
    assert sorted(table.unique().tolist()) == list(range(512 + 64 * 16))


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


def test_the_floor_leaves_out_the_keys_before_a_window():
    def decode(keys, window):
        return workloads.Workload("", "", (1,), (keys,), 8, 8, 128, 128, causal=True, window=window)

    assert decode(50_000, 127).floor_us == decode(128, None).floor_us
