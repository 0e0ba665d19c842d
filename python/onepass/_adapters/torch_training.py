"""What PyTorch's training modes ask of a call: which gradients it needs, and autocast."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd import forward_ad

from onepass._options import ARRAYS, Options, obstacle_to_gradients, serving_feature

_ARRAY_NAMES = ("q", "k", "v", *Options._fields[:ARRAYS])
_DIFFERENTIABLE = ("q", "k", "v", "sinks", "bias")


def _named_tensors(q: Tensor, k: Tensor, v: Tensor, options: Options) -> list[tuple[str, Tensor]]:
    named = list(zip(_ARRAY_NAMES, (q, k, v, *options[:ARRAYS]), strict=True))
    if (variant := options.variant) is not None:
        named += [("bias", variant.bias)]
        named += [(f"the function's {name}", array) for name, array in variant.function_tensors()]
    return [(name, x) for name, x in named if x is not None and isinstance(x, Tensor)]


def needs_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options, out: Tensor | None) -> bool:
    """Raises if the call needs one that onepass does not compute."""
    trainable = [name for name, array in _named_tensors(q, k, v, options) if array.requires_grad]
    if isinstance(out, Tensor) and out.requires_grad:
        trainable.append("out")
    if not (trainable and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return False  # The native call names an argument that is no tensor.
    for name in trainable:
        if name not in _DIFFERENTIABLE:
            raise NotImplementedError(
                f"{name} requires grad, but onepass computes no gradient for it: "
                f"pass {name.split()[-1]}.detach(), or call it under torch.no_grad()"
            )
    if obstacle := "out" if out is not None else obstacle_to_gradients(q, k, v, options):
        raise NotImplementedError(
            f"{trainable[0]} requires grad, but a call with {obstacle} has no backward pass: "
            "call it under torch.no_grad() if you need none"
        )
    variant = options.variant
    if variant is not None and variant.settings.score_body and not variant.settings.derivative:
        raise ValueError(
            f"{trainable[0]} requires grad, so score_function needs its derivative: "
            "give it one, or call it under torch.no_grad()"
        )
    return True


def refuse_tangents(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    for name, array in _named_tensors(q, k, v, options):
        if forward_ad.unpack_dual(array).tangent is not None:
            raise NotImplementedError(
                f"{name} has a forward-mode tangent, but onepass differentiates only in reverse"
            )


def autocast(q: Tensor, k: Tensor, v: Tensor, options: Options) -> Sequence[Tensor]:
    """q, k and v as `scaled_dot_product_attention` casts them. A cache is too large to copy."""
    device = q.device.type
    if not (torch.is_autocast_enabled(device) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return q, k, v
    if serving_feature(k, options):
        return q, k, v
    dtype = torch.get_autocast_dtype(device)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [x.to(dtype) if x.dtype in castable else x for x in (q, k, v)]
