"""The sweep's workloads and contenders. Nothing here depends on how long anything takes."""

import json
from dataclasses import replace

import pytest
import torch

from bench.contenders import OURS, ours
from bench.inputs import packed, random_inputs
from bench.reference import SampledCheck
from bench.report import Report
from bench.rows import Row
from bench.sweep import __main__ as sweep
from bench.sweep import workloads
from bench.sweep.drop_ins import DROP_INS
from bench.sweep.workloads import KINDS, MOST_TOKENS, SCOPES, draw


@pytest.fixture
def _small(monkeypatch):
    """Few kernels to compile, and little to compute."""
    monkeypatch.setattr("bench.inputs.MOST_SETS", 2)
    monkeypatch.setattr("bench.timing.REST_IN_BURSTS", 0)
    monkeypatch.setattr(sweep, "BURST_SECONDS", 0)
    monkeypatch.setattr(workloads, "HEAD_SIZES", [(64, 64)])
    monkeypatch.setattr(workloads, "MOST_TOKENS", 90)
    for device in SCOPES:
        monkeypatch.setitem(SCOPES, device, workloads.Scope(("bf16",), 4, 2e7, 1e6, 1e6))


def test_a_gpu_is_given_every_kind_of_workload():
    drawn = [draw(SCOPES["cuda"], 0, number) for number in range(200)]
    assert all(SCOPES["cuda"].holds(each) for each in drawn)
    assert {1, MOST_TOKENS} <= {max(each.key_lengths) for each in drawn}
    assert {each.dtype for each in drawn} == {"bf16", "fp16"}
    assert {3, 5, 7} <= {each.heads // each.kv_heads for each in drawn}
    assert {40, 72, 100} <= {each.dim for each in drawn}
    assert any(each.window and each.page for each in drawn)
    assert any(each.window and each.backward for each in drawn)
    assert drawn[17] == draw(SCOPES["cuda"], 0, 17) != draw(SCOPES["cuda"], 1, 17)


@pytest.mark.usefixtures("_small")
def test_a_whole_run(device, tmp_path, capsys):
    results, count = tmp_path / "rows.jsonl", 2 * len(KINDS)
    peer = "sdpa" if device == "cpu" else "fa2"
    command = f"--count {count} --device {device} --peers {peer} --json {results}"
    assert sweep.main(command.split()) == 0, capsys.readouterr().out

    rows = [json.loads(line) for line in results.read_text().splitlines()]
    assert [row["group"] for row in rows] == list(KINDS) * 2
    assert {name for row in rows for name in row["times_us"]} >= {OURS, peer, *DROP_INS}
    if device == "cpu":
        assert all("folded sdpa" in row["times_us"] for row in rows)


@pytest.mark.usefixtures("_small")
def test_a_wrong_drop_in_fails_the_run(monkeypatch, capsys):
    monkeypatch.setitem(DROP_INS, "as fa2", lambda workload: lambda inputs: inputs.q)
    assert sweep.main(["--rows", "0", "--device", "cpu", "--drop-ins", "as fa2"]) == 1
    assert "FAILED: as fa2 on 0: prompt" in capsys.readouterr().out


def test_ggml_is_refused_on_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    with pytest.raises(SystemExit):
        sweep.main(["--ggml", "libggml.so", "plugin.so"])
    assert "--ggml needs --device cpu" in capsys.readouterr().err


def test_no_row_starts_after_the_time_limit(capsys):
    assert sweep.main(["--count", "3", "--device", "cpu", "--seconds", "0"]) == 0
    assert "out of time after 0 of 3 rows" in capsys.readouterr().out


def test_the_worst_ratio_of_any_route_comes_first():
    times = [
        {OURS: 1},
        {OURS: 1, "fa3": 2},
        {OURS: 1, "as fa2": 8, "as fa3": 2, "fa3": 4, "cudnn": 5},
    ]
    rows = [Row(draw(SCOPES["cpu"], 0, number), each) for number, each in enumerate(times)]
    lines = sweep.summary_of(Report("cuda", "H100", {}, rows=rows))
    assert [line[0] for line in lines[3:6]] == ["2", "1", "0"]
    assert "as fa2: 0.50x the fastest peer (1 rows, worst 0.50, 1 under 0.9)" in lines


@pytest.mark.usefixtures("_small")
def test_a_packed_copy_of_a_paged_cache_holds_the_same_sequences():
    workload = replace(draw(SCOPES["cpu"], 0, 6), query_lengths=(5, 1), key_lengths=(9, 40), page=8)
    inputs = random_inputs(workload, "cpu")
    copy = packed(workload, inputs)
    assert torch.equal(copy.cu_seqlens_k, torch.tensor([0, 9, 49], dtype=torch.int32))
    assert SampledCheck(workload, inputs).fault(ours(replace(workload, page=None))(copy)) is None
