"""What each rank of a gloo group runs for test_distributed.py."""

import json
import traceback
from datetime import timedelta
from functools import partial
from itertools import accumulate, product
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import onepass
from bench.reference import Expected
from onepass import masks
from onepass.distributed import _ring, attention, decode, shard, unshard
from support import PagedBatch, assert_accurate, integers, qkv, reference, starts

CASES = {}
STRATEGIES = ("ring", "all_to_all")


def case(function):
    CASES[function.__name__] = function
    return function


def with_gradients(function, inputs, dout):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = function(*leaves)
    return out.detach(), *torch.autograd.grad(out, leaves, dout.to(out.dtype))


def matches_one_process(strategy, causal, rows=(2, 64), documents=None, group=None, **shape):
    options = {"causal": causal, **shape.pop("scores", {})}
    bounds = documents and starts(documents, "cpu")
    where = {"cu_seqlens": bounds, "group": group}
    inputs = qkv("cpu", (sum(documents),) if documents else rows, **({"dims": (32, 32)} | shape))
    dout = torch.randn(*inputs[0].shape[:-1], inputs[2].shape[-1]).to(inputs[0].dtype)
    ours = with_gradients(
        partial(attention, strategy=strategy, **where, **options),
        [shard(x, **where) for x in inputs],
        shard(dout, **where),
    )
    assert_matches_the_whole([unshard(x, **where) for x in ours], inputs, dout, bounds, **options)


def assert_matches_the_whole(ours, inputs, dout, bounds, **options):
    def whole(*inputs):
        return reference(*inputs, cu_seqlens_q=bounds, cu_seqlens_k=bounds, **options)[0]

    exact = with_gradients(whole, [x.double() for x in inputs], dout)
    plain = with_gradients(whole, inputs, dout)
    for name, result, *pair in zip(("out", "dq", "dk", "dv"), ours, exact, plain, strict=True):
        assert (result.shape, result.dtype) == (pair[1].shape, pair[1].dtype)
        fault = Expected.of(*pair).fault(result)
        assert fault is None, f"{name}: {fault}"


SHAPES = {
    "even": {},
    "uneven": {"rows": (3, 203), "dtype": torch.float16},
    "one_kv_head": {"rows": (1, 77), "heads": (8, 1)},
    "three_kv_heads": {"rows": (1, 45), "heads": (12, 3), "dims": (48, 16)},
    "scores": {"heads": (4, 4), "scores": {"scale": 0.3, "softcap": 4.0}},
    "documents": {"documents": [70, 1, 0, 131, 5, 16]},
    # No rank sees any key of another's: both tokens of the pair go to rank 0.
    "wholly_masked": {"documents": [*[1] * 7, 2, 1, 1]},
    "two_tokens": {"rows": (2, 2)},
    "fewer_tokens_than_chunks": {"rows": (2, 3)},
}
for strategy, causal, shape in product(STRATEGIES, (True, False), SHAPES):
    CASES[f"{strategy}-{'causal' if causal else 'full'}-{shape}"] = partial(
        matches_one_process, strategy, causal, **SHAPES[shape]
    )


@case
def one_rank_holds_everything():
    """With one key the true dq is 0, and the accuracy rule allows nothing. So compare the bits."""
    *inputs, dout = (*qkv("cpu", (2, 1), heads=(4, 4)), torch.randn(2, 1, 4, 64))
    expected = with_gradients(onepass.attention, inputs, dout)
    for strategy, causal in product(STRATEGIES, (True, False)):
        call = partial(attention, causal=causal, strategy=strategy)
        ours = with_gradients(call, [shard(x) for x in inputs], shard(dout))
        assert all(map(torch.equal, [unshard(x) for x in ours], expected))


@case
def the_default_strategy():
    for heads in ((4, 4), (3, 1)):
        matches_one_process(None, True, heads=heads)


@case
def subgroups():
    """Their ranks are not the world's. In a world of two, each has one rank."""
    groups = [dist.new_group(range(first, dist.get_world_size(), 2)) for first in (0, 1)]
    for strategy in STRATEGIES:
        matches_one_process(strategy, True, rows=(2, 37), group=groups[dist.get_rank() % 2])
    with pytest.raises(ValueError, match="group must contain"):
        shard(torch.zeros(1, 8), group=groups[1 - dist.get_rank() % 2])


@case
def strided_inputs_and_autocast():
    inputs = [shard(x) for x in qkv("cpu", (1, 50))]
    strided = [x.float().transpose(1, 2).contiguous().transpose(1, 2) for x in inputs]
    for strategy in STRATEGIES:
        call = partial(attention, causal=True, strategy=strategy)
        expected = with_gradients(call, inputs, torch.ones_like(inputs[0]))
        with torch.autocast("cpu", torch.bfloat16):
            ours = with_gradients(call, strided, torch.ones(()).expand_as(inputs[0]))
        assert ours[0].dtype == torch.bfloat16
        assert all(map(torch.equal, ours, expected))


@case
def shard_and_unshard():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    assert shard(torch.arange(2 * ranks), dim=0).tolist() == [rank, 2 * ranks - 1 - rank]
    ids = torch.randint(1000, (2, 3, 29))
    assert torch.equal(unshard(shard(ids, dim=-1), dim=-1), ids)
    own, weights = shard(torch.randn(2, 13)).requires_grad_(), torch.randn(2, 13)
    (unshard(own) * weights).sum().backward()
    assert torch.equal(own.grad, shard(weights))
    with pytest.raises(ValueError, match="cu_seqlens must end at x's 9 tokens"):
        shard(torch.zeros(9), cu_seqlens=[0, 8])


@case
def transfers_overlap_the_kernels():
    """Each transfer is started before a kernel, and awaited only after it."""
    events = []

    def noting(letter, owner, name):
        real = getattr(owner, name)

        def noted(*arguments, **options):
            events.append(letter)
            return real(*arguments, **options)

        return mock.patch.object(owner, name, noted)

    inputs = [shard(x) for x in qkv("cpu")]
    with (
        noting("s", dist, "batch_isend_irecv"),
        noting("w", _ring._Transfer, "wait"),
        noting("K", onepass, "attention"),
        noting("B", onepass, "attention_backward"),
    ):
        with_gradients(partial(attention, strategy="ring"), inputs, inputs[0])
    ranks = dist.get_world_size()
    forward = "K" + "sKw" * (ranks - 1) + "K"  # The first call only checks the arguments.
    backward = "sBs" + "wsBws" * (ranks - 2) + "wBws" + "w"
    assert "".join(events) == forward + backward * (1 if ranks == 2 else 2)


@case
def causal_work_is_balanced():
    """Counts the scores that the kernels are asked for: with zero q, a row's is exp(LSE)."""
    real, documents, scores = onepass.attention, [1001, 333, 90, 615], []

    def counting(*inputs, **options):
        out, lse = real(*inputs, **(options | {"return_lse": True}))
        scores.append(int(lse.exp().round().sum()))
        return (out, lse) if options.get("return_lse") else out

    for strategy, lengths in product(STRATEGIES, (documents, documents[:1])):
        scores.clear()
        x = shard(torch.zeros(sum(lengths), 4, 8), cu_seqlens=(bounds := starts(lengths, "cpu")))
        with mock.patch.object(onepass, "attention", counting):
            attention(x, x, x, causal=True, cu_seqlens=bounds, strategy=strategy)
        work = [None] * dist.get_world_size()
        dist.all_gather_object(work, sum(scores))
        assert sum(work) == 4 * sum(n * (n + 1) // 2 for n in lengths)
        assert max(work) < 1.05 * min(work)


@case
def memory_follows_the_shard():
    """The peak, in shards of q."""
    real = dist.all_to_all_single

    def on_copies(result, x, *arguments):
        """The profiler would miss the freeing of a tensor that gloo's thread is last to drop."""
        copies = [torch.from_numpy(each.detach().numpy().copy()) for each in (result, x)]
        real(*copies, *arguments)
        result.copy_(copies[0])

    inputs = [shard(x) for x in qkv("cpu", (1, 1024), heads=(4, 4), dtype=torch.float32)]
    peaks = {}
    for strategy in STRATEGIES:
        with (
            mock.patch.object(dist, "all_to_all_single", on_copies),
            torch.autograd.profiler.profile(profile_memory=True) as profile,
        ):
            with_gradients(partial(attention, causal=True, strategy=strategy), inputs, inputs[0])
        events = [each for each in profile.kineto_results.events() if each.name() == "[memory]"]
        events.sort(key=lambda each: each.start_ns())
        peaks[strategy] = max(accumulate(each.nbytes() for each in events)) / inputs[0].nbytes
    return peaks


@case
def decode_over_any_shards():
    """Rank 0 holds no key of the second sequence, and no rank holds one of the third."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    q, k, v = qkv("cpu", (3, 1), (3, 40 * ranks))
    own, sinks = slice(40 * (ranks - 1 - rank), 40 * (ranks - rank)), torch.randn(4)
    lengths = integers([40 * ranks, 17, 0], "cpu")
    used = (lengths - own.start).clamp(0, 40)
    out = decode(q, k[:, own], v[:, own], seqused_k=used, sinks=sinks)
    everyones = unshard(out, dim=1)
    assert torch.equal(everyones, out.expand_as(everyones))
    assert_accurate(out, q, k, v, seqused_k=lengths, sinks=sinks)


@case
def decode_over_interleaved_pages():
    rank, ranks = dist.get_rank(), dist.get_world_size()
    batch = PagedBatch("cpu", queries=[1, 4, 1], keys=[100, 37, 1])
    total = batch.options["seqused_k"]
    own = {"seqused_k": (total - rank + ranks - 1) // ranks, "total_seqused_k": total}
    k, v = (x[:, rank::ranks] for x in (batch.k, batch.v))
    batch.assert_accurate(decode(batch.q, k, v, **(batch.options | own)))


@case
def bad_calls_raise_on_every_rank():
    """The last rank alone makes each mistake. The group works afterwards."""
    q, k, v = (shard(x) for x in qkv("cpu", (1, 64)))
    usual = {"q": q, "k": k, "v": v}
    packed = {"q": q[0], "k": k[0], "v": v[0], "cu_seqlens": [0, 32, 64]}
    mistakes = [
        (attention, usual, {"causal": True}, "agree about causal"),
        (attention, usual, {"scale": 0.5}, "agree about scale"),
        (attention, usual, {"strategy": "all_to_all"}, "agree about strategy"),
        (attention, usual, {"sm_margin": -1}, "sm_margin"),
        (attention, usual, {"strategy": "tree"}, "strategy must be"),
        (attention, usual, {"q": q[:, :, :2]}, "agree about q's heads"),
        (attention, usual, {"q": q[:, :, :3]}, "heads"),
        (attention, usual, {"k": k.clone().requires_grad_()}, "k's need of a gradient"),
        (attention, usual, {"k": k[:, 1:]}, "k must have q's rows"),
        (attention, usual, {"v": None}, "v must be a torch.Tensor"),
        (attention, usual, {name: x.half() for name, x in usual.items()}, "agree about the type"),
        (attention, usual, {name: x[:, 3:] for name, x in usual.items()}, "the ranks hold"),
        (attention, packed, {"cu_seqlens": [0, 16, 64]}, "agree about cu_seqlens"),
        (attention, packed, {"cu_seqlens": [0, 70, 64]}, "never decrease"),
        (unshard, {"x": q}, {"x": k}, "agree about x's other axes"),
        (decode, usual, {"q": q[:, :1]}, "agree about q's shape"),
        (decode, usual, {"softcap": 3.0}, "agree about softcap"),
        (decode, usual, {"causal": True}, "pass total_seqused_k"),
        (decode, usual, {"mask": masks.prefix_lm(integers([9], "cpu"))}, "no sparse mask"),
        (decode, usual, {"q": q.clone().requires_grad_()}, "no backward pass"),
    ]
    last = dist.get_rank() == dist.get_world_size() - 1
    for function, arguments, mistake, message in mistakes:
        with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
            function(**(arguments | mistake if last else arguments))
    with pytest.raises(ValueError, match="agree about the function"):
        (decode if last else attention)(q, k, v)
    matches_one_process("ring", True)


def run_rank(rank, ranks, folder):
    """Writes each case's traceback or the empty string, and what the case returned."""
    torch.set_num_threads(1)
    store = dist.FileStore(str(Path(folder, "store")), ranks)
    dist.init_process_group(
        "gloo", store=store, rank=rank, world_size=ranks, timeout=timedelta(seconds=60)
    )
    results = {}
    for name, run in CASES.items():
        torch.manual_seed(0)
        try:
            results[name] = "", run()
        except (Exception, pytest.fail.Exception):
            results[name] = traceback.format_exc(), None
        Path(folder, f"{rank}.json").write_text(json.dumps(results))
        dist.barrier()
    dist.destroy_process_group()
