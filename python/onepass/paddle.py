"""Paddle's attention functions, with the parameters of Paddle 3.3, served by onepass.

Tensors are (batch, tokens, heads, dim) unless a function says otherwise. `name` only labels a
static graph, so it changes nothing.
"""

from typing import Any

import paddle
from paddle import Tensor, get_flags

from onepass import masks
from onepass._adapters.for_paddle import Call, attention, attention_backward, new_seed
from onepass._options import Alignment, Options
from onepass._variants import variant_of

__all__ = [
    "flash_attention",
    "flash_attn_unpadded",
    "flash_attn_v3",
    "flash_attn_v3_grad",
    "flashmask_attention",
    "scaled_dot_product_attention",
]

_OFFSET_FACTOR = 0x2545F491  # Keeps the offsets of one seed clear of the seeds next to it.
_BLOCK_MASK_SIZE = 128


def _dropout(
    query: Tensor, rate: float, training: bool, seed_offset: Tensor | None = None,
    rng_name: str = "",
) -> dict[str, Any]:  # fmt: skip
    """Keywords of `_options`."""
    if not training or rate == 0:
        return {}
    if seed_offset is not None:
        if list(seed_offset.shape) != [2]:
            raise ValueError(f"fixed_seed_offset must have shape [2], not {seed_offset.shape}")
        pair = seed_offset.astype("int64").to(query.place)
        return {"dropout": rate, "seed": pair[:1] + pair[1:] * _OFFSET_FACTOR}
    if rng_name:
        raise NotImplementedError("rng_name must be empty: seeds come from the default generator")
    return {"dropout": rate, "seed": new_seed(query)}


def _options(
    causal: bool, scale: float | None, align: Alignment = "top_left", *, mask: object = None,
    bias: Tensor | None = None, dropout: float = 0, seed: Tensor | None = None, **others: Any,
) -> Options:  # fmt: skip
    is_plain = mask is None and bias is None and not dropout
    variant = None if is_plain else variant_of(mask, bias, None, dropout, seed)
    return Options(causal=bool(causal), scale=scale, align=align, variant=variant, **others)


def _refuse_softmax(return_softmax: bool) -> None:
    if return_softmax:
        raise NotImplementedError("return_softmax must be False: onepass never stores the softmax")


def _flag(name: str) -> object:
    try:
        return get_flags(name)[name]
    except ValueError:  # Builds without CUDA lack the flags of its kernels.
        return None


def _flash_alignment() -> Alignment:
    """Paddle's FlashAttention-2 and -3 differ here, and two flags choose between them."""
    version_3 = _flag("FLAGS_flash_attn_version") == 3 and not _flag("FLAGS_cudnn_deterministic")
    return "bottom_right" if version_3 else "top_left"


def _version_3(
    scale: float, causal: bool, left: int, right: int, softcap: float, sm_margin: int,
    **tensors: Any,
) -> Options:  # fmt: skip
    return _options(
        causal, scale, "bottom_right", window=(left, right), softcap=softcap, sm_margin=sm_margin,
        **tensors,
    )  # fmt: skip


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
) -> tuple[Tensor, None]:
    """`(out, None)`. Under `causal`, the queries are the first tokens, or in version 3 the last."""
    _refuse_softmax(return_softmax)
    dropping = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    align = _flash_alignment() if causal else "top_left"
    return attention(query, key, value, _options(causal, softmax_scale, align, **dropping)), None


def flash_attn_unpadded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
) -> tuple[Tensor, None]:
    """`(out, None)` for sequences packed as (tokens, heads, dim). Causal queries come first."""
    _refuse_softmax(return_softmax)
    dropping = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    options = _options(
        causal, scale, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k,
        max_seqlen_q=max_seqlen_q, **dropping,
    )  # fmt: skip
    return attention(query, key, value, options), None


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    training: bool = True,
    backend: str | None = None,
    scale: float | None = None,
    enable_gqa: bool = True,
    name: str | None = None,
) -> Tensor:
    """`out`. The batch axis is optional. Under `is_causal`, the queries are the first tokens."""
    if backend is not None:
        raise NotImplementedError(f"backend must be None, not {backend!r}")
    for label, tensor in {"query": query, "key": key, "value": value}.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{label} must be a paddle.Tensor, not {type(tensor).__name__}")
        if tensor.ndim not in (3, 4) or tensor.ndim != query.ndim:
            raise ValueError(f"{label} has {tensor.ndim} axes: all inputs must have 3, or all 4")
    if not enable_gqa and query.shape[-2] != key.shape[-2]:
        raise ValueError(
            f"with enable_gqa=False, query ({query.shape[-2]}) and key ({key.shape[-2]}) "
            "must have as many heads"
        )
    given = _dropout(query, dropout_p, training)
    if attn_mask is not None:
        if not isinstance(attn_mask, Tensor):
            raise TypeError(f"attn_mask must be a paddle.Tensor, not {type(attn_mask).__name__}")
        if attn_mask.ndim == 3 and query.ndim == 4:  # Its first axis is then the batch.
            attn_mask = attn_mask.unsqueeze(1)
        given["mask" if attn_mask.dtype == paddle.bool else "bias"] = attn_mask
    options = _options(is_causal, scale, **given)
    if query.ndim == 4:
        return attention(query, key, value, options)
    return attention(query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), options).squeeze(0)


def _flashmask(bounds: Tensor, causal: bool) -> masks.Mask:
    if bounds.ndim != 4 or bounds.shape[-1] not in ((1, 2) if causal else (2, 4)):
        raise ValueError(
            "startend_row_indices must be (batch, heads, keys, 1 or 2) if causal, and else "
            f"(batch, heads, keys, 2 or 4), but has shape {bounds.shape}"
        )
    columns = [bounds[..., index] for index in range(bounds.shape[-1])]
    if not causal and len(columns) == 2:
        return masks.intervals(columns[0], second_end=columns[1])
    return masks.intervals(*columns)


def _block_mask(keep: Tensor, query: Tensor, key: Tensor) -> masks.Mask:
    """A mask has one pattern, which the intervals are, so these blocks are a function."""
    batch, queries, heads, _ = query.shape
    blocks = [-(-tokens // _BLOCK_MASK_SIZE) for tokens in (queries, key.shape[1])]
    shape = list(keep.shape)
    if shape[2:] != blocks or shape[0] != batch or shape[1] == 0 or heads % shape[1] != 0:
        raise ValueError(f"block_mask must be [{batch}, heads, *{blocks}], but has shape {shape}")
    place = f"head / {heads // shape[1]}, query / {_BLOCK_MASK_SIZE}, key / {_BLOCK_MASK_SIZE}"
    return masks.function(f"return keep(batch, {place}) != 0;", keep=keep)


def flashmask_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    startend_row_indices: Tensor | None = None,
    *,
    dropout: float = 0.0,
    causal: bool = False,
    window_size: int | tuple[int, ...] | None = None,
    return_softmax_lse: bool = False,
    return_seed_offset: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    block_mask: Tensor | None = None,
) -> Any:
    """`out`, or a list of it and what else was asked for. It aligns as `flash_attention` does."""
    mask = window = None
    align = _flash_alignment() if causal else "top_left"
    if startend_row_indices is not None:
        if window_size is not None:
            raise ValueError("window_size and startend_row_indices cannot be given together")
        mask = _flashmask(startend_row_indices, causal)
    if window_size is not None:
        sizes = (window_size, window_size) if isinstance(window_size, int) else window_size
        window = sizes[0], None if causal else sizes[1]
    if block_mask is not None:
        mask = _block_mask(block_mask, query, key) & mask

    dropping = _dropout(query, dropout, training, fixed_seed_offset, rng_name)
    options = _options(causal, softmax_scale, align, window=window, mask=mask, **dropping)
    out, lse = attention(query, key, value, options, return_lse=True)
    results = [out, lse] if return_softmax_lse else [out]
    if return_seed_offset:
        seed = dropping["seed"] if dropping else paddle.zeros([1], "int64")
        results.append(paddle.concat([seed, paddle.zeros_like(seed)]))
    return results if len(results) > 1 else out


def flash_attn_v3(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_v_: Tensor | None,
    q_descale_: Tensor | None,
    k_descale_: Tensor | None,
    v_descale_: Tensor | None,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    num_splits: int,
    manual_set_pack_gqa: bool,
    pack_gqa_: bool,
    sm_margin: int,
) -> tuple[Tensor, Tensor]:
    """`(out, softmax_lse)`, as from `paddle._C_ops`. onepass splits and packs as it sees fit."""
    options = _version_3(
        softmax_scale, is_causal, window_size_left, window_size_right, softcap, sm_margin,
        qv=q_v_, q_descale=q_descale_, k_descale=k_descale_, v_descale=v_descale_,
    )  # fmt: skip
    out, lse = attention(q, k, v, options, return_lse=True)
    return out, lse


def flash_attn_v3_grad(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    out_grad: Tensor,
    softmax_scale: float,
    is_causal: bool,
    window_size_left: int,
    window_size_right: int,
    softcap: float,
    sm_margin: int,
) -> tuple[Tensor, Tensor, Tensor]:
    """`(dq, dk, dv)` for a call of `flash_attn_v3`."""
    options = _version_3(
        softmax_scale, is_causal, window_size_left, window_size_right, softcap, sm_margin
    )
    dq, dk, dv = attention_backward(Call(q, k, v, options), out, softmax_lse, out_grad)
    return dq, dk, dv
