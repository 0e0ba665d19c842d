"""The native calls: their signatures, and the choice of a framework's adapter."""

import sys
from numbers import Integral
from types import ModuleType
from typing import Any, TypeVar

from onepass import _adapters
from onepass._options import Alignment, Window, options_to_prepare
from onepass._variants import Mask, ScoreFunction, variant_of

Array = TypeVar("Array")


def adapter_of(name: str, array: object) -> ModuleType:
    """The adapter for a call whose first array is this argument."""
    if (torch := sys.modules.get("torch")) and isinstance(array, torch.Tensor):
        return _adapters.for_torch
    if (numpy := sys.modules.get("numpy")) and isinstance(array, numpy.ndarray):
        return _adapters.for_numpy
    raise TypeError(f"{name} must be a numpy.ndarray or a torch.Tensor, not {type(array).__name__}")


def seed_array(adapter: ModuleType, q: object, seed: Any) -> Any:
    """On q's device. For None, it is drawn there."""
    if seed is None:
        return adapter.new_seed(q, None)
    if isinstance(seed, Integral):
        return adapter.new_seed(q, (int(seed) + 2**63) % 2**64 - 2**63)
    return seed.reshape(1) if getattr(seed, "ndim", None) == 0 else seed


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
    mask: Array | Mask | None = None,
    bias: Array | None = None,
    score_function: ScoreFunction | None = None,
    dropout: float = 0,
    seed: Array | int | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    seqused_q: Array | None = None,
    seqused_k: Array | None = None,
    page_table: Array | None = None,
    batch_indices: Array | None = None,
    left_padding: Array | None = None,
    q_descale: Array | None = None,
    k_descale: Array | None = None,
    v_descale: Array | None = None,
    k_scale: Array | None = None,
    v_scale: Array | None = None,
    cp_world_size: int = 1,
    cp_rank: int = 0,
    total_seqused_k: Array | None = None,
    qv: Array | None = None,
    batch_invariant: bool = False,
    quantize: bool = False,
    max_seqlen_q: int | None = None,
    plan: Array | None = None,
    sm_margin: int = 0,
    out: Array | None = None,
    return_lse: bool = False,
    device: str | None = None,
) -> Any:
    """Exact attention, softmax(scale * q @ k.T) @ v, on the device that holds the arrays.

    The arrays are all NumPy's or all PyTorch's, with any strides. On CUDA the work is queued on
    PyTorch's current stream. Below, a query sits at position `p` among the keys `j`.

    Args:
        q: (batch, tokens, heads, dim), or (tokens, heads, dim) with `cu_seqlens_q`.
        k: Laid out likewise. Its heads divide q's. A cache may be float8_e4m3fn, int8, or uint8,
            in which a byte holds two int4 values. q may be float8_e4m3fn if k is.
        v: Shaped like k, but for its head size.
        causal: Hide keys after `p`.
        align: With "bottom_right" the queries are the last tokens; with "top_left", the first.
        window: (left, right): keep `p - left <= j <= p + right`. None or negative is unbounded.
        chunk: Keep keys with `j // chunk == p // chunk`.
        scale: Multiplies the scores. The default is `dim ** -0.5`, counting qv's dim too.
        softcap: Turns a score `s` into `softcap * tanh(s / softcap)`.
        alibi_slopes: (heads) or (batch, heads). Adds `-slope * abs(p - j)` to the scores.
        sinks: (heads). One more logit in each softmax, with no value.
        mask: bool, broadcast to (batch, heads, queries, keys): a query sees the keys that are true.
            Or a sparse mask from `onepass.masks`.
        bias: Any float type, broadcast likewise. It is added to the scores last.
        score_function: The caller's own change to the scores, on CUDA.
        dropout: The chance that a probability is zeroed. The others are divided by `1 - dropout`.
        seed: An integer or int64 (1), which decides what is dropped. By default it is drawn from
            the framework's generator for the device.
        cu_seqlens_q: (batch + 1). The row at which each packed sequence starts, then the end.
        cu_seqlens_k: The same for k and v.
        seqused_q: (batch). How many of each sequence's first queries are used.
        seqused_k: The same for k and v.
        page_table: (batch, pages of a sequence). k and v are then (pages, page size, heads, dim).
        batch_indices: (batch). The batch entry of k and v, or row of `page_table`, to read.
        left_padding: (batch). Rows to skip before the first key. `seqused_k` counts them.
        q_descale: float32 (batch, kv_heads). Multiplies a float8 q.
        k_descale: The same for k.
        v_descale: The same for v.
        k_scale: float32, shaped like k without its last axis. Multiplies an int8 or int4 k.
        v_scale: The same for v.
        cp_world_size: Key `j` here is key `j * cp_world_size + cp_rank` of its sequence.
        cp_rank: Which of those ranks this is.
        total_seqused_k: (batch). Each sequence's keys over all ranks.
        qv: Shaped like the result. Adds `qv @ v.T` to `q @ k.T`, for multi-head latent attention.
        batch_invariant: Make a row's bits depend on its own query and keys alone.
        quantize: The fast mode, which is lossy: Hopper multiplies 16-bit prompts in 8 bits.
        max_seqlen_q: A hint that no packed sequence has more queries. A wrong one costs only time.
        plan: What `onepass.plan` gave for these lengths and pages.
        sm_margin: How many of a GPU's multiprocessors to leave free, for another stream's work.
        out: Where to write the result. By default it is a new contiguous array of q's type, or of
            bfloat16 if q is float8.
        device: "vulkan" or "vulkan:N" copies NumPy arrays to that GPU, and the results back.
        return_lse: Also return the natural log of each row's softmax denominator, in float32:
            (batch, heads, tokens), or (heads, tokens) for packed queries.

    Returns:
        `out`, shaped like q with v's head size, or `(out, lse)`. A row that sees no key is zero.

    Raises:
        TypeError, ValueError: An argument breaks a rule. Nothing was written.
        NotImplementedError: The device cannot serve the call, or it needs a gradient that
            onepass does not compute. q, k, v, sinks and bias have them in a call without a cache.
        RuntimeError: The CUDA driver or NVRTC is missing, or failed.
    """
    adapter = adapter_of("q", q)
    variant = None
    if mask is not None or bias is not None or score_function is not None or dropout:
        seed = seed_array(adapter, q, seed) if dropout else None
        variant = variant_of(mask, bias, score_function, dropout, seed)
    options = (  # The fields of `Options`, whose constructor would slow every call.
        sinks, alibi_slopes, qv, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k, page_table,
        batch_indices, left_padding, q_descale, k_descale, v_descale, k_scale, v_scale,
        total_seqused_k, plan, window, max_seqlen_q, scale, softcap, causal, align, chunk,
        cp_world_size, cp_rank, batch_invariant, quantize, sm_margin, variant,
    )  # fmt: skip
    if device is not None and adapter is not _adapters.for_numpy:
        raise TypeError("device is only for NumPy arrays: a tensor runs where it is held")
    run = adapter.attention if device is None else adapter.attention_on(device)
    return run(q, k, v, options, out, return_lse)


def plan(q: Array, k: Array, v: Array, *, out: Array | None = None, **options: Any) -> Array:
    """Does once for a step what `attention` would do again in each of its layers.

    It deals the keys to the GPU's blocks, and finds the prefixes that a paged batch shares, so that
    each is read only once. A layer of another shape or mask may use the plan too, and then gains
    only from the prefixes. Make it again whenever the lengths or the pages change. It is made on
    the arrays' device, without waiting for the GPU, and can be captured in a graph.

    Args:
        q: Of the shape and type of the step's. Its values are not read, so it may be uninitialised.
        k: Likewise: any one layer's cache.
        v: Likewise.
        out: An earlier plan for a batch of the same size, to overwrite.
        **options: Those of `attention`. Only the lengths and the page table are read.

    Returns:
        An opaque int32 array, whose size depends only on the batch's.
    """
    result: Array = adapter_of("q", q).plan(q, k, v, options_to_prepare(options), out)
    return result
