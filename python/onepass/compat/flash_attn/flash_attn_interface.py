"""FlashAttention-2's functions.

`deterministic`, `zero_tensors`, `num_splits`, `max_seqlen_k` and `rng_state` have nothing to do
here: onepass is always deterministic, writes every row, and plans its own work.
"""

from typing import Any

import torch
from torch import Tensor

import onepass
from onepass.compat._mapping import (
    Options,
    WindowSize,
    attend_to_cache,
    key_layout,
    refuse_dropout,
    scoring,
    version_2_lse,
)


def _options(
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size: WindowSize,
    softcap: float, alibi_slopes: Tensor | None,
) -> Options:  # fmt: skip
    refuse_dropout(dropout_p)
    return scoring(softmax_scale, causal, window_size, softcap) | {"alibi_slopes": alibi_slopes}


def _attend(q: Tensor, k: Tensor, v: Tensor, return_attn_probs: bool, **options: Any) -> Any:
    if not return_attn_probs:
        return onepass.attention(q, k, v, **options)
    out, lse = onepass.attention(q, k, v, return_lse=True, **options)
    return out, version_2_lse(lse), q.new_empty(0)  # Only dropout fills S_dmask.


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(q, k, v, return_attn_probs, **options)


def flash_attn_kvpacked_func(
    q: Tensor, kv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    k, v = kv.unbind(-3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    window_size: WindowSize = (-1, -1), softcap: float = 0.0, alibi_slopes: Tensor | None = None,
    deterministic: bool = False, return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    q, k, v = qkv.unbind(-3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False, block_table: Tensor | None = None,
) -> Any:  # fmt: skip
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _attend(
        q, k, v, return_attn_probs, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        **key_layout(cu_seqlens_k, None, block_table), **options,
    )  # fmt: skip


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    k, v = kv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, dropout_p: float = 0.0,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = (-1, -1),
    softcap: float = 0.0, alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    q, k, v = qkv.unbind(-3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale, causal,
        window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, block_table: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: WindowSize = (-1, -1),
    softcap: float = 0.0, rotary_interleaved: bool = True, alibi_slopes: Tensor | None = None,
    num_splits: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    result = attend_to_cache(
        q, k_cache, v_cache, k, v, rotary_cos, rotary_sin, cache_seqlens, cache_batch_idx,
        block_table, rotary_interleaved=rotary_interleaved, left_padding=cache_leftpad,
        alibi_slopes=alibi_slopes, return_lse=return_softmax_lse,
        **scoring(softmax_scale, causal, window_size, softcap),
    )  # fmt: skip
    return (result[0], version_2_lse(result[1])) if return_softmax_lse else result


# The two passes apart, for callers that do their own differentiation, such as ring attention.


@torch.no_grad()
def _forward(
    q: Tensor, k: Tensor, v: Tensor, return_softmax: bool, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    if return_softmax:
        raise NotImplementedError("return_softmax needs dropout, which onepass does not have")
    rng_state = q.new_zeros(2, dtype=torch.int64)
    return *_attend(q, k, v, True, **options), rng_state


@torch.no_grad()
def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, **options: Any,
) -> Tensor:  # fmt: skip
    """Returns softmax_d, which is shaped like the LSE."""
    lse = lse.masked_fill(lse.isposinf(), -torch.inf)
    onepass.attention_backward(dout, q, k, v, out, lse, **options)
    return (dout.float() * out).sum(-1).transpose(-1, -2)


def _flash_attn_forward(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int, window_size_right: int, softcap: float, alibi_slopes: Tensor | None,
    return_softmax: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    window_size = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _forward(q, k, v, return_softmax, **options)


def _flash_attn_varlen_forward(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, max_seqlen_q: int,
    max_seqlen_k: int, dropout_p: float, softmax_scale: float, causal: bool,
    window_size_left: int = -1, window_size_right: int = -1, softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, return_softmax: bool = False,
    block_table: Tensor | None = None, leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None, zero_tensors: bool = False, num_splits: int = 0,
) -> tuple[Tensor, ...]:  # fmt: skip
    window_size = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    if leftpad_k is not None and block_table is None:
        raise NotImplementedError("leftpad_k cannot go with packed keys")
    return _forward(
        q, k, v, return_softmax, cu_seqlens_q=cu_seqlens_q, max_seqlen_q=max_seqlen_q,
        left_padding=leftpad_k, **key_layout(cu_seqlens_k, seqused_k, block_table), **options,
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    window_size = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _backward(dout, q, k, v, out, softmax_lse, dq=dq, dk=dk, dv=dv, **options)


def _flash_attn_varlen_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor, max_seqlen_q: int, max_seqlen_k: int, dropout_p: float,
    softmax_scale: float, causal: bool, window_size_left: int, window_size_right: int,
    softcap: float, alibi_slopes: Tensor | None, deterministic: bool,
    rng_state: Tensor | None = None, zero_tensors: bool = False,
) -> Tensor:  # fmt: skip
    window_size = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    return _backward(dout, q, k, v, out, softmax_lse, dq=dq, dk=dk, dv=dv, **options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
