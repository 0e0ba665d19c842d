"""FlashAttention-2's functions.

`deterministic`, `zero_tensors`, `max_seqlen_k` and most uses of `num_splits` have nothing to do
here: onepass is always deterministic, writes every row, and plans its own work.
"""

from typing import Any

import torch
from torch import Tensor

import onepass
from onepass._adapters.for_torch import new_seed
from onepass.compat._mapping import (
    Keywords,
    WindowSize,
    append,
    appends,
    cache_in_use,
    forward_only,
    inference,
    key_lengths,
    version_2_lse,
    window_of,
)
from onepass.compat.flash_attn._probabilities import signed_weights


def _attention_over(block_table: Tensor | None) -> Any:
    if block_table is not None and torch.is_grad_enabled():
        return forward_only
    return onepass.attention


def _with_probabilities(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, ...]:
    """out, LSE and S_dmask, which only dropout fills."""
    drops = bool(options["dropout"])
    if drops and "seed" not in options:
        options["seed"] = new_seed(q, None)
    out, lse = _attention_over(options.get("page_table"))(q, k, v, return_lse=True, **options)
    return out, version_2_lse(lse), signed_weights(q, k, v, **options) if drops else q.new_empty(0)


def flash_attn_func(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0.0, softmax_scale: float | None = None,
    causal: bool = False, window_size: WindowSize = (-1, -1), softcap: float = 0.0,
    alibi_slopes: Tensor | None = None, deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:  # fmt: skip
    attend: Any = _with_probabilities if return_attn_probs else onepass.attention
    return attend(
        q, k, v, dropout=dropout_p, scale=softmax_scale, causal=bool(causal),
        window=window_of(window_size), softcap=softcap, alibi_slopes=alibi_slopes,
    )  # fmt: skip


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
    starts_k, seqused_k = key_lengths(cu_seqlens_k, None, block_table)
    attend: Any = _with_probabilities if return_attn_probs else _attention_over(block_table)
    return attend(
        q, k, v, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=starts_k, seqused_k=seqused_k,
        page_table=block_table, max_seqlen_q=max_seqlen_q, dropout=dropout_p, scale=softmax_scale,
        causal=bool(causal), window=window_of(window_size), softcap=softcap,
        alibi_slopes=alibi_slopes,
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
    has_new_keys = appends(k, v, cache_seqlens, rotary_cos, rotary_sin)
    k_cache, v_cache, seqused_k = cache_in_use(
        q, k_cache, v_cache, k, cache_seqlens, cache_batch_idx, block_table
    )
    if has_new_keys:
        seqused_k, q = append(
            q, k, v, k_cache, v_cache, seqused_k, rotary_cos, rotary_sin, causal, window_size,
            rotary_interleaved=rotary_interleaved, page_table=block_table,
            batch_indices=cache_batch_idx,
        )  # fmt: skip
    result = inference(q, k_cache, v_cache, alibi_slopes)(
        q, k_cache, v_cache, seqused_k=seqused_k, page_table=block_table,
        batch_indices=cache_batch_idx, left_padding=cache_leftpad, scale=softmax_scale,
        causal=bool(causal), window=window_of(window_size), softcap=softcap,
        alibi_slopes=alibi_slopes, return_lse=return_softmax_lse,
    )  # fmt: skip
    return (result[0], version_2_lse(result[1])) if return_softmax_lse else result


# The two passes apart, for callers that do their own differentiation, such as ring attention.


def _options(
    dropout_p: float, softmax_scale: float | None, causal: bool, window_size: WindowSize,
    softcap: float, alibi_slopes: Tensor | None,
) -> Keywords:  # fmt: skip
    return {
        "dropout": dropout_p, "scale": softmax_scale, "causal": bool(causal), "window": window_size,
        "softcap": softcap, "alibi_slopes": alibi_slopes,
    }  # fmt: skip


@torch.no_grad()
def _forward(
    q: Tensor, k: Tensor, v: Tensor, return_softmax: bool, **options: Any,
) -> tuple[Tensor, ...]:  # fmt: skip
    """Returns out, LSE, S_dmask and rng_state, whose two entries are both the seed."""
    if options["dropout"]:
        options["seed"] = new_seed(q, None)
        rng_state = options["seed"].repeat(2)
    elif return_softmax:
        raise ValueError("return_softmax needs a dropout_p above 0")
    else:
        rng_state = q.new_empty(2, dtype=torch.int64)
    if return_softmax:
        return *_with_probabilities(q, k, v, **options), rng_state
    out, lse = onepass.attention(q, k, v, return_lse=True, **options)
    return out, version_2_lse(lse), q.new_empty(0), rng_state


@torch.no_grad()
def _backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    rng_state: Tensor | None, **options: Any,
) -> Tensor:  # fmt: skip
    """Returns softmax_d, which is shaped like the LSE."""
    if options["dropout"]:
        if rng_state is None:
            raise ValueError("dropout_p needs the rng_state that the forward call returned")
        options["seed"] = rng_state[:1]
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
    starts_k, seqused_k = key_lengths(cu_seqlens_k, seqused_k, block_table)
    return _forward(
        q, k, v, return_softmax, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=starts_k,
        seqused_k=seqused_k, page_table=block_table, max_seqlen_q=max_seqlen_q,
        left_padding=leftpad_k, **options,
        batch_invariant=num_splits == 1,  # That is what this function has the argument for.
    )  # fmt: skip


def _flash_attn_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, softmax_lse: Tensor,
    dq: Tensor | None, dk: Tensor | None, dv: Tensor | None, dropout_p: float, softmax_scale: float,
    causal: bool, window_size_left: int, window_size_right: int, softcap: float,
    alibi_slopes: Tensor | None, deterministic: bool, rng_state: Tensor | None = None,
) -> Tensor:  # fmt: skip
    window_size = (window_size_left, window_size_right)
    options = _options(dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes)
    return _backward(dout, q, k, v, out, softmax_lse, rng_state, dq=dq, dk=dk, dv=dv, **options)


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
    return _backward(dout, q, k, v, out, softmax_lse, rng_state, dq=dq, dk=dk, dv=dv, **options)


_wrapped_flash_attn_forward = _flash_attn_forward
_wrapped_flash_attn_varlen_forward = _flash_attn_varlen_forward
_wrapped_flash_attn_backward = _flash_attn_backward
_wrapped_flash_attn_varlen_backward = _flash_attn_varlen_backward
