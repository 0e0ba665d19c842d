"""What PyTorch's training modes ask of a call: which gradients it needs, and autocast."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass._backward import MAX_HEAD_SIZE
from onepass._variants import Variant

LENGTHS = 4  # The metadata starts with the lengths, which are all that the backward pass takes.
_SERVING_METADATA = (
    "page_table", "batch_indices", "left_padding", "q_descale", "k_descale", "v_descale",
    "k_scale", "v_scale", "total_seqused_k", "plan",
)  # fmt: skip
METADATA = LENGTHS + len(_SERVING_METADATA)
_CP_WORLD_SIZE, _QUANTIZE = 7, 10  # Their places in the settings.
_DIFFERENTIABLE = ("q", "k", "v", "sinks", "bias")


def _serving_feature(
    k: Tensor, qv: Tensor | None, metadata: Sequence[Tensor | None], settings: Sequence[Any]
) -> str | None:
    """The first thing that makes this a call over a KV cache."""
    if isinstance(k, Tensor) and k.element_size() == 1:
        return "a narrow k"
    if settings[_CP_WORLD_SIZE] not in (1, None):
        return "cp_world_size"
    for name, array in zip(("qv", *_SERVING_METADATA), (qv, *metadata[LENGTHS:]), strict=True):
        if array is not None:
            return name
    return None


def needs_gradients(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, alibi_slopes: Tensor | None,
    sinks: Tensor | None, metadata: Sequence[Tensor | None], settings: Sequence[Any],
    variant: Variant | None, out: Tensor | None,
) -> bool:  # fmt: skip
    """Raises if the call needs one that onepass does not compute."""
    names = ("q", "k", "v", "qv", "alibi_slopes", "sinks", "out", *_SERVING_METADATA)
    arrays = (q, k, v, qv, alibi_slopes, sinks, out, *metadata[LENGTHS:])
    named = list(zip(names, arrays, strict=True))
    if variant is not None:
        named += [("bias", variant.bias)]
        named += [(f"the function's {name}", array) for name, array in variant.function_tensors()]
    trainable = [name for name, array in named if isinstance(array, Tensor) and array.requires_grad]
    if not trainable:
        return False
    for name in trainable:
        if name not in _DIFFERENTIABLE:
            raise NotImplementedError(
                f"{name} requires grad, but onepass computes no gradient for it: "
                f"pass {name.split()[-1]}.detach(), or call it under torch.no_grad()"
            )
    obstacle = "out" if out is not None else _serving_feature(k, qv, metadata, settings)
    if any(isinstance(x, Tensor) and x.ndim > 0 and x.shape[-1] > MAX_HEAD_SIZE for x in (q, v)):
        obstacle = f"a head size above {MAX_HEAD_SIZE}"
    if settings[_QUANTIZE]:
        obstacle = "quantize"
    if obstacle is not None:
        raise NotImplementedError(
            f"{trainable[0]} requires grad, but a call with {obstacle} has no backward pass: "
            "call it under torch.no_grad() if you need none"
        )
    if variant is not None and variant.settings.score_body and not variant.settings.derivative:
        raise ValueError(
            f"{trainable[0]} requires grad, so score_function needs its derivative: "
            "give it one, or call it under torch.no_grad()"
        )
    return True


def refuse_tangents(variant: Variant | None, **arrays: object) -> None:
    if variant is not None:
        arrays = dict(variant.function_tensors(), bias=variant.bias, **arrays)
    for name, array in arrays.items():
        if isinstance(array, Tensor) and forward_ad.unpack_dual(array).tangent is not None:
            raise NotImplementedError(
                f"{name} has a forward-mode tangent, but onepass differentiates only in reverse"
            )


def autocast(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, metadata: Sequence[Tensor | None],
    settings: Sequence[Any],
) -> Sequence[Tensor]:  # fmt: skip
    """q, k and v as `scaled_dot_product_attention` casts them. A cache is too large to copy."""
    device = q.device.type
    if not torch.is_autocast_enabled(device) or _serving_feature(k, qv, metadata, settings):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [x.to(dtype) if isinstance(x, Tensor) and x.dtype in castable else x for x in (q, k, v)]
