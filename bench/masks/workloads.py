"""The masked workloads, and each one's mask in the forms that the contenders take."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch import Tensor

from bench.backward import BackwardWorkload
from bench.workloads import Workload
from onepass import masks

DOCUMENTS = (3000, 500, 6100, 1200, 84, 5500)  # They shrink and grow with the tokens.
BLOCKS_KEPT = 0.134

Sees = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


@dataclass(frozen=True)
class MaskWorkload(Workload):
    kind: str = ""  # A key of `_VARIANTS`.
    peer: str | None = None
    prepared: bool = False  # Whether the tiles are made outside the timed region.
    density: float = 1  # The share of all pairs of query and key that is visible.

    @property
    def shape(self) -> tuple[int, int, int]:
        """The batch, queries and keys."""
        return len(self.query_lengths), self.query_lengths[0], self.key_lengths[0]

    @property
    def flops(self) -> int:
        batch, queries, keys = self.shape
        return int(2 * self.density * batch * queries * keys * self.heads * (self.dim + self.dim_v))


class BackwardMaskWorkload(BackwardWorkload, MaskWorkload):
    pass


@dataclass(frozen=True)
class Variant:
    options: dict[str, Any] = field(default_factory=dict)  # Of `onepass.attention`.
    # FlexAttention's `mask_mod`, of the sequence, head, query and key. It includes `causal`.
    sees: Sees = lambda sequence, head, query, key: key >= 0
    attn_mask: Tensor | None = None  # SDPA's.


def _document_ids(tokens: int, device: str) -> Tensor:
    ends = torch.tensor(DOCUMENTS, device=device).cumsum(0) * tokens // sum(DOCUMENTS)
    return torch.bucketize(torch.arange(tokens, device=device), ends, right=True, out_int32=True)


def _documents(workload: MaskWorkload, device: str) -> Variant:
    ids = _document_ids(workload.shape[2], device)
    options = {"mask": masks.documents(ids), "causal": True}
    return Variant(options, lambda _, __, query, key: (ids[query] == ids[key]) & (key <= query))


def _intervals(workload: MaskWorkload, device: str) -> Variant:
    """The same documents: a key is hidden from the end of its own."""
    ids = _document_ids(workload.shape[2], device)
    ends = torch.searchsorted(ids, ids, right=True, out_int32=True)
    options = {"mask": masks.intervals(ends), "causal": True}
    return Variant(options, lambda _, __, query, key: (query < ends[key]) & (key <= query))


def _prefix(workload: MaskWorkload, device: str) -> Variant:
    length = workload.shape[2] // 4
    mask = masks.prefix_lm(torch.tensor([length], device=device))
    return Variant({"mask": mask}, lambda _, __, query, key: (key < length) | (key <= query))


def _blocks(size: int) -> Callable[[MaskWorkload, str], Variant]:
    def variant(workload: MaskWorkload, device: str) -> Variant:
        count = -(-workload.shape[2] // size)
        # The diagonal is among the kept blocks, so that every query sees a key.
        order = torch.rand(count, count, device=device).fill_diagonal_(0)
        keep = order <= order.quantile(BLOCKS_KEPT)
        options = {"mask": masks.blocks(keep, size)}
        return Variant(options, lambda _, __, query, key: keep[query // size, key // size])

    return variant


def _tree(workload: MaskWorkload, device: str) -> Variant:
    _, nodes, keys = workload.shape
    parents = [(node - 1) // 3 for node in range(nodes)]
    seen = (torch.arange(keys, device=device) < keys - nodes).repeat(nodes, 1)
    for node, parent in enumerate(parents):
        seen[node] |= seen[max(parent, 0)].clone()
        seen[node, keys - nodes + node] = True
    mask = masks.tree(torch.tensor(parents, device=device))
    return Variant({"mask": mask}, lambda _, __, query, key: seen[query, key])


def _bias(workload: MaskWorkload, device: str) -> Variant:
    shape = (1, workload.heads, *workload.shape[1:])
    bias = torch.randn(shape, dtype=workload.out_dtype, device=device)
    return Variant({"bias": bias}, attn_mask=bias)


def _boolean(workload: MaskWorkload, device: str) -> Variant:
    keep = torch.rand(workload.shape, device=device)[:, None] < 0.7
    return Variant({"mask": keep}, lambda entry, _, query, key: keep[entry, 0, query, key], keep)


def _dropout(workload: MaskWorkload, device: str) -> Variant:
    return Variant({"dropout": 0.1, "causal": True}, lambda _, __, query, key: key <= query)


_VARIANTS = {
    "documents": _documents,
    "intervals": _intervals,
    "prefix": _prefix,
    "blocks": _blocks(128),
    "blocks64": _blocks(64),
    "tree": _tree,
    "bias": _bias,
    "boolean": _boolean,
    "dropout": _dropout,
}


def variant_of(workload: Workload, device: torch.device | str) -> Variant:
    """Both passes and every contender get the same one."""
    assert isinstance(workload, MaskWorkload)
    fields = {**vars(workload), "density": 1}
    return _made(MaskWorkload(**fields), torch.device(device).type)


@cache
def _made(workload: MaskWorkload, device: str) -> Variant:
    torch.manual_seed(0)
    return _VARIANTS[workload.kind](workload, device)


def standard(shrink: int = 1) -> list[MaskWorkload]:
    def row(
        name: str, group: str, peer: str | None, batch: int, keys: int, *, queries: int = 0,
        heads: int = 16, kv_heads: int = 16, dim: int = 128, prepared: bool = False,
    ) -> MaskWorkload:  # fmt: skip
        keys = max(keys // shrink, queries, 1)
        lengths = (queries or keys,) * batch, (keys,) * batch
        return MaskWorkload(
            name, group, *lengths, heads, kv_heads, dim, dim, backward=not queries,
            kind=name.partition("-")[0], peer=peer, prepared=prepared or peer != "cudnn",
        )  # fmt: skip

    return [
        *(row(name, "sparse", "flex", 1, 16384) for name in ("documents", "prefix", "blocks")),
        *(row(name, "dense", "cudnn", 2, 4096) for name in ("bias", "boolean", "dropout")),
        row("intervals", "other", None, 1, 16384),
        row("boolean-prepared", "other", "cudnn", 2, 4096, prepared=True),
        row("documents-d64", "other", "flex", 1, 16384, dim=64),
        row("documents-gqa-odd", "other", "flex", 2, 7001, heads=32, kv_heads=8),
        row("blocks64", "other", "flex", 1, 8192),
        row("tree", "other", "flex", 16, 4096, queries=32, heads=32, kv_heads=8),
        row("bias-d64-odd", "other", "cudnn", 8, 1500, dim=64),
    ]
