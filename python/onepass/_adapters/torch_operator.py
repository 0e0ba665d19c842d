"""`torch.ops.onepass.attention`, which stands for the call in a traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters.for_torch import FRAMEWORK


@torch.library.custom_op("onepass::attention", mutates_args=())
def _operator(
    q: Tensor, k: Tensor, v: Tensor, return_lse: bool, causal: bool, align: str,
    left: int | None, right: int | None, chunk: int | None, scale: float | None,
    softcap: float | None, alibi_slopes: Tensor | None, sinks: Tensor | None,
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, seqused_q: Tensor | None,
    seqused_k: Tensor | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    result = _native.attention(
        FRAMEWORK, q, k, v, causal, align, (left, right), chunk, scale, softcap, alibi_slopes,
        sinks, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, None, return_lse,
    )  # fmt: skip
    # An operator's results are fixed in number, so an empty tensor stands for no LSE.
    out, lse = result if return_lse else (result, q.new_empty(0, dtype=torch.float32))
    return out, lse


@_operator.register_fake
def _shapes(
    q: Tensor, k: Tensor, v: Tensor, return_lse: bool, *options: object
) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = q.shape
    lse_shape = (*batch, heads, tokens) if return_lse else (0,)
    out = q.new_empty((*batch, tokens, heads, v.shape[-1]))
    return out, q.new_empty(lse_shape, dtype=torch.float32)


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, align: str,
    window: Sequence[int | None] | None, chunk: int | None, scale: float | None,
    softcap: float | None, alibi_slopes: Tensor | None, sinks: Tensor | None,
    cu_seqlens_q: Tensor | None, cu_seqlens_k: Tensor | None, seqused_q: Tensor | None,
    seqused_k: Tensor | None, out: Tensor | None, return_lse: bool,
) -> Any:  # fmt: skip
    left, right = (None, None) if window is None else window
    result, lse = _operator(
        q, k, v, return_lse, causal, align, left, right, chunk, scale, softcap, alibi_slopes,
        sinks, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k,
    )  # fmt: skip
    if out is not None:
        # `copy_` would broadcast, convert and move without a word.
        if out.shape != result.shape or out.dtype != q.dtype or out.device != q.device:
            raise ValueError("out must have q's type, device and shape, with v's head size")
        result = out.copy_(result)
    return (result, lse) if return_lse else result
