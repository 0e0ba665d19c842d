"""`torch.ops.onepass.attention_backward`, which stands for that call in a traced graph."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters.for_torch import FRAMEWORK
from onepass._adapters.torch_flattening import OPTIONS_SCHEMA, flattened, unflattened
from onepass._options import Options


@torch.library.custom_op(
    "onepass::attention_backward",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor dout, Tensor? dlse, "
    f"bool wants_dbias, {OPTIONS_SCHEMA}) -> Tensor[]",
)
def _backward(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None,
    wants_dbias: bool, *flat: Any,
) -> list[Tensor]:  # fmt: skip
    results, wanted = (out, lse, dout, dlse), (None, None, None, wants_dbias)
    return list(_native.attention_backward(FRAMEWORK, q, k, v, unflattened(flat), results, wanted))


@_backward.register_fake
def _backward_shapes(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None,
    wants_dbias: bool, sinks: Tensor | None, bias: Tensor, *flat: Any,
) -> list[Tensor]:  # fmt: skip
    dsinks = [] if sinks is None else [q.new_empty(sinks.shape, dtype=torch.float32)]
    dbias = [bias.new_empty(bias.shape)] if wants_dbias else []
    return [x.new_empty(x.shape) for x in (q, k, v)] + dsinks + dbias


def _refuse_second_derivative(context: Any, *cotangents: object) -> NoReturn:
    raise NotImplementedError("onepass computes no second derivative of attention")


_backward.register_autograd(_refuse_second_derivative)


def operator_backward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, results: tuple[Tensor | None, ...],
    wants_dbias: bool,
) -> list[Tensor]:  # fmt: skip
    if wants_dbias and (options.variant is None or options.variant.bias is None):
        raise ValueError("dbias needs bias")
    gradients: list[Tensor] = _backward(q, k, v, *results, wants_dbias, *flattened(options))
    return gradients
