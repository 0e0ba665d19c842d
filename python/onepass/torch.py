"""PyTorch's `scaled_dot_product_attention`, served by onepass."""

import math
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor
from torch.library import _scoped_library
from torch.nn.attention.bias import CausalBias, CausalVariant

import onepass
from onepass._adapters import (
    torch_cache_operators,  # noqa: F401 - It registers every operator, for graphs that are loaded.
    torch_heads_first,
)
from onepass._adapters.torch_flattening import OPTIONS_SCHEMA
from onepass._options import Alignment, Options

__all__ = ["scaled_dot_product_attention", "serving_sdpa"]


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None,
    dropout_p: float = 0.0, is_causal: bool = False, *, scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:  # fmt: skip
    """As PyTorch's: tensors are (..., heads, tokens, dim), and `is_causal` aligns top left."""
    has_four_axes = _has_four_axes(query, key, value, enable_gqa)
    is_plain = has_four_axes and attn_mask is None and not dropout_p
    if is_plain and torch_heads_first.suffices(query, key, value):
        options = Options(causal=is_causal, align="top_left", scale=scale)
        return torch_heads_first.attention(query, key, value, options)
    (q, k, v), leading = (
        ([query, key, value], tuple(query.shape[:2]))
        if has_four_axes
        else _with_four_axes(query, key, value, enable_gqa)
    )
    align: Alignment = "top_left"
    mask = bias = None
    if attn_mask is not None:
        if is_causal:
            raise ValueError("attn_mask and is_causal cannot be given together")
        if isinstance(attn_mask, CausalBias):
            is_causal, align = True, _alignment(attn_mask, query, key)
        elif attn_mask.dtype == torch.bool:
            mask = _with_one_batch_axis(attn_mask, leading)
        else:
            bias = _with_one_batch_axis(attn_mask, leading)

    # As in PyTorch, a contiguous query gives a contiguous result, of which callers take views.
    contiguous = query.is_contiguous()
    in_place = contiguous and _may_take_out(q, k, v, bias)
    out: Tensor = onepass.attention(
        q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), scale=scale, align=align,
        causal=is_causal, mask=mask, bias=bias, dropout=dropout_p,
        out=q.new_empty(*q.shape[:3], v.shape[3]).transpose(1, 2) if in_place else None,
    ).transpose(1, 2)  # fmt: skip
    out = out.contiguous() if contiguous else out
    return out if len(leading) == 2 else out.view(*leading, *out.shape[2:])


class _Switch:
    """PyTorch takes one kernel for an operator, so blocks that nest or overlap share it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks = 0
        self._registration = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            if self._blocks == 0:
                library = self._registration.enter_context(_scoped_library("aten", "IMPL"))
                # Inference mode skips the autograd keys.
                for key in ("AutogradCPU", "AutogradCUDA", "CPU", "CUDA"):
                    library.impl("scaled_dot_product_attention", scaled_dot_product_attention, key)
                # Tracers remember that those keys had no kernel.
                torch.ops.aten.scaled_dot_product_attention.default._dispatch_cache.clear()
            self._blocks += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._blocks -= 1
            if self._blocks == 0:
                self._registration.close()


_SWITCH = _Switch()


@contextmanager
def serving_sdpa() -> Iterator[None]:
    """Sends all of this process's `scaled_dot_product_attention` calls to onepass.

    It takes the operator's place in the dispatcher. So it comes before PyTorch's choice among its
    own kernels, and also catches callers that imported the function earlier or call it from C++.
    """
    # torch.compile's disk cache does not know who serves an operator, or with what arguments.
    tag = f"{torch.compiler.config.cache_key_tag} onepass {onepass.__version__} {OPTIONS_SCHEMA}"
    with torch.compiler.config.patch(cache_key_tag=tag), _SWITCH:  # type: ignore[attr-defined]
        yield


def _alignment(attn_mask: CausalBias, query: Tensor, key: Tensor) -> Alignment:
    sizes, tokens = (attn_mask.seq_len_q, attn_mask.seq_len_kv), (query.shape[-2], key.shape[-2])
    if sizes != tokens:
        raise ValueError(f"attn_mask is for {sizes} tokens, but query and key have {tokens}")
    return "top_left" if attn_mask.variant == CausalVariant.UPPER_LEFT else "bottom_right"


def _has_four_axes(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> bool:
    """And none of them is broadcast."""
    q, k, v = query.shape, key.shape, value.shape
    return (
        len(q) == len(k) == len(v) == 4
        and q[0] == k[0] == v[0]
        and k[1] == v[1]
        and (enable_gqa or q[1] == k[1])
    )


def _with_four_axes(
    query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool
) -> tuple[list[Tensor], tuple[int, ...]]:
    """The tensors as (batch, heads, tokens, dim), and the result's axes before its tokens."""
    tensors = [query, key, value]
    for name, tensor in zip(("query", "key", "value"), tensors, strict=True):
        if tensor.ndim < 2:
            raise ValueError(f"{name} must have at least 2 axes, not {tensor.ndim}")
    rank = max(x.ndim for x in tensors)
    tensors = [x[None] if x.ndim == 2 else x for x in tensors]
    heads, key_heads, value_heads = (x.shape[-3] for x in tensors)
    try:
        batches = torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))
        if not enable_gqa:
            (heads,) = torch.broadcast_shapes((heads,), (key_heads,), (value_heads,))
    except RuntimeError:
        raise ValueError(
            "the axes of query, key and value before their tokens must broadcast, and grouped "
            f"heads need enable_gqa=True: the shapes are {[tuple(x.shape) for x in tensors]}"
        ) from None

    tensors[0] = tensors[0].expand(*tensors[0].shape[:-3], heads, -1, -1)
    if key_heads != value_heads:
        common = math.lcm(key_heads, value_heads)
        tensors[1:] = (x.repeat_interleave(common // x.shape[-3], -3) for x in tensors[1:])
    batch = math.prod(batches)
    flat = [x.expand(*batches, -1, -1, -1).reshape(batch, *x.shape[-3:]) for x in tensors]
    return flat, (*batches, heads) if rank > 2 else ()


def _with_one_batch_axis(attn_mask: Tensor, leading: tuple[int, ...]) -> Tensor:
    """`leading` is the result's axes before its tokens."""
    if attn_mask.ndim > len(leading) + 2:
        raise ValueError(
            f"attn_mask of shape {tuple(attn_mask.shape)} has more axes than the result"
        )
    if len(leading) <= 2:
        return attn_mask
    last = (1, 1, 1, *attn_mask.shape)[-3:]
    if math.prod(attn_mask.shape[:-3]) == 1:
        return attn_mask.reshape(last)
    return attn_mask.expand(*leading[:-1], *last).flatten(0, -4)


def _may_take_out(*inputs: Tensor | None) -> bool:
    """A call with `out` has no gradients, and is not autocast."""
    trains = torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in inputs)
    return not (trains or torch._C._is_any_autocast_enabled())
