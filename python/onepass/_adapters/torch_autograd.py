"""The gradient formula, which the eager call and `torch.ops.onepass.attention` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters import for_torch
from onepass._adapters.torch_training import LENGTHS
from onepass._variants import Variant

_BACKWARD_SETTINGS = 7  # Those that the backward pass takes come first.


def save(
    context: Any, tensors: Sequence[Tensor | None], metadata: Sequence[Tensor | None],
    settings: Sequence[Any], variant: Variant | None,
) -> None:  # fmt: skip
    """`tensors` are q, k, v, out, lse, alibi_slopes and sinks."""
    others = () if variant is None else (variant.bias, *variant.arrays)
    context.save_for_backward(*tensors, *metadata[:LENGTHS], *others)
    context.variant_settings = None if variant is None else variant.settings
    context.wants_dbias = variant is not None and getattr(variant.bias, "requires_grad", False)
    context.settings = tuple(settings[:_BACKWARD_SETTINGS])
    context.set_materialize_grads(False)  # Most losses do not use LSE.


def gradients(context: Any, dout: Tensor | None, dlse: Tensor | None) -> Sequence[Tensor | None]:
    """Of q, k, v, sinks and bias."""
    q, k, v, out, lse, alibi_slopes, sinks, *rest = context.saved_tensors
    lengths, variant = tuple(rest[:LENGTHS]), None
    if context.variant_settings is not None:
        variant = Variant(rest[LENGTHS], tuple(rest[LENGTHS + 1 :]), context.variant_settings)
    if dout is None:
        dout = torch.zeros_like(out)
    inputs = dout, dlse, q, k, v, out, lse, alibi_slopes, sinks
    wanted = None, None, None, context.wants_dbias
    results = for_torch.attention_backward(inputs, lengths, context.settings, variant, wanted)
    dsinks = None if sinks is None else results[3]
    return *results[:3], dsinks, results[-1] if context.wants_dbias else None


class _Attention(torch.autograd.Function):
    """It costs less than the operator, whose first call also imports PyTorch's compiler."""

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None,
        alibi_slopes: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
        variant: Variant | None,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """`bias` is the variant's, which autograd would not find there."""
        out, lse = _native.attention(
            for_torch.FRAMEWORK, q, k, v, None, alibi_slopes, sinks, metadata, settings, variant,
            None, True,
        )  # fmt: skip
        save(context, (q, k, v, out, lse, alibi_slopes, sinks), metadata, settings, variant)
        return out, lse

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients(context, *cotangents), None, None, None, None


attend: Callable[..., tuple[Tensor, Tensor]] = _Attention.apply
