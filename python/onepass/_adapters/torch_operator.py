"""`torch.ops.onepass.attention` and `.plan`, which stand for those calls in a traced graph."""

from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters import (
    torch_autograd,
    torch_backward_operator,  # noqa: F401 - A graph from the disk cache calls it without tracing.
)
from onepass._adapters.for_torch import FRAMEWORK
from onepass._adapters.torch_flattening import OPTIONS_SCHEMA, flattened, unflattened
from onepass._adapters.torch_training import needs_gradients
from onepass._options import Options


def _new_out(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    value_dim = v.shape[-1] * (2 if v.dtype == torch.uint8 else 1)
    return q.new_empty((*q.shape[:-1], value_dim), dtype=dtype)


def filled(name: str, given: Tensor | None, result: Tensor) -> Tensor:
    """The caller's tensor, if there is one, with the result copied into it."""
    if given is None:
        return result
    # `copy_` would broadcast, convert and move without a word.
    if given.shape != result.shape or given.dtype != result.dtype or given.device != result.device:
        raise ValueError(f"{name} must have the result's type, device and shape")
    return given.copy_(result)


@torch.library.custom_op(
    "onepass::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, ScalarType out_dtype, bool return_lse, "
    f"{OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, return_lse: bool, *flat: Any
) -> tuple[Tensor, Tensor]:
    out = _new_out(q, v, out_dtype)
    result = _native.attention(FRAMEWORK, q, k, v, unflattened(flat), out, return_lse)
    # An operator's results are fixed in number, so an empty tensor stands for no LSE.
    return out, result[1] if return_lse else q.new_empty(0, dtype=torch.float32)


@_attention.register_fake
def _attention_shapes(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, return_lse: bool, *flat: object
) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = q.shape
    lse_shape = (*batch, heads, tokens) if return_lse else (0,)
    return _new_out(q, v, out_dtype), q.new_empty(lse_shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, out_dtype, return_lse, *flat = inputs
    options = unflattened(flat)
    # A graph that was traced without gradients may be run with them. Then the adapter has neither
    # refused what has none, nor asked for LSE.
    needs_gradients(q, k, v, options, None)
    out, lse = output
    if not return_lse:
        ctx.mark_non_differentiable(lse)
        _, lse = _attention(q, k, v, out_dtype, True, *flat)
    torch_autograd.save(ctx, (q, k, v, out, lse), options)
    _sinks, _bias, arrays, *others = flat
    ctx.no_gradients = [None] * len(arrays), *[None] * len(others)


def _gradients(ctx: Any, *cotangents: Tensor | None) -> tuple[object, ...]:
    dq, dk, dv, dsinks, dbias = torch_autograd.gradients(ctx, *cotangents)
    return dq, dk, dv, None, None, dsinks, dbias, *ctx.no_gradients


_attention.register_autograd(_gradients, setup_context=_save)


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None, return_lse: bool
) -> Any:
    out_dtype = q.dtype
    if out_dtype == torch.float8_e4m3fn:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    result, lse = _attention(q, k, v, out_dtype, return_lse, *flattened(options))
    result = filled("out", out, result)
    return (result, lse) if return_lse else result


@torch.library.custom_op(
    "onepass::plan",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {OPTIONS_SCHEMA}) -> Tensor",
)
def _plan(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Tensor:
    result: Tensor = _native.plan(FRAMEWORK, q, k, v, unflattened(flat), None)
    return result


@_plan.register_fake
def _plan_shape(q: Tensor, k: Tensor, v: Tensor, *flat: Any) -> Tensor:
    cu_seqlens_q = unflattened(flat).cu_seqlens_q
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    # The size is linear in the batch, which must stay a symbol here.
    header = _native.plan_words(0)
    return q.new_empty(header + (_native.plan_words(1) - header) * batch, dtype=torch.int32)


def traced_plan(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None) -> Tensor:
    return filled("out", out, _plan(q, k, v, *flattened(options)))
