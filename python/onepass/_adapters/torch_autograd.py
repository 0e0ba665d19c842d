"""The gradient formula, which the eager call and `torch.ops.onepass.attention` share."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters import for_torch
from onepass._options import ARRAYS, Options
from onepass._variants import Variant


def save(context: Any, tensors: Sequence[Tensor], options: Options) -> None:
    """`tensors` are q, k, v, out and lse. Autograd watches the options' arrays too."""
    variant = options.variant
    of_variant = () if variant is None else (variant.bias, *variant.arrays)
    context.save_for_backward(*tensors, *options[:ARRAYS], *of_variant)
    context.settings = options[ARRAYS:-1]
    context.variant_settings = None if variant is None else variant.settings
    context.wants_dbias = variant is not None and getattr(variant.bias, "requires_grad", False)
    context.set_materialize_grads(False)  # Most losses do not use LSE.


def gradients(context: Any, dout: Tensor | None, dlse: Tensor | None) -> Sequence[Tensor | None]:
    """Of q, k, v, sinks and bias."""
    q, k, v, out, lse, *arrays = context.saved_tensors
    variant = None
    if context.variant_settings is not None:
        variant = Variant(arrays[ARRAYS], tuple(arrays[ARRAYS + 1 :]), context.variant_settings)
    options = Options._make((*arrays[:ARRAYS], *context.settings, variant))
    results = (out, lse, torch.zeros_like(out) if dout is None else dout, dlse)
    wanted = None, None, None, context.wants_dbias
    found = for_torch.attention_backward(q, k, v, options, results, wanted)
    dsinks = None if options.sinks is None else found[3]
    return *found[:3], dsinks, found[-1] if context.wants_dbias else None


class _Attention(torch.autograd.Function):
    """It costs less than the operator, whose first call also imports PyTorch's compiler."""

    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, bias: Tensor | None,
        options: Options,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """`sinks` and `bias` are the options', which autograd would not find there."""
        out, lse = _native.attention(for_torch.FRAMEWORK, q, k, v, options, None, True)
        save(context, (q, k, v, out, lse), options)
        return out, lse

    @staticmethod
    def backward(context: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return *gradients(context, *cotangents), None


_apply: Callable[..., tuple[Tensor, Tensor]] = _Attention.apply


def attend(q: Tensor, k: Tensor, v: Tensor, options: Options) -> tuple[Tensor, Tensor]:
    return _apply(q, k, v, options.sinks, options.variant and options.variant.bias, options)
