"""A call's options, in the one form that the adapters, the operators and the bindings take."""

from typing import Any, Literal, NamedTuple

from onepass._variants import Variant

Alignment = Literal["bottom_right", "top_left"]
Window = tuple[int | None, int | None]

MAX_HEAD_SIZE_FOR_GRADIENTS = 256


class Options(NamedTuple):
    """Those of `onepass.attention`: the arrays, the settings, and the variant.

    The bindings read them by place, so they also take a plain tuple, which is made faster.
    """

    sinks: Any = None
    alibi_slopes: Any = None
    qv: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_k: Any = None
    seqused_q: Any = None
    seqused_k: Any = None
    page_table: Any = None
    batch_indices: Any = None
    left_padding: Any = None
    q_descale: Any = None
    k_descale: Any = None
    v_descale: Any = None
    k_scale: Any = None
    v_scale: Any = None
    total_seqused_k: Any = None
    plan: Any = None

    window: Window | None = None
    max_seqlen_q: Any = None
    scale: float | None = None
    softcap: float | None = None
    causal: bool = False
    align: Alignment = "bottom_right"
    chunk: int | None = None
    cp_world_size: int = 1
    cp_rank: int = 0
    batch_invariant: bool = False
    quantize: bool = False
    sm_margin: int = 0

    variant: Variant | None = None


PlainOptions = tuple[Any, ...]  # An `Options`, or a tuple of its fields.
ARRAYS = Options._fields.index("window")  # How many fields are arrays.
# Those that only a call over a KV cache has.
SERVING_ARRAYS = ("qv", *Options._fields[Options._fields.index("page_table") : ARRAYS])

_NOT_FOR_PREPARATION = ("mask", "bias", "score_function", "dropout", "seed", "return_lse", "device")


def options_to_prepare(keywords: dict[str, Any], variant: Variant | None = None) -> Options:
    """What a plan or a mask's tiles depend on, out of `onepass.attention`'s keywords."""
    kept = {name: value for name, value in keywords.items() if name not in _NOT_FOR_PREPARATION}
    return Options(**kept, variant=variant)


def obstacle_to_gradients(q: Any, k: Any, v: Any, options: Options) -> str | None:
    """What leaves a call on tensors of PyTorch or Paddle with no backward pass, if anything."""
    if feature := serving_feature(k, options):
        return feature
    if options.quantize:
        return "quantize"
    if (q.element_size(), min(k.element_size(), v.element_size())) == (4, 2):
        return "a float32 q over a 16-bit k or v"
    if max((0, *q.shape[-1:], *v.shape[-1:])) > MAX_HEAD_SIZE_FOR_GRADIENTS:
        return f"a head size above {MAX_HEAD_SIZE_FOR_GRADIENTS}"
    return None


def serving_feature(k: Any, options: Options) -> str | None:
    """The first thing that makes this a call over a KV cache."""
    if k.element_size() == 1:
        return "a narrow k"
    if options.cp_world_size not in (1, None):
        return "cp_world_size"
    for name in SERVING_ARRAYS:
        if getattr(options, name) is not None:
            return name
    return None
