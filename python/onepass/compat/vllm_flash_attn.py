"""The interface of vLLM's fork of FlashAttention.

`scheduler_metadata`, `max_seqlen_k` and `deterministic` have nothing to do here: onepass plans its
own work, and is always deterministic.
"""

from typing import Any

import torch
from torch import Tensor

import onepass
from onepass.compat._mapping import (
    WindowSize,
    descales,
    inference,
    key_lengths,
    version_2_lse,
    window_of,
)


def fa_version_unsupported_reason(fa_version: int, device: object = None) -> str | None:
    """Speaks of the interface alone. A device that onepass cannot serve is refused by the call."""
    return None if fa_version in (2, 3) else f"fa_version must be 2 or 3, not {fa_version}"


def is_fa_version_supported(fa_version: int, device: object = None) -> bool:
    return fa_version_unsupported_reason(fa_version, device) is None


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, max_seqlen_q: int, cu_seqlens_q: Tensor, max_seqlen_k: int,
    cu_seqlens_k: Tensor | None = None, seqused_k: Tensor | None = None, q_v: Tensor | None = None,
    dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: WindowSize | None = None, softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False, block_table: Tensor | None = None,
    return_softmax_lse: bool = False, out: Tensor | None = None,
    scheduler_metadata: Tensor | None = None, q_descale: Tensor | None = None,
    k_descale: Tensor | None = None, v_descale: Tensor | None = None, num_splits: int = 0,
    fa_version: int = 2, s_aux: Tensor | None = None, cp_world_size: int = 1, cp_rank: int = 0,
    cp_tot_seqused_k: Tensor | None = None,
) -> Any:  # fmt: skip
    if reason := fa_version_unsupported_reason(fa_version):
        raise NotImplementedError(reason)
    if return_attn_probs:
        raise NotImplementedError("return_attn_probs must be False: use return_softmax_lse")
    if (cu_seqlens_k is None) == (seqused_k is None):
        raise ValueError("exactly one of cu_seqlens_k and seqused_k must be given")
    if softmax_scale is None:
        softmax_scale = q.shape[-1] ** -0.5  # Unlike onepass's default, it leaves out q_v.
    cu_seqlens_k, seqused_k = key_lengths(cu_seqlens_k, seqused_k, block_table)
    q_descale, k_descale, v_descale = descales(q, k, q_descale, k_descale, v_descale)
    result = inference(q, k, v, q_v, out, alibi_slopes, s_aux, q_descale, k_descale, v_descale)(
        q, k, v, qv=q_v, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        alibi_slopes=alibi_slopes, sinks=s_aux, cp_world_size=cp_world_size, cp_rank=cp_rank,
        total_seqused_k=cp_tot_seqused_k, out=out, return_lse=return_softmax_lse,
        batch_invariant=num_splits == 1,  # This is how vLLM asks for it.
        cu_seqlens_k=cu_seqlens_k, seqused_k=seqused_k, page_table=block_table, dropout=dropout_p,
        scale=softmax_scale, causal=bool(causal), window=window_of(window_size), softcap=softcap,
        q_descale=q_descale, k_descale=k_descale, v_descale=v_descale,
    )  # fmt: skip
    if return_softmax_lse and fa_version == 2:
        return result[0], version_2_lse(result[1])
    return result


def get_scheduler_metadata(
    batch_size: int, max_seqlen_q: int, max_seqlen_k: int, num_heads_q: int, num_heads_kv: int,
    headdim: int, cache_seqlens: Tensor, qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, cache_leftpad: Tensor | None = None,
    page_size: int | None = None, max_seqlen_k_new: int = 0, causal: bool = False,
    window_size: WindowSize = (-1, -1), has_softcap: bool = False, num_splits: int = 0,
    pack_gqa: bool | None = None, sm_margin: int = 0,
) -> Tensor:  # fmt: skip
    """An empty schedule, since each call makes its own."""
    return cache_seqlens.new_empty(0, dtype=torch.int32)


@torch.no_grad()
def _sparse_attention(
    q: Tensor, k: Tensor, v: Tensor, lists: tuple[Tensor, Tensor, Tensor, Tensor],
    return_attn_probs: bool, return_lse: bool, **options: Any,
) -> Any:  # fmt: skip
    if return_attn_probs:
        raise NotImplementedError("return_attn_probs must be False: use return_softmax_lse")
    mask = onepass.masks.blocks_and_columns(*lists)
    result = onepass.attention(q, k, v, mask=mask, return_lse=return_lse, **options)
    return (result[0], version_2_lse(result[1])) if return_lse else result


def sparse_attn_func(
    q: Tensor, k: Tensor, v: Tensor, block_count: Tensor, block_offset: Tensor,
    column_count: Tensor, column_index: Tensor, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, *, return_softmax_lse: bool = False, out: Tensor | None = None,
) -> Any:  # fmt: skip
    return _sparse_attention(
        q, k, v, (block_count, block_offset, column_count, column_index), return_attn_probs,
        return_softmax_lse, dropout=dropout_p, alibi_slopes=alibi_slopes, out=out,
        scale=softmax_scale, causal=bool(causal), softcap=softcap,
    )  # fmt: skip


def sparse_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, block_count: Tensor, block_offset: Tensor,
    column_count: Tensor, column_index: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor,
    max_seqlen_q: int, max_seqlen_k: int, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, *, return_softmax_lse: bool = False, out: Tensor | None = None,
) -> Any:  # fmt: skip
    return _sparse_attention(
        q, k, v, (block_count, block_offset, column_count, column_index), return_attn_probs,
        return_softmax_lse, dropout=dropout_p, alibi_slopes=alibi_slopes, out=out,
        cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=max_seqlen_q,
        scale=softmax_scale, causal=bool(causal), softcap=softcap,
    )  # fmt: skip
