"""What a call costs beside its kernel: the host's time, a plan, and the first compilation."""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import cycle
from pathlib import Path

import torch
from torch.nn.functional import scaled_dot_product_attention

import onepass
from bench.contenders import OURS, our_plan
from bench.inputs import random_inputs
from bench.timing import plan_microseconds
from bench.workloads import Workload

CALLS = 200  # Few enough that CUDA's launch queue never fills and makes the host wait.
ROUNDS = 15
PLANNED_SEQUENCES = 256
PLANNED_KEYS = 5120


def _small_inputs(device: str) -> list[torch.Tensor]:
    # The CPU does the work inside the call, so there it gets none.
    tokens = 128 if device == "cuda" else 0
    return [torch.randn(1, tokens, 8, 128, dtype=torch.bfloat16, device=device) for _ in "qkv"]


def host_race(calls: dict[str, Callable[[], object]], device: str) -> dict[str, float]:
    """The host's median microseconds for each call, from rounds in which they take turns."""

    def seconds(call: Callable[[], object]) -> float:
        if device == "cuda":
            torch.cuda.synchronize()
        began = time.perf_counter()
        for _ in range(CALLS):
            call()
        return time.perf_counter() - began

    rounds = [{name: seconds(call) for name, call in calls.items()} for _ in range(ROUNDS)]
    return {name: 1e6 * statistics.median(x[name] for x in rounds) / CALLS for name in calls}


def host_microseconds(device: str) -> dict[str, float]:
    """The host's time for one eager call that allocates its result."""
    sets = [_small_inputs(device) for _ in range(CALLS)]
    tokens_first = cycle(sets)
    heads_first = cycle(
        [(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)) for q, k, v in sets]
    )
    queries, keys = (1, 4096) if device == "cuda" else (0, 16)
    decode = Workload("decode", "host", (queries,), (keys,), 32, 8, 128, 128, page=16)
    step = random_inputs(decode, device)
    plan = our_plan(decode)(step)

    return host_race(
        {
            OURS: lambda: onepass.attention(*next(tokens_first), causal=True),
            "paged decode": lambda: onepass.attention(
                step.q, step.k, step.v, causal=True, seqused_k=step.seqused_k,
                page_table=step.page_table, plan=plan,
            ),
            "sdpa": lambda: scaled_dot_product_attention(*next(heads_first), is_causal=True),
        },
        device,
    )  # fmt: skip


def large_plan_microseconds(device: str) -> dict[str, float]:
    """The time to plan a large decode batch, with and without a prompt in common."""
    times = {}
    queries, keys = (1,) * PLANNED_SEQUENCES, (PLANNED_KEYS,) * PLANNED_SEQUENCES
    for name, shared in (("no shared prefix", 0), ("a shared prefix", 4096)):
        batch = Workload(name, "plan", queries, keys, 4, 1, 8, 8, page=16, shared_prefix=shared)
        times[name] = plan_microseconds(our_plan(batch), random_inputs(batch, device))
    return times


def first_call_seconds() -> dict[str, float]:
    """The first CUDA call of a new process: with an empty disk cache, then with a filled one."""
    with tempfile.TemporaryDirectory() as cache:
        return {
            state: float(
                subprocess.check_output(
                    [sys.executable, "-m", __name__],
                    cwd=Path(__file__).parent.parent,
                    # NVRTC may keep a cache of its own, which would hide the compilation.
                    env={**os.environ, "ONEPASS_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"},
                )
            )
            for state in ("new_kernel", "disk_cache")
        }


def _time_first_call() -> float:
    q, k, v = _small_inputs("cuda")
    torch.cuda.synchronize()
    began = time.perf_counter()
    onepass.attention(q, k, v, causal=True)
    torch.cuda.synchronize()
    return time.perf_counter() - began


if __name__ == "__main__":
    print(_time_first_call())
