"""FlashAttention-3's `flash_attn_interface` module.

`num_splits`, `pack_gqa`, `scheduler_metadata`, `max_seqlen_k` and `deterministic` have nothing to
do here: onepass plans its own work, and is always deterministic.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import onepass
from onepass._cache import MAX_MERGED_PARTS
from onepass._options import MAX_HEAD_SIZE_FOR_GRADIENTS
from onepass.compat._mapping import (
    WindowSize,
    append,
    appends,
    cache_in_use,
    descales,
    forward_only,
    inference,
    window_of,
)


def _attention_for(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None) -> Callable[..., Any]:
    if (q.requires_grad or k.requires_grad or v.requires_grad) and (
        qv is not None
        or k.element_size() == 1
        or max(q.shape[-1], v.shape[-1]) > MAX_HEAD_SIZE_FOR_GRADIENTS
    ):
        return forward_only
    return onepass.attention


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, softmax_scale: float | None = None, causal: bool = False,
    qv: Tensor | None = None, q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    q_descale, k_descale, v_descale = descales(q, k, q_descale, k_descale, v_descale)
    return _attention_for(q, k, v, qv)(
        q, k, v, qv=qv, return_lse=return_attn_probs,
        scale=softmax_scale, causal=bool(causal), window=window_of(window_size),
        chunk=attention_chunk, softcap=softcap, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, sm_margin=sm_margin,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, seqused_q: Tensor | None = None, seqused_k: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, qv: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, num_splits: int = 1, pack_gqa: bool | None = None,
    deterministic: bool = False, sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    q_descale, k_descale, v_descale = descales(q, k, q_descale, k_descale, v_descale)
    return _attention_for(q, k, v, qv)(
        q, k, v, qv=qv, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q,
        seqused_k=seqused_k, max_seqlen_q=max_seqlen_q, return_lse=return_attn_probs,
        scale=softmax_scale, causal=bool(causal), window=window_of(window_size),
        chunk=attention_chunk, softcap=softcap, q_descale=q_descale, k_descale=k_descale,
        v_descale=v_descale, sm_margin=sm_margin,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor, softmax_scale: float | None = None, causal: bool = False,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, window_size: WindowSize = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, deterministic: bool = False, num_heads_q: int | None = None,
    sm_margin: int = 0, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    if qkv.ndim == 5:
        q, k, v = qkv.unbind(2)
    elif num_heads_q is None:
        raise ValueError("num_heads_q is needed unless qkv is (batch, tokens, 3, heads, dim)")
    else:
        q, (k, v) = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:].chunk(2, dim=2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, sm_margin=sm_margin, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None, cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None,
    v_descale: Tensor | None = None, softmax_scale: float | None = None, causal: bool = False,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, softcap: float = 0.0,
    rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    q_descale, k_descale, v_descale = descales(q, k_cache, q_descale, k_descale, v_descale)
    has_new_keys = appends(k, v, cache_seqlens, rotary_cos, rotary_sin)
    k_cache, v_cache, seqused_k = cache_in_use(
        q, k_cache, v_cache, k, cache_seqlens, cache_batch_idx, page_table, cu_seqlens_q
    )
    if has_new_keys:
        turns = rotary_cos is not None
        seqused_k, q = append(
            q, k, v, k_cache, v_cache, seqused_k, rotary_cos, rotary_sin,
            causal or attention_chunk > 0, window_size, rotary_interleaved=rotary_interleaved,
            rotary_positions=rotary_seqlens if turns else None, cu_seqlens=cu_seqlens_k_new,
            cu_seqlens_q=cu_seqlens_q if turns else None, page_table=page_table,
            batch_indices=cache_batch_idx, k_descale=k_descale, v_descale=v_descale,
        )  # fmt: skip
    result = inference(q, k_cache, v_cache, qv, q_descale, k_descale, v_descale)(
        q, k_cache, v_cache, qv=qv, cu_seqlens_q=cu_seqlens_q, seqused_k=seqused_k,
        page_table=page_table, batch_indices=cache_batch_idx, left_padding=cache_leftpad,
        max_seqlen_q=max_seqlen_q, return_lse=return_softmax_lse, scale=softmax_scale,
        causal=bool(causal), window=window_of(window_size), chunk=attention_chunk, softcap=softcap,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, sm_margin=sm_margin,
    )  # fmt: skip
    if not return_softmax_lse:
        return result
    out, lse = result
    return out, lse, lse.new_empty(0), lse.new_empty(0)  # The buffers of a call with no splits.


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    """Merges along the first axis. Here alone, an LSE is (batch, tokens, heads)."""
    outs, lses = list(out_partial), list(lse_partial.transpose(-1, -2))
    while len(outs) > MAX_MERGED_PARTS:
        merged, lse = onepass.merge(outs[:MAX_MERGED_PARTS], lses[:MAX_MERGED_PARTS])
        outs, lses = [*outs[MAX_MERGED_PARTS:], merged], [*lses[MAX_MERGED_PARTS:], lse]
    if out is None:
        out = out_partial.new_empty(out_partial.shape[1:], dtype=out_dtype)
    out, lse = onepass.merge(outs, lses, out=out)
    return out, lse.transpose(-1, -2)


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: WindowSize = (-1, -1), attention_chunk: int = 0, has_softcap: bool = False,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty schedule, since each call makes its own."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)
