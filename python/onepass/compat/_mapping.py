"""What FlashAttention's interfaces have in common, in onepass's terms."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import onepass

Options = dict[str, Any]
WindowSize = Sequence[int]


def refuse_dropout(dropout_p: float) -> None:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p must be 0, not {dropout_p}: onepass has no dropout")


def scoring(
    softmax_scale: float | None,
    causal: bool,
    window_size: WindowSize | None,
    softcap: float,
    attention_chunk: int = 0,
) -> Options:
    """The mask and the scores. FlashAttention turns an option off with 0, and onepass with None."""
    return {
        "scale": softmax_scale,
        "causal": bool(causal),
        "window": None if window_size is None else tuple(window_size),
        "softcap": softcap or None,
        "chunk": attention_chunk or None,
    }


def descales(
    q: Tensor, k: Tensor, for_q: Tensor | None, for_k: Tensor | None, for_v: Tensor | None
) -> Options:
    """Descales describe float8 tensors alone, but servers pass them with every type."""
    queries = {"q_descale": for_q} if q.element_size() == 1 else {}
    return queries | ({"k_descale": for_k, "v_descale": for_v} if k.element_size() == 1 else {})


def key_layout(
    cu_seqlens_k: Tensor | None, seqused_k: Tensor | None, block_table: Tensor | None
) -> Options:
    """Over pages, `cu_seqlens_k` gives only the lengths."""
    if block_table is None or cu_seqlens_k is None:
        return {"cu_seqlens_k": cu_seqlens_k, "seqused_k": seqused_k, "page_table": block_table}
    lengths = cu_seqlens_k.diff() if seqused_k is None else seqused_k
    return {"seqused_k": lengths, "page_table": block_table}


def version_2_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse.isneginf(), torch.inf)


@torch.no_grad()  # As in FlashAttention, whose calls over a cache are outside autograd.
def attend_to_cache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None, v: Tensor | None,
    rotary_cos: Tensor | None, rotary_sin: Tensor | None, cache_seqlens: int | Tensor | None,
    cache_batch_idx: Tensor | None, page_table: Tensor | None, *, rotary_interleaved: bool,
    rotary_seqlens: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, **options: Any,
) -> Any:  # fmt: skip
    """Appends k and v, if given, and then calls `onepass.attention` with `options`."""
    if (k is None) != (v is None):
        raise ValueError("k and v must be given together")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v need cache_seqlens, which says where to store them")
    if k is None and not (rotary_cos is None and rotary_sin is None):
        raise ValueError("rotary_cos and rotary_sin need new k and v")

    batch = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1
    if cache_seqlens is None:
        cache_seqlens = k_cache.shape[1] * (1 if page_table is None else page_table.shape[1])
    if not isinstance(cache_seqlens, Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    if page_table is None and cache_batch_idx is None:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]  # A cache may have spare entries.

    layout: Options = {"page_table": page_table, "batch_indices": cache_batch_idx}
    if k is not None and v is not None:
        windowed = max(options["window"] or (-1,)) >= 0 or options["chunk"] is not None
        turns = rotary_cos is not None
        divisors: Options = {name: options.get(name) for name in ("k_descale", "v_descale")}
        if k.dtype == torch.float8_e4m3fn:  # Already divided. `append` takes only wider types.
            if turns:
                raise NotImplementedError("rotary_cos cannot go with float8 k")
            k, v, divisors = k.bfloat16(), v.bfloat16(), {}
        cache_seqlens, q = onepass.append(
            k, v, k_cache, v_cache, cache_seqlens, q=q, cu_seqlens=cu_seqlens_k_new,
            cu_seqlens_q=cu_seqlens_q if turns else None, rotary_cos=rotary_cos,
            rotary_sin=rotary_sin, rotary_interleaved=rotary_interleaved,
            rotary_positions=rotary_seqlens if turns else None,
            rotary_fixed_queries=not (options["causal"] or windowed), **layout, **divisors,
        )  # fmt: skip
    return onepass.attention(
        q, k_cache, v_cache, cu_seqlens_q=cu_seqlens_q, seqused_k=cache_seqlens, **layout, **options
    )
