"""`onepass.distributed`, in real gloo processes on loopback. A group runs every case once."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from queue import Queue

import pytest
import torch

from bench import ring
from distributed_cases import CASES, STRATEGIES, assert_matches_the_whole
from onepass.distributed import _ring
from onepass.distributed._attention import choose_strategy
from onepass.distributed._zigzag import Zigzag
from support import documented_examples, output_of, qkv, start_python, starts

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_every_case(ranks, tmp_path):
    """Returns the greatest memory of any rank, by strategy."""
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
        for name, (failure, _) in cases.items()
        if failure
    ]
    assert not failures, "\n".join(failures)
    assert [process.returncode for process in processes] == [0] * ranks, logs
    assert [list(cases) for cases in results.values()] == [list(CASES)] * ranks
    peaks = [cases["memory_follows_the_shard"][1] for cases in results.values()]
    return {strategy: max(peak[strategy] for peak in peaks) for strategy in STRATEGIES}


# One test, so that pytest-xdist cannot start a group in each of its workers.
def test_every_case_in_groups_of_2_and_4(tmp_path_factory):
    two, four = (run_every_case(ranks, tmp_path_factory.mktemp("group")) for ranks in (2, 4))
    for strategy in STRATEGIES:
        # The 1% is for the indices of the whole sequence.
        assert 4 <= four[strategy] <= 1.01 * two[strategy] < 16, (two, four)


def test_torchrun_starts_the_documented_example(tmp_path):
    (example, *_) = documented_examples("distributed.md")
    script = tmp_path / "example.py"
    script.write_text(example)
    here = ["--local-addr=127.0.0.1", "--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    arguments = [*here, "--nproc-per-node=2", str(script)]
    process = start_python(
        f"from torch.distributed.run import main; main({arguments})", GLOO_SOCKET_IFNAME=LOOPBACK
    )
    assert output_of(process).count("torch.Size([1, 4099, 8, 64])") == 2


@pytest.mark.cuda
def test_a_group_of_one_under_nccl(tmp_path):
    process = start_python(
        f"""
import torch, torch.distributed as dist, pytest
from onepass.distributed import attention, decode
from support import assert_accurate, qkv
torch.cuda.set_device(0)
store = dist.FileStore({str(tmp_path / "store")!r}, 1)
dist.init_process_group("nccl", store=store, rank=0, world_size=1)
q, k, v = qkv("cuda")
for strategy in ("ring", "all_to_all"):
    assert_accurate(attention(q, k, v, causal=True, strategy=strategy), q, k, v, causal=True)
assert_accurate(decode(q, k, v), q, k, v)
pytest.raises(ValueError, attention, q, k.half(), v).match("k is float16")
dist.destroy_process_group()
""",
        NCCL_SOCKET_IFNAME=LOOPBACK,
    )
    output_of(process)


def test_a_ring_of_threads(device, monkeypatch):
    """NCCL takes one rank for each GPU. So this is how one GPU runs the kernels of a whole ring."""
    ranks, tokens, mailboxes = 3, 1501, {}

    class Transfer:
        def __init__(self, sent, incoming, rank, tag):
            mailboxes.setdefault(((rank + 1) % ranks, tag), Queue()).put([x.clone() for x in sent])
            self.wait = partial(mailboxes.setdefault((rank, tag), Queue()).get, timeout=60)

    monkeypatch.setattr(_ring, "_Transfer", Transfer)
    inputs, bounds = qkv(device, (tokens,), heads=(6, 3)), starts([1200, 301], "cpu")
    dout, layout = torch.randn_like(inputs[0]), Zigzag.of(bounds.tolist(), ranks)

    def run_rank(rank):
        q, k, v, own_dout = (x[layout.positions(rank)] for x in (*inputs, dout))
        steps = _ring.schedule(layout, rank, q.device, {"causal": True, "sm_margin": 4})
        out, lse = _ring.forward(q, _ring._visits(k, v, steps, rank), steps)
        return out, *_ring.backward(own_dout, q, k, v, out, lse, steps, rank)

    with ThreadPoolExecutor(ranks) as pool:
        shards = zip(*pool.map(run_rank, range(ranks)), strict=True)
    ours = [torch.cat(each)[layout.all_positions().argsort()] for each in shards]
    assert_matches_the_whole(ours, inputs, dout, bounds, causal=True)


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
