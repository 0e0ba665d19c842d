"""`torch.ops.onepass.attention_backward`, which stands for that call in a traced graph."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters.for_torch import FRAMEWORK


@torch.library.custom_op("onepass::attention_backward", mutates_args=())
def _backward(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    alibi_slopes: Tensor | None, sinks: Tensor | None, cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None, seqused_q: Tensor | None, seqused_k: Tensor | None, causal: bool,
    align: str, left: int | None, right: int | None, chunk: int | None, scale: float | None,
    softcap: float | None, sm_margin: int,
) -> list[Tensor]:  # fmt: skip
    gradients = _native.attention_backward(
        FRAMEWORK,
        (dout, dlse, q, k, v, out, lse, alibi_slopes, sinks),
        (cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k),
        (causal, align, (left, right), chunk, scale, softcap, sm_margin),
        (None, None, None),
    )
    return list(gradients)


@_backward.register_fake
def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    alibi_slopes: Tensor | None, sinks: Tensor | None, *options: object,
) -> list[Tensor]:  # fmt: skip
    dsinks = [] if sinks is None else [q.new_empty(sinks.shape, dtype=torch.float32)]
    return [x.new_empty(x.shape) for x in (q, k, v)] + dsinks


def _refuse_second_derivative(context: Any, *cotangents: object) -> NoReturn:
    raise NotImplementedError("onepass computes no second derivative of attention")


_backward.register_autograd(_refuse_second_derivative)


def operator_backward(
    inputs: tuple[Tensor | None, ...], lengths: tuple[Tensor | None, ...], settings: tuple[Any, ...]
) -> list[Tensor]:
    causal, align, window, *others = settings
    left, right = (None, None) if window is None else window
    gradients: list[Tensor] = _backward(*inputs, *lengths, causal, align, left, right, *others)
    return gradients
