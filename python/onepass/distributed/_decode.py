"""Decode: every rank has the queries, and some of the cache."""

from typing import Any

import torch
from torch import Tensor

import onepass
from onepass._cache import MAX_MERGED_PARTS
from onepass._variants import Mask
from onepass.distributed._agreement import Group, agreement, rank_and_size, require_tensors
from onepass.distributed._sharding import gathered

_PARTS_IN_A_MERGE = MAX_MERGED_PARTS - 1  # One is the running result.
_NEED_POSITIONS = ("causal", "window", "chunk", "alibi_slopes")
_NOT_THE_CALLERS = ("cp_world_size", "cp_rank", "out", "return_lse")
_SAME_ON_EVERY_RANK = (
    *_NEED_POSITIONS, "align", "scale", "softcap", "sinks", "cu_seqlens_q", "seqused_q",
    "total_seqused_k",
)  # fmt: skip


def _local_options(options: dict[str, Any], rank: int, size: int) -> dict[str, Any]:
    for name in _NOT_THE_CALLERS:
        if name in options:
            raise TypeError(f"decode takes no {name}")
    if isinstance(options.get("mask"), Mask) or options.get("score_function") is not None:
        raise NotImplementedError(
            "decode takes no sparse mask or score_function, which would need each key's position: "
            "pass a boolean mask or a bias for this rank's keys"
        )
    if rank > 0:
        options = options | {"sinks": None}  # They must count once.
    if options.get("total_seqused_k") is not None:
        return options | {"cp_world_size": size, "cp_rank": rank}
    for name in _NEED_POSITIONS:
        if options.get(name) is not None and options[name] is not False:
            raise ValueError(
                f"{name} needs each key's position: interleave the keys and pass total_seqused_k"
            )
    return options


def decode(q: Tensor, k: Tensor, v: Tensor, *, group: Group = None, **options: Any) -> Tensor:
    """Attention over a KV cache that is sharded across ranks. Every rank gets the same result.

    Args:
        q: The same on every rank.
        k: This rank's part of the cache, in any layout and type that `onepass.attention` takes.
        v: Likewise.
        group: The ranks that share the cache, all of which must call. The default is all ranks.
        **options: Those of `onepass.attention`. Lengths and pages describe this rank's part. With
            `total_seqused_k`, key `j` of a sequence is on rank `j % ranks`. Without it the keys
            may be dealt in any way, and no option may depend on their positions.
    """
    rank, size = rank_and_size(group)
    with agreement("decode", group) as call:
        require_tensors(q=q, k=k, v=v)
        out, lse = onepass.attention(
            q, k, v, return_lse=True, **_local_options(options, rank, size)
        )
        if out.requires_grad:
            raise NotImplementedError("decode has no backward pass: call it under torch.no_grad()")
        call.terms |= {
            "q's shape": tuple(q.shape),
            "the KV heads": k.shape[-2],
            "v's head size": out.shape[-1],
            "the type": (out.dtype, q.device.type),
        }
        for name in _SAME_ON_EVERY_RANK:
            value = options.get(name)
            call.terms[name] = value.tolist() if isinstance(value, Tensor) else value

    outs, lses = gathered(out, group), gathered(lse, group)
    total, total_lse = torch.zeros_like(out, dtype=torch.float32), torch.full_like(lse, -torch.inf)
    for first in range(0, size, _PARTS_IN_A_MERGE):
        some = slice(first, first + _PARTS_IN_A_MERGE)
        onepass.merge([total, *outs[some]], [total_lse, *lses[some]], out=total, lse=total_lse)
    return total.to(outs[0].dtype)
