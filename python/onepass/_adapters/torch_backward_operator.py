"""`torch.ops.onepass.attention_backward`, which stands for that call in a traced graph."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters.for_torch import FRAMEWORK
from onepass._adapters.torch_flattening import FLAT_SCHEMA, flattened, unflattened
from onepass._adapters.torch_training import LENGTHS
from onepass._variants import Variant


@torch.library.custom_op(
    "onepass::attention_backward",
    mutates_args=(),
    schema="(Tensor dout, Tensor? dlse, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, "
    "Tensor? alibi_slopes, Tensor? sinks, bool causal, str align, SymInt? left, SymInt? right, "
    "SymInt? chunk, float? scale, float? softcap, SymInt sm_margin, bool wants_dbias, "
    f"{FLAT_SCHEMA}) -> Tensor[]",
)
def _backward(*arguments: Any) -> list[Tensor]:
    causal, align, left, right, chunk, scale, softcap, sm_margin, wants_dbias, *flat = arguments[9:]
    lengths, variant = unflattened(flat, LENGTHS)
    settings = causal, align, (left, right), chunk, scale, softcap, sm_margin
    wanted = None, None, None, wants_dbias
    return list(
        _native.attention_backward(FRAMEWORK, arguments[:9], lengths, settings, variant, wanted)
    )


@_backward.register_fake
def _backward_shapes(
    dout: Tensor, dlse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor,
    alibi_slopes: Tensor | None, sinks: Tensor | None, *options: Any,
) -> list[Tensor]:  # fmt: skip
    wants_dbias, bias = options[8:10]
    dsinks = [] if sinks is None else [q.new_empty(sinks.shape, dtype=torch.float32)]
    dbias = [bias.new_empty(bias.shape)] if wants_dbias else []
    return [x.new_empty(x.shape) for x in (q, k, v)] + dsinks + dbias


def _refuse_second_derivative(context: Any, *cotangents: object) -> NoReturn:
    raise NotImplementedError("onepass computes no second derivative of attention")


_backward.register_autograd(_refuse_second_derivative)


def operator_backward(
    inputs: tuple[Tensor | None, ...], lengths: tuple[Tensor | None, ...],
    settings: tuple[Any, ...], variant: Variant | None, wants_dbias: bool,
) -> list[Tensor]:  # fmt: skip
    if wants_dbias and (variant is None or variant.bias is None):
        raise ValueError("dbias needs bias")
    causal, align, window, *others = settings
    left, right = (None, None) if window is None else window
    flat = flattened(lengths, variant)
    gradients: list[Tensor] = _backward(
        *inputs, causal, align, left, right, *others, wants_dbias, *flat
    )
    return gradients
