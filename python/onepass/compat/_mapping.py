"""What FlashAttention's interfaces have in common, in onepass's terms.

The functions of this package spell out their options, since merging dicts of them would add half
to the host's time for a call.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NoReturn

import torch
from torch import Tensor, is_grad_enabled

import onepass
from onepass._options import MAX_HEAD_SIZE_FOR_GRADIENTS

Keywords = dict[str, Any]
WindowSize = Sequence[int]


def window_of(window_size: WindowSize | None) -> Any:
    """Callers pass tuples, lists and even tensors."""
    return None if window_size is None else tuple(window_size)


_attention_under_no_grad = torch.no_grad()(onepass.attention)


def inference(*floats: Tensor | None) -> Callable[..., Any]:
    """`onepass.attention` outside autograd, where FlashAttention's calls over a cache are.

    `floats` are the call's tensors that could require grad. Looking is cheaper than `no_grad`.
    """
    if is_grad_enabled():
        for tensor in floats:
            if tensor is not None and tensor.requires_grad:
                return _attention_under_no_grad
    return onepass.attention


class _ForwardOnly(torch.autograd.Function):
    """As in FlashAttention, a call that has no gradients fails only if they are asked for."""

    @staticmethod
    def forward(context: Any, call: Callable[..., Any], *tensors: Tensor) -> Any:
        return call(*tensors)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> NoReturn:
        raise NotImplementedError(
            f"a call with pages, qv, float8 or a head size above {MAX_HEAD_SIZE_FOR_GRADIENTS} "
            "has no gradients"
        )


def forward_only(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
    apply: Callable[..., Any] = _ForwardOnly.apply
    return apply(partial(onepass.attention, **options), q, k, v)


def descales(
    q: Tensor, k: Tensor, for_q: Tensor | None, for_k: Tensor | None, for_v: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Descales describe float8 tensors alone, but servers pass them with every type."""
    if k.element_size() > 1:
        return None, None, None
    return for_q if q.element_size() == 1 else None, for_k, for_v


def key_lengths(
    cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, block_table: Tensor | None
) -> tuple[Tensor | None, Tensor | None]:
    """The first two, as onepass takes them. Over pages, `cu_seqlens_k` gives only the lengths."""
    if block_table is None or cu_seqlens_k is None:
        return cu_seqlens_k, seqused_k
    return None, cu_seqlens_k.diff() if seqused_k is None else seqused_k


def version_2_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


def cache_in_use(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None,
    cache_seqlens: int | Tensor | None, cache_batch_idx: Tensor | None, page_table: Tensor | None,
    cu_seqlens_q: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """The caches less any spare entries, and their lengths as a tensor."""
    is_in_order = page_table is None and cache_batch_idx is None
    if not is_in_order and isinstance(cache_seqlens, Tensor):
        return k_cache, v_cache, cache_seqlens
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    if not isinstance(cache_seqlens, Tensor):
        capacity = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
        length = capacity if cache_seqlens is None else cache_seqlens
        new = k.shape[1] if k is not None and k.ndim == 4 else 0
        if not 0 <= length <= capacity - new:  # Once it is on a GPU, it can only be clamped.
            raise ValueError(
                f"cache_seqlens ({length}) must be at least 0 and leave room for {new} new tokens "
                f"in the cache's {capacity}"
            )
        cache_seqlens = torch.full((batch,), length, dtype=torch.int32, device=q.device)
    if is_in_order and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    return k_cache, v_cache, cache_seqlens


def appends(
    k: Tensor | None, v: Tensor | None, cache_seqlens: object, rotary_cos: Tensor | None,
    rotary_sin: Tensor | None,
) -> bool:  # fmt: skip
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where to store them")
    if k is None and not (rotary_cos is None and rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin need new k and v")
    return k is not None


def append(
    q: Tensor, k: Any, v: Any, k_cache: Tensor, v_cache: Tensor, cache_seqlens: Tensor,
    cos: Any, sin: Any, has_positions: bool, window_size: WindowSize | None, **options: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """`onepass.append`. A query turns by its own position only under a mask that has positions."""
    if is_grad_enabled():
        arguments = q, k, v, k_cache, v_cache, cache_seqlens, cos, sin, has_positions, window_size
        with torch.no_grad():
            return append(*arguments, **options)
    to_turn = q
    if k.dtype == torch.float8_e4m3fn:  # Already divided. `onepass.append` takes only wider types.
        k, v = k.bfloat16(), v.bfloat16()
        options |= {"k_descale": None, "v_descale": None}
        if cos is not None and sin is not None:
            to_turn = q.bfloat16()
            cos, sin = cos.float(), sin.float()
    has_positions = has_positions or (window_size is not None and max(window_size) >= 0)
    seqused_k, turned = onepass.append(
        k, v, k_cache, v_cache, cache_seqlens, q=to_turn, rotary_cos=cos, rotary_sin=sin,
        rotary_fixed_queries=not has_positions, **options,
    )  # fmt: skip
    return seqused_k, turned if to_turn is q else turned.to(q.dtype)
