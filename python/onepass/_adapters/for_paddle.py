"""Paddle tensors, with their autograd and stream, for `onepass.paddle`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from onepass import _native
from onepass._attention import Alignment, Window
from onepass._backward import MAX_HEAD_SIZE
from onepass._variants import Variant, variant_of


def _export(name: str, tensor: Tensor) -> tuple[object, None]:
    if not tensor.is_dense():
        raise TypeError(f"{name} must be a dense tensor, not a sparse or distributed one")
    # Unlike `__dlpack__`, this takes tensors that need gradients and leaves the streams alone.
    return paddle.utils.dlpack.to_dlpack(tensor), None


def _empty(like: Tensor, shape: Sequence[int], dtype: str | None = None) -> Tensor:
    return paddle.empty(shape, dtype or like.dtype, device=like.place)


def _current_stream(device: int) -> int:
    return int(paddle.device.current_stream(paddle.CUDAPlace(device)).stream_base.cuda_stream)


_FRAMEWORK = _native.Framework(
    array_name="paddle.Tensor",
    array_type=Tensor,
    export_array=_export,
    empty_like=lambda like: _empty(like, like.shape),
    empty=_empty,
    current_stream=_current_stream,
    use_exchange=False,  # It would pass over the check in `_export`.
)


def new_seed(like: Tensor) -> Tensor:
    high, low = paddle.randint(0, 2**31 - 1, [2, 1], "int64")  # Its bounds must fit 32 bits.
    return (high * 2**31 + low).to(like.place)


@dataclass(frozen=True)
class Options:
    """The arguments of `onepass.attention` that Paddle's interfaces can express."""

    causal: bool
    scale: float | None
    align: Alignment = "top_left"
    window: Window | None = None
    softcap: float | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: int | None = None
    qv: Tensor | None = None
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    mask: object = None
    bias: Tensor | None = None
    dropout: float = 0
    seed: Tensor | None = None  # Needed with dropout.

    def variant(self) -> Variant | None:
        if self.mask is None and self.bias is None and not self.dropout:
            return None
        return variant_of(self.mask, self.bias, None, self.dropout, self.seed)

    def read_in_both_passes(self) -> tuple[Tensor | None, ...]:
        variant = self.variant()
        return *self.lengths(), self.bias, *(variant.arrays if variant else ())

    def lengths(self) -> tuple[Tensor | None, ...]:
        return self.cu_seqlens_q, self.cu_seqlens_k, None, None

    def descales(self) -> tuple[Tensor | None, ...]:
        return self.q_descale, self.k_descale, self.v_descale

    def scoring(self) -> tuple[object, ...]:
        return bool(self.causal), self.align, self.window, None, self.scale, self.softcap, 0


def _forward(q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool) -> Any:
    pages, scales_and_plan = (None,) * 3, (None,) * 4
    metadata = (*options.lengths(), *pages, *options.descales(), *scales_and_plan)
    settings = (*options.scoring(), 1, 0, False, False, options.max_seqlen_q)
    variant = options.variant()
    return _native.attention(
        _FRAMEWORK, q, k, v, options.qv, None, None, metadata, settings, variant, None, return_lse
    )


def _backward(options: Options, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    wanted = None, None, None, options.bias is not None and not options.bias.stop_gradient
    return _native.attention_backward(
        _FRAMEWORK, (*inputs, None, None), options.lengths(), options.scoring(), options.variant(),
        wanted,
    )  # fmt: skip


def _any_needs_gradient(*tensors: object) -> bool:
    return paddle.is_grad_enabled() and any(
        isinstance(x, Tensor) and not x.stop_gradient for x in tensors
    )


def _versions(*tensors: Tensor | None) -> list[int]:
    return [0 if x is None else x.inplace_version for x in tensors]


@dataclass(frozen=True)
class _Inputs:
    """A PyLayer looks for tensors inside tuples, but not in here."""

    q: Tensor
    k: Tensor
    v: Tensor


class _Attention(PyLayer):  # type: ignore[misc]
    """Its one tensor argument lists those of q, k, v and the bias that want a gradient.

    Given them apart, Paddle rejects each gradient that `paddle.grad` did not ask for, and a
    PyLayer cannot learn which those are.
    """

    @staticmethod
    def forward(context: Any, trainable: list[Tensor], inputs: _Inputs, options: Options) -> Any:
        q, k, v = inputs.q, inputs.k, inputs.v
        out, lse = _forward(q, k, v, options, return_lse=True)
        saved = q, k, v, out.detach(), lse.detach()
        context.save_for_backward(*saved)
        context.options = options
        context.versions = _versions(*saved, *options.read_in_both_passes())
        context.wanted = [not x.stop_gradient for x in (q, k, v)] + [True]  # dbias comes if wanted.
        context.set_materialize_grads(False)  # Most losses do not use LSE.
        return out, lse

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        q, k, v, out, lse = saved = context.saved_tensor()
        # Paddle checks this for its own operators, but not for a PyLayer.
        versions = _versions(*saved, *context.options.read_in_both_passes())
        if any(now > then for now, then in zip(versions, context.versions, strict=True)):
            raise RuntimeError(
                "an input or result of attention was changed in place before its backward pass"
            )
        if dout is None:
            dout = paddle.zeros_like(out)
        gradients = attention_backward(context.options, dout, dlse, q, k, v, out, lse)
        return (list(compress(gradients, context.wanted)),)


class _Gradients(PyLayer):  # type: ignore[misc]
    """Without this node, a second derivative would silently lack attention's share."""

    @staticmethod
    def forward(context: Any, options: Options, *inputs: Tensor | None) -> Any:
        return _backward(options, *inputs)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        raise NotImplementedError("onepass computes no second derivative")


def _autocast(tensor: Tensor | None) -> Any:
    if isinstance(tensor, Tensor) and tensor.dtype == paddle.float32:
        return tensor.astype(paddle.amp.get_autocast_dtype())
    return tensor


def _refuse_missing_gradients(q: Tensor, k: Tensor, v: Tensor, options: Options) -> None:
    tensors = [x for x in (q, k, v) if isinstance(x, Tensor) and x.ndim > 0]
    obstacles = {
        "q_v_": options.qv is not None,
        "descales": any(x is not None for x in options.descales()),
        "8-bit inputs": any(x.element_size() == 1 for x in tensors),
        f"a head size above {MAX_HEAD_SIZE}": any(x.shape[-1] > MAX_HEAD_SIZE for x in tensors),
    }
    for obstacle, present in obstacles.items():
        if present:
            raise NotImplementedError(
                f"an argument needs a gradient, but a call with {obstacle} has no backward pass: "
                "call it under paddle.no_grad() if you need none"
            )


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool = False) -> Any:
    """`out` or `(out, lse)`."""
    if paddle.amp.is_autocast_enabled() and options.qv is None:
        q, k, v = map(_autocast, (q, k, v))
    if not _any_needs_gradient(q, k, v, options.bias, options.qv, *options.descales()):
        return _forward(q, k, v, options, return_lse)
    _refuse_missing_gradients(q, k, v, options)
    trainable = [x for x in (q, k, v, options.bias) if _any_needs_gradient(x)]
    out, lse = _Attention.apply(trainable, _Inputs(q, k, v), options)
    return (out, lse) if return_lse else out


def attention_backward(options: Options, *inputs: Tensor | None) -> tuple[Tensor, ...]:
    """dq, dk, dv and any dbias, given dout, dlse, q, k, v, out and lse."""
    is_recorded = _any_needs_gradient(*inputs, options.bias)
    return tuple((_Gradients.apply if is_recorded else _backward)(options, *inputs))
