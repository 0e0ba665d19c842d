"""One attention layer shaped like Llama-3-8B's, on the best device here: checked, then timed."""

import statistics
import sys
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import numpy as np
from ml_dtypes import bfloat16
from numpy.typing import NDArray

import onepass

TOKENS, HEADS, KV_HEADS, HEAD_DIM = 4096, 32, 8, 128

Array = NDArray[Any]


def on_cpu(q: Array, k: Array, v: Array) -> tuple[Array, float]:
    out = onepass.attention(q, k, v, causal=True)
    return out, median_seconds(lambda: onepass.attention(q, k, v, causal=True))


def on_gpu(index: int, *arrays: Array) -> tuple[Array, float]:
    import torch

    q, k, v = (torch.from_numpy(x.astype(np.float32)).bfloat16().cuda(index) for x in arrays)
    out = onepass.attention(q, k, v, causal=True).float().cpu().numpy()

    def all_layers() -> None:
        for _ in range(32):
            onepass.attention(q, k, v, causal=True)
        torch.cuda.synchronize(index)

    return out, median_seconds(all_layers) / 32


def median_seconds(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def plain_attention(q: Array, k: Array, v: Array, rows: Array, dtype: type) -> Array:
    """These rows of causal attention, with the result of every step rounded to `dtype`."""

    def rounded(x: Array) -> Array:
        return x.astype(dtype).astype(np.float64)

    grouped = rounded(q[0, rows]).reshape(len(rows), KV_HEADS, -1, HEAD_DIM)
    scores = rounded(np.einsum("ihgd,jhd->ihgj", grouped, rounded(k[0]), optimize=True))
    visible = np.arange(TOKENS) <= rows.reshape(-1, 1, 1, 1)
    scores = np.where(visible, rounded(scores / np.sqrt(HEAD_DIM)), -np.inf)
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    weights = rounded(weights / weights.sum(axis=-1, keepdims=True))
    out = np.einsum("ihgj,jhd->ihgd", weights, rounded(v[0]), optimize=True)
    return rounded(out).reshape(len(rows), HEADS, HEAD_DIM)


def why_not_cuda(unavailable: str) -> str:
    if unavailable or find_spec("torch") is None:
        return unavailable or "PyTorch, which holds the arrays on a GPU, is not installed"
    import torch

    return "" if torch.cuda.is_available() else "PyTorch sees no GPU"


def main() -> int:
    random = np.random.default_rng(0)
    q, k, v = (
        random.standard_normal((1, TOKENS, heads, HEAD_DIM), np.float32).astype(bfloat16)
        for heads in (HEADS, KV_HEADS, KV_HEADS)
    )
    print(f"layer:  {TOKENS} tokens, {HEADS}/{KV_HEADS} heads of {HEAD_DIM}, causal, bfloat16")

    backends = {backend.name: backend for backend in onepass.backends()}
    if reason := why_not_cuda(backends["cuda"].unavailable):
        print(f"no GPU: {reason}")
        device = backends["cpu"].devices[0]
        out, seconds = on_cpu(q, k, v)
    else:
        device = next(gpu for gpu in backends["cuda"].devices if not gpu.unavailable)
        out, seconds = on_gpu(device.index, q, k, v)
    print(f"device: {device.name} ({device.architecture})")

    rows = np.linspace(0, TOKENS - 1, 64).astype(int)
    exact = plain_attention(q, k, v, rows, np.float64)
    error = np.abs(out[0, rows].astype(np.float64) - exact).max()
    plain_error = np.abs(plain_attention(q, k, v, rows, bfloat16) - exact).max()
    accurate = error <= 2 * plain_error
    print(
        f"error:  {error:.2e} against float64 on {len(rows)} rows, where plain bfloat16 attention"
        f" has {plain_error:.2e}: {'passed' if accurate else 'FAILED'}"
    )
    flops = 4 * HEADS * HEAD_DIM * TOKENS * (TOKENS + 1) // 2
    print(f"speed:  {1e3 * seconds:.3f} ms, {flops / seconds / 1e12:.3g} TFLOPS")
    return 0 if accurate else 1


if __name__ == "__main__":
    sys.exit(main())
