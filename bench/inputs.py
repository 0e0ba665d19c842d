"""Inputs for a workload: dense where every sequence is alike, packed where not, or paged."""

from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from bench.narrow import quantised, widened
from bench.workloads import DTYPES, Workload

COLD_BYTES = 200_000_000  # Cycling through this much leaves nothing in a GPU's L2 cache.
MOST_SETS = 128  # Rows too small to reach that stay warm, for every contender alike.
FLOAT8_DESCALE = 1 / 16


@dataclass(frozen=True, eq=False)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_k: Tensor | None = None
    page_table: Tensor | None = None
    qv: Tensor | None = None
    descale: Tensor | None = None  # Of q, k and v alike.
    k_scale: Tensor | None = None
    v_scale: Tensor | None = None

    def sequence(self, workload: Workload, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """One sequence's real q, k and v in float64. A latent part is joined to q and k."""

        def rows(tensor: Tensor, lengths: tuple[int, ...]) -> Tensor:
            return widened(tensor.flatten(0, -3).narrow(0, sum(lengths[:index]), lengths[index]))

        def keys(tensor: Tensor, scale: Tensor | None = None) -> Tensor:
            if self.page_table is None:
                return rows(tensor, workload.key_lengths)
            length = workload.key_lengths[index]
            pages = self.page_table[index, : -(-length // tensor.shape[1])]
            # As bytes, because not every device can index float8.
            held = widened(tensor.view(torch.uint8)[pages].view(tensor.dtype))
            if scale is not None:
                held *= scale[pages][..., None]
            return held.flatten(0, 1)[:length]

        q = rows(self.q, workload.query_lengths)
        k, v = keys(self.k, self.k_scale), keys(self.v, self.v_scale)
        if self.qv is not None:
            q, k = torch.cat([q, rows(self.qv, workload.query_lengths)], -1), torch.cat([k, v], -1)
        if self.descale is not None:
            q, k, v = (x * FLOAT8_DESCALE for x in (q, k, v))
        return q, k, v


def sequence_starts(lengths: tuple[int, ...], device: str | torch.device) -> Tensor:
    return torch.tensor((0, *accumulate(lengths)), dtype=torch.int32, device=device)


def packed(workload: Workload, inputs: Inputs) -> Inputs:
    """The same sequences as a packed batch with no pages, for a workload with a plain cache."""
    device = inputs.q.device
    q, k, v = (x.flatten(0, -3) for x in (inputs.q, inputs.k, inputs.v))
    if inputs.page_table is not None:
        assert inputs.seqused_k is not None
        page = inputs.k.shape[1]
        rows = (inputs.page_table[..., None] * page + torch.arange(page, device=device)).flatten(1)
        used = rows[torch.arange(rows.shape[1], device=device) < inputs.seqused_k[:, None]]
        k, v = k[used], v[used]
    return Inputs(
        q, k, v, sequence_starts(workload.query_lengths, device),
        sequence_starts(workload.key_lengths, device),
    )  # fmt: skip


def _page_table(workload: Workload, page: int, generator: torch.Generator) -> tuple[Tensor, int]:
    """Shuffled pages for every sequence, and how many there are."""
    shared = workload.shared_prefix // page
    own = [-(-length // page) - shared for length in workload.key_lengths]
    pages, device = shared + sum(own), generator.device
    first_own = torch.tensor([0, *accumulate(own[:-1])], device=device)
    column = torch.arange(shared + max(own), device=device)
    place = torch.where(column < shared, column, column + first_own[:, None]).clamp(max=pages - 1)
    order = torch.randperm(pages, dtype=torch.int32, device=device, generator=generator)
    return order[place], pages


def random_inputs(workload: Workload, device: str, seed: int = 0) -> Inputs:
    generator = torch.Generator(device).manual_seed(seed)

    def normal(*shape: int) -> Tensor:
        values = torch.randn(shape, dtype=workload.out_dtype, device=device, generator=generator)
        return values.div_(FLOAT8_DESCALE).to(DTYPES["e4m3"]) if workload.float8 else values

    def rows(lengths: tuple[int, ...]) -> tuple[int, ...]:
        return (sum(lengths),) if workload.ragged else (len(lengths), lengths[0])

    def starts(lengths: tuple[int, ...]) -> Tensor | None:
        return sequence_starts(lengths, device) if workload.ragged else None

    query_rows = (*rows(workload.query_lengths), workload.heads)
    arrays = {"q": normal(*query_rows, workload.dim)}
    if workload.page is None:
        key_rows = (*rows(workload.key_lengths), workload.kv_heads)
    else:
        arrays["page_table"], pages = _page_table(workload, workload.page, generator)
        arrays["seqused_k"] = torch.tensor(workload.key_lengths, dtype=torch.int32, device=device)
        key_rows = (pages, workload.page, workload.kv_heads)

    if workload.latent:
        arrays["qv"] = normal(*query_rows, workload.dim_v)
        cache = normal(*key_rows, workload.dim_v + workload.dim)
        arrays["v"], arrays["k"] = cache[..., : workload.dim_v], cache[..., workload.dim_v :]
    else:
        arrays["k"], arrays["v"] = (
            normal(*key_rows, workload.dim),
            normal(*key_rows, workload.dim_v),
        )
    if workload.cache_dtype is not None:
        for name in "kv":
            arrays[name], arrays[f"{name}_scale"] = quantised(arrays[name], workload.cache_dtype)
    if workload.float8:
        shape = (len(workload.key_lengths), workload.kv_heads)
        arrays["descale"] = torch.full(shape, FLOAT8_DESCALE, device=device)
    return Inputs(
        **arrays,
        cu_seqlens_q=starts(workload.query_lengths),
        cu_seqlens_k=starts(workload.key_lengths) if workload.page is None else None,
    )


def cold_set_count(workload: Workload, device: str) -> int:
    return 1 if device == "cpu" else min(COLD_BYTES // workload.input_bytes + 1, MOST_SETS)


def input_sets(workload: Workload, device: str) -> list[Inputs]:
    count = cold_set_count(workload, device)
    return [random_inputs(workload, device, seed) for seed in range(count)]
