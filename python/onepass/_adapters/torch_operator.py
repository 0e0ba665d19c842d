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
from onepass._adapters.torch_flattening import FLAT_LENGTH, FLAT_SCHEMA, flattened, unflattened
from onepass._adapters.torch_training import METADATA, needs_gradients
from onepass._variants import Variant

# What both operators end with: `_flattened`'s result.
OPTIONS_SCHEMA = (
    "Tensor? qv, Tensor? alibi_slopes, Tensor? sinks, "
    "bool causal, str align, SymInt? left, SymInt? right, SymInt? chunk, float? scale, "
    "float? softcap, SymInt sm_margin, SymInt cp_world_size, SymInt cp_rank, "
    f"bool batch_invariant, bool quantize, SymInt? max_seqlen_q, {FLAT_SCHEMA}"
)


def _flattened(
    qv: Tensor | None, alibi_slopes: Tensor | None, sinks: Tensor | None,
    metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...], variant: Variant | None,
) -> tuple[Any, ...]:  # fmt: skip
    """The options of a native call, in types that an operator takes."""
    causal, align, window, *others, max_seqlen_q = settings
    left, right = (None, None) if window is None else window
    hint = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    flat = flattened(metadata, variant)
    return qv, alibi_slopes, sinks, causal, align, left, right, *others, hint, *flat


def _unflattened(
    options: tuple[Any, ...],
) -> tuple[Any, Any, Any, tuple[Any, ...], tuple[Any, ...], Variant | None]:
    qv, alibi_slopes, sinks, causal, align, left, right, *others = options[:-FLAT_LENGTH]
    metadata, variant = unflattened(options[-FLAT_LENGTH:], METADATA)
    return qv, alibi_slopes, sinks, metadata, (causal, align, (left, right), *others), variant


def _new_out(q: Tensor, v: Tensor, dtype: torch.dtype) -> Tensor:
    value_dim = v.shape[-1] * (2 if v.dtype == torch.uint8 else 1)
    return q.new_empty((*q.shape[:-1], value_dim), dtype=dtype)


def filled(out: Tensor | None, result: Tensor) -> Tensor:
    if out is None:
        return result
    # `copy_` would broadcast, convert and move without a word.
    if out.shape != result.shape or out.dtype != result.dtype or out.device != result.device:
        raise ValueError("out must have the result's type, device and shape")
    return out.copy_(result)


@torch.library.custom_op(
    "onepass::attention",
    mutates_args=(),
    schema="(Tensor q, Tensor k, Tensor v, ScalarType out_dtype, bool return_lse, "
    f"{OPTIONS_SCHEMA}) -> (Tensor, Tensor)",
)
def _attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, return_lse: bool, *options: Any
) -> tuple[Tensor, Tensor]:
    out = _new_out(q, v, out_dtype)
    result = _native.attention(FRAMEWORK, q, k, v, *_unflattened(options), out, return_lse)
    # An operator's results are fixed in number, so an empty tensor stands for no LSE.
    return out, result[1] if return_lse else q.new_empty(0, dtype=torch.float32)


@_attention.register_fake
def _attention_shapes(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, return_lse: bool, *options: object
) -> tuple[Tensor, Tensor]:
    *batch, tokens, heads, _ = q.shape
    lse_shape = (*batch, heads, tokens) if return_lse else (0,)
    return _new_out(q, v, out_dtype), q.new_empty(lse_shape, dtype=torch.float32)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    q, k, v, out_dtype, return_lse, *options = inputs
    qv, alibi_slopes, sinks, metadata, settings, variant = _unflattened(tuple(options))
    # A graph that was traced without gradients may be run with them. Then the adapter has neither
    # refused what has none, nor asked for LSE.
    needs_gradients(q, k, v, qv, alibi_slopes, sinks, metadata, settings, variant, None)
    out, lse = output
    if not return_lse:
        ctx.mark_non_differentiable(lse)
        _, lse = _attention(q, k, v, out_dtype, True, *options)
    torch_autograd.save(ctx, (q, k, v, out, lse, alibi_slopes, sinks), metadata, settings, variant)
    ctx.option_count, ctx.array_count = len(options), len(options[1 - FLAT_LENGTH])


def _gradients(ctx: Any, *cotangents: Tensor | None) -> tuple[object, ...]:
    dq, dk, dv, dsinks, dbias = torch_autograd.gradients(ctx, *cotangents)
    options: list[object] = [None] * ctx.option_count
    options[2] = dsinks
    options[-FLAT_LENGTH] = dbias
    options[1 - FLAT_LENGTH] = [None] * ctx.array_count
    return dq, dk, dv, None, None, *options


_attention.register_autograd(_gradients, setup_context=_save)


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    variant: Variant | None, out: Tensor | None, return_lse: bool,
) -> Any:  # fmt: skip
    out_dtype = q.dtype
    if out_dtype == torch.float8_e4m3fn:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    options = _flattened(qv, alibi_slopes, sinks, metadata, settings, variant)
    result, lse = _attention(q, k, v, out_dtype, return_lse, *options)
    result = filled(out, result)
    return (result, lse) if return_lse else result


@torch.library.custom_op(
    "onepass::plan",
    mutates_args=(),
    schema=f"(Tensor q, Tensor k, Tensor v, {OPTIONS_SCHEMA}) -> Tensor",
)
def _plan(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    result: Tensor = _native.plan(FRAMEWORK, q, k, v, *_unflattened(options)[:5], None)
    return result


@_plan.register_fake
def _plan_shape(q: Tensor, k: Tensor, v: Tensor, *options: Any) -> Tensor:
    *_, (cu_seqlens_q, *_), _, _ = _unflattened(options)
    batch = q.shape[0] if cu_seqlens_q is None else cu_seqlens_q.shape[0] - 1
    # The size is linear in the batch, which must stay a symbol here.
    header = _native.plan_words(0)
    return q.new_empty(header + (_native.plan_words(1) - header) * batch, dtype=torch.int32)


def traced_plan(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    out: Tensor | None,
) -> Tensor:  # fmt: skip
    options = _flattened(qv, alibi_slopes, sinks, metadata, settings, None)
    return filled(out, _plan(q, k, v, *options))
