"""`torch.ops.onepass.attention` and `.plan`, which stand for those calls in a traced graph."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from onepass import _native
from onepass._adapters import torch_autograd
from onepass._adapters.for_torch import FRAMEWORK
from onepass._adapters.torch_training import needs_gradients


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


def _metadata_of(arrays: Sequence[Tensor], given: Sequence[int]) -> tuple[Tensor | None, ...]:
    remaining = iter(arrays)
    return tuple(next(remaining) if is_given else None for is_given in given)


@torch.library.custom_op("onepass::attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, out_dtype: torch.dtype, return_lse: bool, qv: Tensor | None,
    alibi_slopes: Tensor | None, sinks: Tensor | None, arrays: Sequence[Tensor],
    given: Sequence[int], causal: bool, align: str, left: int | None, right: int | None,
    chunk: int | None, scale: float | None, softcap: float | None, cp_world_size: int, cp_rank: int,
    batch_invariant: bool, max_seqlen_q: int | None,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    settings = (
        causal, align, (left, right), chunk, scale, softcap, cp_world_size, cp_rank,
        batch_invariant, max_seqlen_q,
    )  # fmt: skip
    metadata = _metadata_of(arrays, given)
    out = _new_out(q, v, out_dtype)
    result = _native.attention(
        FRAMEWORK, q, k, v, qv, alibi_slopes, sinks, metadata, settings, out, return_lse
    )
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
    q, k, v, out_dtype, return_lse, qv, alibi_slopes, sinks, arrays, given, *options = inputs
    causal, align, left, right, *others = options
    metadata, settings = _metadata_of(arrays, given), (causal, align, (left, right), *others)
    # A graph that was traced without gradients may be run with them. Then the adapter has neither
    # refused what has none, nor asked for LSE.
    needs_gradients(q, k, v, qv, alibi_slopes, sinks, metadata, settings, None)
    out, lse = output
    if not return_lse:
        ctx.mark_non_differentiable(lse)
        _, lse = _attention(q, k, v, out_dtype, True, *inputs[5:])
    torch_autograd.save(ctx, (q, k, v, out, lse, alibi_slopes, sinks), metadata, settings)
    ctx.other_gradients = [None] * len(arrays), None, *[None] * len(options)


def _gradients(ctx: Any, *cotangents: Tensor | None) -> tuple[object, ...]:
    dq, dk, dv, dsinks = torch_autograd.gradients(ctx, *cotangents)
    return dq, dk, dv, None, None, None, None, dsinks, *ctx.other_gradients


_attention.register_autograd(_gradients, setup_context=_save)


def traced_attention(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    out: Tensor | None, return_lse: bool,
) -> Any:  # fmt: skip
    causal, align, window, *others, max_seqlen_q = settings
    left, right = (None, None) if window is None else window
    hint = None if isinstance(max_seqlen_q, Tensor) else max_seqlen_q
    out_dtype = q.dtype
    if out_dtype == torch.float8_e4m3fn:
        out_dtype = torch.bfloat16 if out is None else out.dtype
    # `torch.jit.trace` takes no list that holds None or a bool.
    arrays = [array for array in metadata if array is not None]
    given = [int(array is not None) for array in metadata]
    result, lse = _attention(
        q, k, v, out_dtype, return_lse, qv, alibi_slopes, sinks, arrays, given, causal, align,
        left, right, *others, hint,
    )  # fmt: skip
    result = filled(out, result)
    return (result, lse) if return_lse else result


@torch.library.custom_op("onepass::plan", mutates_args=())
def _plan(
    page_table: Tensor, seqused_k: Tensor, page_size: int, cu_seqlens_q: Tensor | None,
    seqlen_q: int,
) -> Tensor:  # fmt: skip
    result: Tensor = _native.plan(
        FRAMEWORK, page_table, seqused_k, page_size, cu_seqlens_q, seqlen_q, None
    )
    return result


@_plan.register_fake
def _plan_shape(page_table: Tensor, seqused_k: Tensor, *options: object) -> Tensor:
    # The size is linear in the batch, which must stay a symbol here.
    header = _native.plan_words(0)
    words = header + (_native.plan_words(1) - header) * seqused_k.shape[0]
    return page_table.new_empty(words, dtype=torch.int32)


def traced_plan(
    page_table: Tensor, seqused_k: Tensor, page_size: int, cu_seqlens_q: Tensor | None,
    seqlen_q: int, out: Tensor | None,
) -> Tensor:  # fmt: skip
    return filled(out, _plan(page_table, seqused_k, page_size, cu_seqlens_q, seqlen_q))
