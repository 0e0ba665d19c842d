"""Inputs for a workload: dense where every sequence is alike, and packed where not."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from bench.workloads import DTYPES, Workload

COLD_BYTES = 200_000_000  # Cycling through this much leaves nothing in a GPU's L2 cache.


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None


def random_inputs(workload: Workload, device: str, seed: int = 0) -> Inputs:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(lengths: tuple[int, ...], heads: int, dim: int) -> Tensor:
        rows = (sum(lengths),) if workload.ragged else (len(lengths), lengths[0])
        dtype = DTYPES[workload.dtype]
        return torch.randn(*rows, heads, dim, dtype=dtype, device=device, generator=generator)

    def starts(lengths: tuple[int, ...]) -> Tensor | None:
        if not workload.ragged:
            return None
        return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    return Inputs(
        q=normal(workload.query_lengths, workload.heads, workload.dim),
        k=normal(workload.key_lengths, workload.kv_heads, workload.dim),
        v=normal(workload.key_lengths, workload.kv_heads, workload.dim_v),
        cu_seqlens_q=starts(workload.query_lengths),
        cu_seqlens_k=starts(workload.key_lengths),
    )


def cold_set_count(workload: Workload, device: str) -> int:
    return 1 if device == "cpu" else COLD_BYTES // workload.input_bytes + 1


def input_sets(workload: Workload, device: str) -> list[Inputs]:
    count = cold_set_count(workload, device)
    return [random_inputs(workload, device, seed) for seed in range(count)]
