"""The operators that stand for `write_cache`, `append` and `merge` in a traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters.for_torch import FRAMEWORK
from onepass._adapters.torch_operator import filled
from onepass._cache import WRITTEN, Update


@torch.library.custom_op("onepass::write_cache", mutates_args=WRITTEN)
def traced_write_cache(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_descale: Tensor | None,
    v_descale: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None, slots: Tensor,
) -> None:  # fmt: skip
    update = (k, v, k_cache, v_cache, k_descale, v_descale, k_scale, v_scale)
    _native.write_cache(FRAMEWORK, update, slots)


@traced_write_cache.register_fake
def _no_shapes(*arguments: object) -> None:
    return None


@torch.library.custom_op("onepass::append", mutates_args=WRITTEN)
def _append(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, k_descale: Tensor | None,
    v_descale: Tensor | None, k_scale: Tensor | None, v_scale: Tensor | None,
    arrays: Sequence[Tensor | None], interleaved: bool, fixed_queries: bool, cp_world_size: int,
    cp_rank: int,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    update = (k, v, k_cache, v_cache, k_descale, v_descale, k_scale, v_scale)
    settings = (interleaved, fixed_queries, cp_world_size, cp_rank)
    seqused_k, turned = _native.append(FRAMEWORK, update, tuple(arrays), settings)
    # An operator's results are fixed in number, so an empty tensor stands for no queries.
    return seqused_k, k.new_empty(0) if turned is None else turned


@_append.register_fake
def _append_shapes(k: Tensor, *others: Any) -> tuple[Tensor, Tensor]:
    cache_seqlens, q, *_ = others[len(Update._fields) - 1]
    turned = k.new_empty(0) if q is None else q.new_empty(q.shape)
    return k.new_empty(cache_seqlens.shape, dtype=torch.int32), turned


def traced_append(
    update: Update, arrays: tuple[Any, ...], settings: tuple[Any, ...]
) -> tuple[Tensor, Tensor]:
    seqused_k, turned = _append(*update, list(arrays), *settings)
    return seqused_k, turned


@torch.library.custom_op("onepass::merge", mutates_args=())
def _merge(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _native.merge(FRAMEWORK, tuple(outs), tuple(lses), *_merge_shapes(outs, lses, dtype))


def _merge_shapes(
    outs: Sequence[Tensor], lses: Sequence[Tensor], dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape, dtype=dtype), lses[0].new_empty(lses[0].shape)


_merge.register_fake(_merge_shapes)


def traced_merge(
    outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], out: Tensor | None, lse: Tensor | None
) -> tuple[Tensor, Tensor]:
    dtype = outs[0].dtype if out is None else out.dtype
    new_out, new_lse = _merge(list(outs), list(lses), dtype)
    return filled("out", out, new_out), filled("lse", lse, new_lse)
