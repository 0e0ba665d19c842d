"""Paddle's attention functions, with the parameters of Paddle 3.3, served by onepass.

Tensors are (batch, tokens, heads, dim) unless a function says otherwise. Seeds and generator names
matter only to dropout, and `name` only labels a static graph, so none of them can change a result.
"""

from typing import Any

from paddle import Tensor, get_flags

from onepass._adapters.for_paddle import Options, attention, attention_backward
from onepass._attention import Alignment

__all__ = [
    "flash_attention",
    "flash_attn_unpadded",
    "flash_attn_v3",
    "flash_attn_v3_grad",
    "scaled_dot_product_attention",
]


def _refuse_dropout(name: str, rate: float, training: bool) -> None:
    if training and rate != 0:
        raise NotImplementedError(f"{name} must be 0 in training, not {rate}: onepass has none")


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
    scale: float, causal: bool, left: int, right: int, softcap: float, **tensors: Any
) -> Options:
    return Options(causal, scale, "bottom_right", (left, right), softcap or None, **tensors)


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
    _refuse_dropout("dropout", dropout, training)
    _refuse_softmax(return_softmax)
    align = _flash_alignment() if causal else "top_left"
    return attention(query, key, value, Options(causal, softmax_scale, align)), None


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
    _refuse_dropout("dropout", dropout, training)
    _refuse_softmax(return_softmax)
    # It is only a hint, and reading a tensor would wait for the GPU.
    hint = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    options = Options(
        causal, scale, cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k, max_seqlen_q=hint
    )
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
    _refuse_dropout("dropout_p", dropout_p, training)
    if attn_mask is not None:
        raise NotImplementedError("attn_mask must be None: onepass has no arbitrary masks")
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
    options = Options(is_causal, scale)
    if query.ndim == 4:
        return attention(query, key, value, options)
    return attention(query.unsqueeze(0), key.unsqueeze(0), value.unsqueeze(0), options).squeeze(0)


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
    """`(out, softmax_lse)`, as from `paddle._C_ops`. The last four arguments only tune speed."""
    options = _version_3(
        softmax_scale, is_causal, window_size_left, window_size_right, softcap,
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
    """`(dq, dk, dv)` for a call of `flash_attn_v3`. `sm_margin` only tunes speed."""
    options = _version_3(softmax_scale, is_causal, window_size_left, window_size_right, softcap)
    return attention_backward(options, out_grad, None, q, k, v, out, softmax_lse)
