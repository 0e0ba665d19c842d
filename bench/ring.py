"""Times one rank of a causal ring beside the unsharded call, on one device: `python -m bench.ring`.

The rank's kernels and merges are the product's. Every shard is already on the device, so the time
has no transfers in it.
"""

import argparse
from collections.abc import Sequence

import torch
from torch import Tensor

import onepass
from bench import timing
from bench.contenders import Call
from bench.devices import add_device_option
from bench.inputs import Inputs
from bench.reference import Expected, plain_attention
from onepass.distributed import _ring
from onepass.distributed._zigzag import Zigzag

CHECKED_ROWS = 16


def one_rank(whole: Inputs, layout: Zigzag, rank: int, sm_margin: int) -> Call:
    device = whole.q.device
    steps = _ring.schedule(layout, rank, device, {"causal": True, "sm_margin": sm_margin})

    def held(x: Tensor, holder: int) -> Tensor:
        return x[0, layout.positions(holder).to(device)]

    q = held(whole.q, rank)
    visits = [(held(whole.k, step.source), held(whole.v, step.source)) for step in steps]
    return lambda _: _ring.forward(q, visits, steps)[0]


def fault(out: Tensor, whole: Inputs, positions: Tensor) -> str | None:
    """The accuracy rule, on rows spread over a shard, in the first KV head's group."""
    rows = torch.linspace(0, len(positions) - 1, CHECKED_ROWS).long()
    group = whole.q.shape[2] // whole.k.shape[2]
    q, k, v = whole.q[0, :, :group], whole.k[0, :, :1], whole.v[0, :, :1]
    exact, plain = (
        plain_attention(
            q.to(dtype), k.to(dtype), v.to(dtype), rows=positions[rows].to(q.device), causal=True
        )[0]
        for dtype in (torch.float64, q.dtype)
    )
    return Expected.of(exact, plain).fault(out[rows, :group])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.ring", description=__doc__)
    add_device_option(parser, cpu_sizes="--tokens 2048")
    sizes = {"tokens": 256 * 1024, "ranks": 8, "heads": 32, "kv-heads": 8, "dim": 128, "rounds": 3}
    for name, default in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"default: {default}")
    parser.add_argument("--rank", type=int, help="the one to time; default: the middle one")
    parser.add_argument(
        "--sm-margin", type=int, default=_ring.SM_MARGIN, help="default: %(default)s"
    )
    given = parser.parse_args(arguments)
    for name in sizes:
        if getattr(given, name.replace("-", "_")) < 1:
            parser.error(f"--{name} must be at least 1")
    rank = given.ranks // 2 if given.rank is None else given.rank
    if not 0 <= rank < given.ranks <= given.tokens:
        parser.error("0 <= --rank < --ranks <= --tokens must hold")
    if given.heads % given.kv_heads:
        parser.error("--kv-heads must divide --heads")

    torch.manual_seed(0)
    q, k, v = (
        torch.randn(1, given.tokens, heads, given.dim, dtype=torch.bfloat16, device=given.device)
        for heads in (given.heads, given.kv_heads, given.kv_heads)
    )
    whole, layout = Inputs(q, k, v), Zigzag.of([0, given.tokens], given.ranks)
    sharded = one_rank(whole, layout, rank, given.sm_margin)
    if problem := fault(sharded(whole), whole, layout.positions(rank)):
        raise SystemExit(problem)
    entries = {
        "unsharded": timing.Entry(lambda x: onepass.attention(x.q, x.k, x.v, causal=True), [whole]),
        f"rank {rank} of {given.ranks}": timing.Entry(sharded, [whole]),
    }
    times = timing.race(entries, given.rounds)
    for name, microseconds in times.items():
        print(f"{name}: {microseconds / 1e3:.3f} ms")
    unsharded, ours = times.values()
    print(f"the rank's time over an even share: {ours * given.ranks / unsharded:.3f}")


if __name__ == "__main__":
    main()
