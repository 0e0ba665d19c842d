"""`onepass.distributed`, in real gloo processes on loopback. A group runs every case once."""

import json
import sys

import pytest
import torch

from bench import ring
from distributed_cases import CASES
from onepass.distributed._attention import choose_strategy
from onepass.distributed._zigzag import Zigzag
from support import start_python, starts

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


# One test for each group, so that pytest-xdist cannot start a group in each of its workers.
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_case_in_a_group(ranks, tmp_path):
    code = "from distributed_cases import run_rank; run_rank({}, {}, {!r})"
    processes = [
        start_python(code.format(rank, ranks, str(tmp_path)), GLOO_SOCKET_IFNAME=LOOPBACK)
        for rank in range(ranks)
    ]
    try:
        logs = [process.communicate(timeout=300) for process in processes]
    finally:
        for process in processes:
            process.kill()
    results = {path.stem: json.loads(path.read_text()) for path in tmp_path.glob("*.json")}
    failures = [
        f"{name} on rank {rank}:\n{failure}"
        for rank, cases in results.items()
        for name, failure in cases.items()
        if failure
    ]
    assert not failures, "\n".join(failures)
    assert [process.returncode for process in processes] == [0] * ranks, logs
    assert [list(cases) for cases in results.values()] == [list(CASES)] * ranks


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_shards_cover_the_tokens_evenly(ranks):
    for documents in range(1, 40):
        bounds = starts(torch.randint(50, (documents,)).tolist(), "cpu").tolist()
        layout = Zigzag.of(bounds, ranks)
        assert sorted(layout.all_positions().tolist()) == list(range(bounds[-1]))
        assert max(layout.tokens_by_rank()) - min(layout.tokens_by_rank()) <= 1


def test_the_choice_of_a_strategy():
    assert choose_strategy(None, heads=32, kv_heads=8, ranks=8) == "all_to_all"
    assert choose_strategy(None, heads=32, kv_heads=8, ranks=4) == "ring"
    assert choose_strategy(None, heads=32, kv_heads=8, ranks=16) == "ring"
    with pytest.raises(ValueError, match="the 4 ranks to divide q's 6 heads"):
        choose_strategy("all_to_all", heads=6, kv_heads=2, ranks=4)


SMALL = ["--device=cpu", "--tokens=515", "--heads=4", "--kv-heads=2", "--dim=32", "--rounds=1"]


def test_the_benchmark_reports_both_times(capsys):
    ring.main(SMALL)
    figures = dict(line.split(": ") for line in capsys.readouterr().out.splitlines())
    assert list(figures) == ["unsharded", "rank 4 of 8", "the rank's time over an even share"]
    assert all(float(figure.removesuffix(" ms")) > 0 for figure in figures.values())


def test_the_benchmark_refuses_a_wrong_result(monkeypatch):
    monkeypatch.setattr(ring._ring, "forward", lambda q, visits, steps: (q, None))
    with pytest.raises(SystemExit, match="wrong result"):
        ring.main(SMALL)
