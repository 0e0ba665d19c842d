"""The gradient formula, which the eager call and `torch.ops.onepass.attention` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters import for_torch
from onepass._adapters.torch_training import LENGTHS

_BACKWARD_SETTINGS = 7  # Those that the backward pass takes come first.


def save(
    context: Any, tensors: Sequence[Tensor | None], metadata: Sequence[Tensor | None],
    settings: Sequence[Any],
) -> None:  # fmt: skip
    """`tensors` are q, k, v, out, lse, alibi_slopes and sinks."""
    context.save_for_backward(*tensors, *metadata[:LENGTHS])
    context.settings = tuple(settings[:_BACKWARD_SETTINGS])
    context.set_materialize_grads(False)  # Most losses do not use LSE.


def gradients(context: Any, dout: Tensor | None, dlse: Tensor | None) -> Sequence[Tensor | None]:
    """Of q, k, v and sinks."""
    q, k, v, out, lse, alibi_slopes, sinks, *lengths = context.saved_tensors
    if dout is None:
        dout = torch.zeros_like(out)
    inputs = dout, dlse, q, k, v, out, lse, alibi_slopes, sinks
    results = for_torch.attention_backward(inputs, tuple(lengths), context.settings, (None,) * 3)
    return (*results, None) if sinks is None else (*results,)


class _Attention(torch.autograd.Function):
    """It costs less than the operator, whose first call also imports PyTorch's compiler."""

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None,
        alibi_slopes: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        out, lse = _native.attention(
            for_torch.FRAMEWORK, q, k, v, None, alibi_slopes, sinks, metadata, settings, None, True
        )
        save(context, (q, k, v, out, lse, alibi_slopes, sinks), metadata, settings)
        return out, lse

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients(context, *cotangents), None, None, None


attend: Callable[..., tuple[Tensor, Tensor]] = _Attention.apply
