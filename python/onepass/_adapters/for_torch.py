"""PyTorch tensors. `attention` is on the path of every call, so each line of it counts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled, _is_tracing, _len_torch_dispatch_stack, _to_dlpack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from onepass import _native
from onepass._adapters.torch_training import autocast, needs_gradients, refuse_tangents
from onepass._cache import Update
from onepass._variants import Variant


def _export(name: str, tensor: Tensor) -> tuple[object, None]:
    try:
        return _to_dlpack(tensor), None
    except (BufferError, RuntimeError) as error:
        reason = str(error).partition("\n")[0]
        raise TypeError(f"{name} must be a dense tensor on a CPU or GPU: {reason}") from None


def _empty(like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    return like.new_empty(shape, dtype=getattr(torch, dtype)) if dtype else like.new_empty(shape)


def describe_torch(use_exchange: bool = True, heads_first: bool = False) -> _native.Framework:
    return _native.Framework(
        array_name="torch.Tensor",
        array_type=Tensor,
        export_array=_export,
        empty_like=torch.empty_like,
        empty=_empty,
        # Looked up late, because builds without CUDA lack it.
        current_stream=lambda device: torch._C._cuda_getCurrentRawStream(device),
        use_exchange=use_exchange,
        heads_first=heads_first,
    )


FRAMEWORK = describe_torch()


def is_traced() -> bool:
    """A tracer sees only operators, but an operator costs more than all the rest of a call."""
    return is_dynamo_compiling() or _len_torch_dispatch_stack() > 0 or _is_tracing()


def mark_written(tensor: Tensor) -> None:
    """Autograd may have saved the old values."""
    if not tensor.is_inference():
        torch.autograd.graph.increment_version(tensor)


def new_seed(like: Tensor, value: int | None) -> Tensor:
    """Made by a kernel, so that a captured graph draws anew on each replay."""
    if value is None:
        return torch.randint(2**63 - 1, (1,), device=like.device)
    return torch.full((1,), value, dtype=torch.int64, device=like.device)


def attention(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    variant: Variant | None, out: Tensor | None, return_lse: bool,
) -> Any:  # fmt: skip
    if _is_any_autocast_enabled() and out is None:
        q, k, v = autocast(q, k, v, qv, metadata, settings)
    if forward_ad._current_level >= 0:
        refuse_tangents(variant, q=q, k=k, v=v, qv=qv, alibi_slopes=alibi_slopes, sinks=sinks)
    # The first two terms only spare most calls the third.
    trains = (
        is_grad_enabled()
        and (
            q.requires_grad
            or (isinstance(k, Tensor) and (k.requires_grad or k.element_size() == 1))
            or (isinstance(v, Tensor) and v.requires_grad)
            or (sinks is not None and getattr(sinks, "requires_grad", False))
            or (out is not None and getattr(out, "requires_grad", False))
            or not (qv is None and alibi_slopes is None and variant is None)
        )
        and needs_gradients(q, k, v, qv, alibi_slopes, sinks, metadata, settings, variant, out)
    )

    if is_traced():
        from onepass._adapters.torch_operator import traced_attention

        result = traced_attention(
            q, k, v, qv, alibi_slopes, sinks, metadata, settings, variant, out,
            return_lse or trains,
        )  # fmt: skip
    elif trains:
        from onepass._adapters.torch_autograd import attend

        result = attend(
            q, k, v, sinks, variant and variant.bias, alibi_slopes, metadata, settings, variant
        )
    else:
        result = _native.attention(
            FRAMEWORK, q, k, v, qv, alibi_slopes, sinks, metadata, settings, variant, out,
            return_lse,
        )  # fmt: skip
        if out is not None:
            mark_written(out)
    return result[0] if trains and not return_lse else result


def attention_backward(
    inputs: tuple[Tensor | None, ...], lengths: tuple[Tensor | None, ...],
    settings: tuple[Any, ...], variant: Variant | None, gradients: tuple[Any, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    # The operator also puts a node in autograd's graph that refuses a second derivative.
    if is_traced() or _any_needs_gradient(inputs if variant is None else (*inputs, variant.bias)):
        from onepass._adapters.torch_backward_operator import operator_backward
        from onepass._adapters.torch_operator import filled

        dbias = gradients[3]
        is_given = isinstance(dbias, Tensor)
        results = operator_backward(inputs, lengths, settings, variant, is_given or bool(dbias))
        if is_given:
            results[-1] = filled(dbias, results[-1])
        return *map(filled, gradients[:3], results[:3]), *results[3:]
    written = _native.attention_backward(FRAMEWORK, inputs, lengths, settings, variant, gradients)
    _mark_all_written(*gradients)
    return written


def plan(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: tuple[Tensor | None, ...], settings: tuple[Any, ...],
    out: Tensor | None,
) -> Any:  # fmt: skip
    if is_traced():
        from onepass._adapters.torch_operator import traced_plan

        return traced_plan(q, k, v, qv, alibi_slopes, sinks, metadata, settings, out)
    return _native.plan(FRAMEWORK, q, k, v, qv, alibi_slopes, sinks, metadata, settings, out)


def mask_tiles(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, metadata: tuple[Tensor | None, ...],
    settings: tuple[Any, ...], variant: Variant,
) -> Tensor | None:  # fmt: skip
    # Their size is no expression that a tracer could follow, and a call can do without them.
    if is_traced():
        if variant.tiles() is not None:
            raise NotImplementedError("onepass.masks.prepare takes no out while it is traced")
        return None
    tiles: Tensor = _native.mask_tiles(FRAMEWORK, q, k, v, qv, metadata, settings, variant)
    mark_written(tiles)
    return tiles


def _any_needs_gradient(tensors: Sequence[object]) -> bool:
    return is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in tensors)


def _refuse_any_gradient(name: str, tensors: Sequence[object]) -> None:
    if _any_needs_gradient(tensors):
        raise NotImplementedError(
            f"an argument requires grad, but onepass.{name} has no gradient: "
            "call it under torch.no_grad(), or detach the argument"
        )


def _mark_all_written(*tensors: object) -> None:
    for tensor in tensors:
        if isinstance(tensor, Tensor):
            mark_written(tensor)


def write_cache(update: Update, slots: Tensor) -> None:
    _refuse_any_gradient("write_cache", update)
    if is_traced():
        from onepass._adapters.torch_cache_operators import traced_write_cache

        traced_write_cache(*update, slots)
    else:
        _native.write_cache(FRAMEWORK, update, slots)
        _mark_all_written(*update.written().values())


def append(update: Update, arrays: tuple[Any, ...], settings: tuple[Any, ...]) -> Any:
    _refuse_any_gradient("append", (*update, *arrays))
    if is_traced():
        from onepass._adapters.torch_cache_operators import traced_append

        return traced_append(update, arrays, settings)
    result = _native.append(FRAMEWORK, update, arrays, settings)
    _mark_all_written(*update.written().values())
    return result


def merge(
    outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], out: Tensor | None, lse: Tensor | None
) -> tuple[Any, Any]:
    _refuse_any_gradient("merge", (*outs, *lses, out, lse))
    if is_traced():
        from onepass._adapters.torch_cache_operators import traced_merge

        return traced_merge(outs, lses, out, lse)
    result = _native.merge(FRAMEWORK, outs, lses, out, lse)
    _mark_all_written(out, lse)
    return result
