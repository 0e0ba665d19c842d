"""Paddle tensors, with their autograd and stream, for `onepass.paddle`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import paddle
from paddle import Tensor
from paddle.autograd import PyLayer

from onepass import _native
from onepass._options import ARRAYS, Options, obstacle_to_gradients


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
class Call:
    """A PyLayer looks for tensors inside tuples, but not in here."""

    q: Tensor
    k: Tensor
    v: Tensor
    options: Options

    @property
    def bias(self) -> Any:
        return self.options.variant and self.options.variant.bias

    def tensors(self) -> list[Tensor]:
        variant = self.options.variant
        others = *self.options[:ARRAYS], self.bias, *(variant.arrays if variant else ())
        return [x for x in (self.q, self.k, self.v, *others) if isinstance(x, Tensor)]

    def forward(self, return_lse: bool) -> Any:
        return _native.attention(_FRAMEWORK, self.q, self.k, self.v, self.options, None, return_lse)

    def backward(self, *results: Tensor | None) -> tuple[Tensor, ...]:
        wanted = None, None, None, self.bias is not None and not self.bias.stop_gradient
        return _native.attention_backward(
            _FRAMEWORK, self.q, self.k, self.v, self.options, results, wanted
        )


def _any_needs_gradient(*tensors: object) -> bool:
    return paddle.is_grad_enabled() and any(
        isinstance(x, Tensor) and not x.stop_gradient for x in tensors
    )


class _Attention(PyLayer):  # type: ignore[misc]
    """Its one tensor argument lists those of q, k, v and the bias that want a gradient.

    Given them apart, Paddle rejects each gradient that `paddle.grad` did not ask for, and a
    PyLayer cannot learn which those are.
    """

    @staticmethod
    def forward(context: Any, trainable: list[Tensor], call: Call) -> Any:
        out, lse = call.forward(return_lse=True)
        inputs, results = (call.q, call.k, call.v), (out.detach(), lse.detach())
        context.save_for_backward(*inputs, *results)
        context.options = call.options
        context.versions = [x.inplace_version for x in (*call.tensors(), *results)]
        context.wanted = [not x.stop_gradient for x in inputs] + [True]  # dbias comes if wanted.
        context.set_materialize_grads(False)  # Most losses do not use LSE.
        return out, lse

    @staticmethod
    def backward(context: Any, dout: Tensor | None, dlse: Tensor | None) -> Any:
        q, k, v, out, lse = context.saved_tensor()
        call = Call(q, k, v, context.options)
        # Paddle checks this for its own operators, but not for a PyLayer.
        watched = zip((*call.tensors(), out, lse), context.versions, strict=True)
        if any(x.inplace_version > version for x, version in watched):
            raise RuntimeError(
                "an input or result of attention was changed in place before its backward pass"
            )
        if dout is None:
            dout = paddle.zeros_like(out)
        return (list(compress(attention_backward(call, out, lse, dout, dlse), context.wanted)),)


class _Gradients(PyLayer):  # type: ignore[misc]
    """Without this node, a second derivative would silently lack attention's share."""

    @staticmethod
    def forward(
        context: Any, call: Call, q: Tensor, k: Tensor, v: Tensor, *results: Tensor | None
    ) -> Any:
        """q, k and v are the call's, which Paddle would not find there."""
        return call.backward(*results)

    @staticmethod
    def backward(context: Any, *cotangents: Tensor) -> Any:
        raise NotImplementedError("onepass computes no second derivative")


def _autocast(tensor: Tensor) -> Tensor:
    if isinstance(tensor, Tensor) and tensor.dtype == paddle.float32:
        return tensor.astype(paddle.amp.get_autocast_dtype())
    return tensor


def attention(q: Tensor, k: Tensor, v: Tensor, options: Options, return_lse: bool = False) -> Any:
    """`out` or `(out, lse)`."""
    if paddle.amp.is_autocast_enabled() and options.qv is None:
        q, k, v = map(_autocast, (q, k, v))
    call = Call(q, k, v, options)
    # The native call names an argument that is no tensor.
    if not (_any_needs_gradient(*call.tensors()) and all(isinstance(x, Tensor) for x in (q, k, v))):
        return call.forward(return_lse)
    if obstacle := obstacle_to_gradients(q, k, v, options):
        name = "q_v_" if obstacle == "qv" else obstacle
        raise NotImplementedError(
            f"an argument needs a gradient, but a call with {name} has no backward pass: "
            "call it under paddle.no_grad() if you need none"
        )
    out, lse = _Attention.apply([x for x in (q, k, v, call.bias) if _any_needs_gradient(x)], call)
    return (out, lse) if return_lse else out


def attention_backward(
    call: Call, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor | None = None
) -> tuple[Tensor, ...]:
    """dq, dk, dv and any dbias."""
    if _any_needs_gradient(*call.tensors(), out, lse, dout, dlse):
        return tuple(_Gradients.apply(call, call.q, call.k, call.v, out, lse, dout, dlse))
    return call.backward(out, lse, dout, dlse)
