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
from onepass._options import Options, PlainOptions


def _is_wrapper(tensor: object) -> bool:
    """Such as a collective's pending result, or a DTensor. It has no memory of its own."""
    return getattr(tensor, "_python_dispatch", False)


def _export(name: str, tensor: Tensor) -> tuple[object, None]:
    if _is_wrapper(tensor):
        raise TypeError(f"{name} must be a plain tensor, not {type(tensor).__name__}")
    if tensor.is_neg():  # DLPack would give its values without their sign.
        raise ValueError(f"{name} is a lazily negated view: pass {name}.resolve_neg()")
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


def needs_operator(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """A wrapper, too, sees only operators, and hands them the tensor that it holds."""
    if is_traced():
        return True
    are_plain = type(q) is type(k) is type(v) is Tensor
    return not are_plain and any(map(_is_wrapper, (q, k, v)))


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
    q: Tensor, k: Tensor, v: Tensor, options: PlainOptions, out: Tensor | None, return_lse: bool
) -> Any:
    if _is_any_autocast_enabled() and out is None:
        q, k, v = autocast(q, k, v, Options(*options))
    if forward_ad._current_level >= 0:
        refuse_tangents(q, k, v, Options(*options))
    trains = False
    if is_grad_enabled():
        sinks, alibi_slopes, qv, variant = options[0], options[1], options[2], options[-1]
        # This test only spares most calls the full one. Descales come with a narrow k.
        if (
            q.requires_grad
            or (isinstance(k, Tensor) and (k.requires_grad or k.element_size() == 1))
            or (isinstance(v, Tensor) and v.requires_grad)
            or (sinks is not None and getattr(sinks, "requires_grad", False))
            or (out is not None and getattr(out, "requires_grad", False))
            or not (qv is None and alibi_slopes is None and variant is None)
        ):
            named = Options(*options)
            trains = needs_gradients(q, k, v, named, out)

    if needs_operator(q, k, v):
        from onepass._adapters.torch_operator import traced_attention

        result = traced_attention(q, k, v, Options(*options), out, return_lse or trains)
    elif trains:
        from onepass._adapters.torch_autograd import attend

        result = attend(q, k, v, named)
    else:
        result = _native.attention(FRAMEWORK, q, k, v, options, out, return_lse)
        if out is not None:
            mark_written(out)
    return result[0] if trains and not return_lse else result


def attention_backward(
    q: Tensor, k: Tensor, v: Tensor, options: Options, results: tuple[Tensor | None, ...],
    gradients: tuple[Any, ...],
) -> tuple[Tensor, ...]:  # fmt: skip
    bias = options.variant and options.variant.bias
    inputs = q, k, v, *results, options.sinks, options.alibi_slopes, bias
    # The operator also puts a node in autograd's graph that refuses a second derivative.
    if is_traced() or _any_needs_gradient(inputs) or any(map(_is_wrapper, inputs)):
        from onepass._adapters.torch_backward_operator import operator_backward
        from onepass._adapters.torch_operator import filled

        dbias = gradients[3]
        is_given = isinstance(dbias, Tensor)
        found = operator_backward(q, k, v, options, results, is_given or bool(dbias))
        if is_given:
            found[-1] = filled("dbias", dbias, found[-1])
        return *map(filled, ("dq", "dk", "dv"), gradients[:3], found[:3]), *found[3:]
    written = _native.attention_backward(FRAMEWORK, q, k, v, options, results, gradients)
    _mark_all_written(*gradients)
    return written


def plan(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None) -> Any:
    if is_traced():
        from onepass._adapters.torch_operator import traced_plan

        return traced_plan(q, k, v, options, out)
    return _native.plan(FRAMEWORK, q, k, v, options, out)


def mask_tiles(
    q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None
) -> Tensor | None:
    # Their size is no expression that a tracer could follow, and a call can do without them.
    if is_traced():
        if out is not None:
            raise NotImplementedError("onepass.masks.prepare takes no out while it is traced")
        return None
    tiles: Tensor = _native.mask_tiles(FRAMEWORK, q, k, v, options, out)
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
