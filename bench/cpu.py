"""The CPU back end beside PyTorch's attention and a native build of ggml. See docs/cpu.md."""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch.nn.functional import scaled_dot_product_attention

import onepass
from bench.ggml import Ggml, Layers
from bench.reference import visible_keys

Run = Callable[[], torch.Tensor]

FLOATS = ("bfloat16", "float16", "float32")
TYPES = {"prefill": FLOATS, "training": FLOATS, "decode": (*FLOATS, "q8_0", "q4_0")}
BYTES = {"bfloat16": 2, "float16": 2, "float32": 4, "q8_0": 34 / 32, "q4_0": 18 / 32}
COLD_BYTES = 128 << 20  # Decoding takes turns among caches of this size in all.
BURST_SECONDS = 0.03


@dataclass(frozen=True)
class Row:
    """Long rows have fewer heads and one unmasked chunk of queries, to keep a run to minutes."""

    phase: str
    dtype: str
    keys: int
    dim: int

    @property
    def queries(self) -> int:
        if self.phase == "decode":
            return 1
        return self.keys if self.keys <= 2048 else 1024

    @property
    def causal(self) -> bool:
        return self.queries == self.keys

    @property
    def heads(self) -> tuple[int, int]:
        if self.queries <= 512:
            return 32, 8
        return (8, 2) if self.causal else (4, 2)

    @property
    def cache_bytes(self) -> float:
        return 2 * self.keys * self.heads[1] * self.dim * BYTES[self.dtype]

    @property
    def copies(self) -> int:
        return max(1, int(COLD_BYTES / self.cache_bytes)) if self.phase == "decode" else 1

    @property
    def flops(self) -> float:
        scores = self.queries * (self.keys + 1) / 2 if self.causal else self.queries * self.keys
        return (14 if self.phase == "training" else 4) * scores * self.heads[0] * self.dim


def run_of(row: Row, attend: Callable[..., torch.Tensor], qkv: list[torch.Tensor]) -> Run:
    q, k, v = qkv
    if row.phase == "training":
        leaves = [tensor.detach().requires_grad_() for tensor in qkv]

        def train() -> torch.Tensor:
            out = attend(*leaves)
            torch.autograd.grad(out, leaves, out.detach())
            return out.detach()

        return train
    caches = [(k.clone(), v.clone()) for _ in range(row.copies)]
    return lambda: [attend(q, *cache) for cache in caches][-1]


def contenders(row: Row, ggml: Ggml | None) -> dict[str, Run]:
    """Each has the layout that suits it, and gives (tokens, heads, dim) in some shape."""
    heads, kv_heads = row.heads
    shapes = [(row.queries, heads), (row.keys, kv_heads), (row.keys, kv_heads)]
    qkv = [torch.randn(*shape, row.dim) for shape in shapes]
    runs: dict[str, Run] = {}
    if row.dtype in FLOATS:
        q, k, v = (tensor[None].to(getattr(torch, row.dtype)) for tensor in qkv)
        runs["onepass"] = run_of(
            row, lambda *x: onepass.attention(*x, causal=row.causal), [q, k, v]
        )
        q, k, v = (tensor.transpose(1, 2).contiguous() for tensor in (q, k, v))
        decodes = row.phase == "decode"

        def pytorch(*x: torch.Tensor) -> torch.Tensor:
            q, k, v = x
            out = scaled_dot_product_attention(
                q, k, v, is_causal=row.causal, enable_gqa=not decodes
            )
            return out if decodes else out.transpose(1, 2)

        # It decodes several times faster with a group's heads as the rows of one head.
        runs["pytorch"] = run_of(
            row, pytorch, [q.view(1, kv_heads, -1, row.dim) if decodes else q, k, v]
        )
    if ggml is not None and row.phase != "training":
        visible = visible_keys(torch.arange(row.queries), row.keys, row.causal, window=None)
        layers = Layers(ggml, qkv, row.dtype, visible, row.copies)
        runs["ggml"] = layers.on(ggml.stock)
        runs["plug-in" if "onepass" in runs else "onepass"] = layers.on(ggml.served)
    return runs


def best_seconds(runs: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """The entries take turns. Other work on the machine only adds time, so the least counts."""
    best = dict.fromkeys(runs, float("inf"))
    for _, (name, run) in itertools.product(range(rounds), runs.items()):
        ended = first = time.perf_counter()
        while ended - first < BURST_SECONDS:
            began = time.perf_counter()
            run()
            ended = time.perf_counter()
            best[name] = min(best[name], ended - began)
    return best


def measure(row: Row, ggml: Ggml | None, rounds: int) -> dict[str, float]:
    runs = contenders(row, ggml)
    ours = runs["onepass"]().float().flatten().clone()
    for name, run in runs.items():
        error = (run().float().flatten() - ours).norm() / ours.norm()
        if not error < 0.05:
            raise RuntimeError(f"{name} and onepass differ by {error:.1e} on {row}")
    return {name: each / row.copies for name, each in best_seconds(dict(runs), rounds).items()}


def compare(rows: list[Row], ggml: Ggml | None, rounds: int) -> None:
    for (phase, dtype), group in itertools.groupby(rows, lambda row: (row.phase, row.dtype)):
        ratios, in_ggml = [], []
        for row in group:
            seconds = measure(row, ggml, rounds)
            ours = seconds["onepass"]
            ratios.append(min(seconds.get(peer, np.inf) for peer in ("pytorch", "ggml")) / ours)
            if "plug-in" in seconds:
                in_ggml.append(seconds["ggml"] / seconds["plug-in"])
            work, unit = (row.cache_bytes, "GB/s") if phase == "decode" else (row.flops, "GFLOPS")
            times = ", ".join(f"{name} {each * 1e3:.3f} ms" for name, each in seconds.items())
            print(
                f"  {row.queries} x {row.keys}, head {row.dim}: {ratios[-1]:.2f}x,",
                f"{work / ours / 1e9:.0f} {unit} ({times})",
                flush=True,
            )
        mean = statistics.geometric_mean
        plugin = f"; the plug-in is {mean(in_ggml):.2f}x ggml" if in_ggml else ""
        print(f"{phase} {dtype}: {mean(ratios):.2f}x, worst {min(ratios):.2f}x{plugin}", flush=True)


def limits(threads: int, rounds: int) -> None:
    floats = torch.ones(COLD_BYTES // 2)
    seconds = best_seconds({"sum": floats.sum}, rounds)["sum"]
    print(f"memory: {floats.nbytes / seconds / 1e9:.0f} GB/s")

    token = torch.randn(1, 1, 8, 64)
    for name, x in (("PyTorch", token), ("NumPy", token.numpy())):

        def calls(x: object = x) -> object:
            return [onepass.attention(x, x, x) for _ in range(100)]

        print(f"one token from {name}: {best_seconds({name: calls}, rounds)[name] * 1e4:.1f} us")

    for dtype in FLOATS:
        q, k = (torch.randn(1, 4096, heads, 128).to(getattr(torch, dtype)) for heads in (32, 8))

        def prefill(count: int, q: torch.Tensor = q, k: torch.Tensor = k) -> object:
            torch.set_num_threads(count)
            return onepass.attention(q, k, k, causal=True)

        times = best_seconds({"one": lambda: prefill(1), "all": lambda: prefill(threads)}, rounds)
        print(f"{dtype} on {threads} threads: {times['one'] / times['all']:.1f}x one thread")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    phases = [*TYPES, "limits"]
    parser.add_argument("--phases", nargs="+", choices=phases, default=phases)
    parser.add_argument("--dtypes", nargs="+", choices=list(BYTES), default=list(BYTES))
    parser.add_argument("--keys", nargs="+", type=int, default=[128, 512, 2048, 8192, 32768])
    parser.add_argument("--dims", nargs="+", type=int, default=[64, 128, 256])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--ggml", nargs=2, type=Path, metavar=("LIBGGML", "PLUGIN"))
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    ggml = Ggml(options.ggml[0], options.ggml[1], options.threads) if options.ggml else None
    cpu = next(backend for backend in onepass.backends() if backend.name == "cpu")
    print(f"{cpu.devices[0].architecture}, {options.threads} threads, PyTorch {torch.__version__}")
    rows = [
        Row(phase, dtype, keys, dim)
        for phase in options.phases
        for dtype in TYPES.get(phase, ())
        if dtype in options.dtypes and (dtype in FLOATS or ggml is not None)
        for keys, dim in itertools.product(options.keys, options.dims)
    ]
    compare(rows, ggml, options.rounds)
    if "limits" in options.phases:
        limits(options.threads, options.rounds)


if __name__ == "__main__":
    main()
