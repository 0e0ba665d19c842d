"""The native call: its signature, and the choice of a framework's adapter."""

import sys
from types import ModuleType
from typing import Any, Literal, TypeVar

from onepass import _adapters

Array = TypeVar("Array")
Alignment = Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]


def adapter_of(name: str, array: object) -> ModuleType:
    """The adapter for a call whose first array is this argument."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _adapters.for_torch
    if (numpy := sys.modules.get("numpy")) and isinstance(array, numpy.ndarray):
        return _adapters.for_numpy
    raise TypeError(f"{name} must be a numpy.ndarray or a torch.Tensor, not {type(array).__name__}")


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    align: Alignment = "bottom_right",
    window: Window | None = None,
    chunk: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    out: Array | None = None,
    return_lse: bool = False,
) -> Any:
    """Exact attention, softmax(scale * q @ k.T) @ v, on the device that holds the arrays.

    The arrays are all NumPy's or all PyTorch's, with any strides. On CUDA the work is queued on
    PyTorch's current stream. Below, a query sits at position `p` among the keys `j`.

    Args:
        q: (batch, tokens, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`.
        k: Laid out likewise. Its heads divide q's.
        v: Shaped like k, but for its head size.
        causal: Hide keys after `p`.
        align: With "bottom_right" the queries are the last tokens; with "top_left", the first.
        window: (left, right): keep `p - left <= j <= p + right`. None or negative is unbounded.
        chunk: Keep keys with `j // chunk == p // chunk`.
        scale: Multiplies the scores. The default is `dim ** -0.5`.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: (heads) or (batch, heads). Adds `-slope * abs(p - j)` to the scores.
        sinks: (heads). One more logit in each softmax, with no value.
        cu_seqlens_q: (batch + 1). The row at which each packed sequence starts, then the end.
        cu_seqlens_k: The same for k and v.
        seqused_q: (batch). How many of each sequence's first queries are used.
        seqused_k: The same for k and v.
        out: Where to write the result. By default it is a new contiguous array.
        return_lse: Also return the natural log of each row's softmax denominator, in float32:
            (batch, heads, tokens), or (heads, tokens) for packed queries.

    Returns:
        `out`, shaped like q with v's head size, or `(out, lse)`. A row that sees no key is zero.

    Raises:
        TypeError, ValueError: An argument breaks a rule. Nothing was written.
        NotImplementedError: The device cannot serve the call, or an input needs a gradient.
        RuntimeError: The CUDA driver or NVRTC is missing, or failed.
    """
    return adapter_of("q", q).attention(
        q, k, v, causal, align, window, chunk, scale, softcap, alibi_slopes, sinks,
        cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, out, return_lse,
    )  # fmt: skip
