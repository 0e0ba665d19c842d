"""The gradients of attention, for callers that do their own differentiation."""

from onepass._attention import Array, adapter_of, seed_array
from onepass._options import Alignment, Options, Window
from onepass._variants import Mask, ScoreFunction, variant_of


def attention_backward(
    dout: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    dlse: Array | None = None,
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
    sm_margin: int = 0,
    dq: Array | None = None,
    dk: Array | None = None,
    dv: Array | None = None,
    dbias: Array | bool = False,
) -> tuple[Array, ...]:
    """The gradients of `attention`. The same call gives the same bits.

    PyTorch's autograd calls this for you. Arguments not listed below are the forward call's.

    Args:
        dout: The gradient of `out`, with its shape and type.
        out: The forward call's result. It and `lse` are used as given, so those of a larger set of
            keys give these keys' share of the gradients.
        lse: What `return_lse=True` gave.
        dlse: The gradient of `lse`, with its shape and type. The default is zero.
        seed: With dropout, the one that the forward call was given.
        dq: Where to write q's gradient. By default it is a new contiguous array.
        dk: The same for k.
        dv: The same for v.
        dbias: True for the gradient of the bias, or where to write it.

    Returns:
        `(dq, dk, dv)`, followed by a float32 `dsinks` if there are sinks, and by `dbias` if it was
        asked for. Padding rows, rows that see no key and keys that no query sees get zeros.

    Raises:
        TypeError, ValueError: An argument breaks a rule. Nothing was written.
        NotImplementedError: The device cannot serve the call.
        RuntimeError: The CUDA driver or NVRTC is missing, or failed.
    """
    adapter = adapter_of("q", q)
    variant = None
    if mask is not None or bias is not None or score_function is not None or dropout:
        if dropout and seed is None:
            raise ValueError("dropout needs the seed that the forward call was given")
        seed = seed_array(adapter, q, seed) if dropout else None
        variant = variant_of(mask, bias, score_function, dropout, seed)
    options = Options(
        sinks=sinks, alibi_slopes=alibi_slopes, cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k, seqused_q=seqused_q, seqused_k=seqused_k, window=window,
        causal=causal, align=align, chunk=chunk, scale=scale, softcap=softcap, sm_margin=sm_margin,
        variant=variant,
    )  # fmt: skip
    gradients: tuple[Array, ...] = adapter.attention_backward(
        q, k, v, options, (out, lse, dout, dlse), (dq, dk, dv, dbias)
    )
    return gradients
