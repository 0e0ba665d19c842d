"""The backward pass's workloads, contenders and check. The forward pass is never in its times."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

import onepass
from bench import contenders, workloads
from bench.contenders import Call, Contender
from bench.inputs import Inputs
from bench.reference import Expected, plain_attention
from bench.timing import capture_stream
from bench.workloads import H100_BYTES_PER_SECOND, H100_FLOPS, Workload

ROWS_AT_ONCE = 2048  # Bounds the memory of plain attention's scores.
DOUT_SEED = 1 << 20  # No input set has it.

Gradients = Sequence[Tensor]


class BackwardWorkload(Workload):
    @property
    def flops(self) -> int:
        """Five products where the forward pass has two."""
        return super().flops // (self.dim + self.dim_v) * (3 * self.dim + 2 * self.dim_v)

    @property
    def floor_us(self) -> float:
        outputs = sum(self.query_lengths) * self.heads * self.dim_v
        moved = 2 * (self.input_bytes + outputs * workloads.DTYPES[self.dtype].itemsize)
        return 1e6 * max(self.flops / H100_FLOPS, moved / H100_BYTES_PER_SECOND)


def backward_rows(chosen: Sequence[Workload]) -> list[Workload]:
    return [BackwardWorkload(**asdict(workload)) for workload in chosen if workload.backward]


def dout_for(inputs: Inputs) -> Tensor:
    q = inputs.q
    generator = torch.Generator(q.device).manual_seed(DOUT_SEED)
    return q.new_empty(*q.shape[:-1], inputs.v.shape[-1]).normal_(generator=generator)


@contextmanager
def _on_capture_stream(inputs: Inputs) -> Iterator[None]:
    """Autograd runs a backward pass on the stream of its forward pass."""
    if not inputs.q.is_cuda:
        yield
        return
    torch.cuda.synchronize()
    with torch.cuda.stream(capture_stream()):
        yield
    torch.cuda.synchronize()


def _after_forward(forward: Callable[[Inputs], Callable[[], Gradients]]) -> Call:
    """A call that runs `forward` when it first meets its inputs, and then only what that gave."""

    @cache
    def backward_for(inputs: Inputs) -> Callable[[], Gradients]:
        with _on_capture_stream(inputs):
            return forward(inputs)

    return lambda inputs: backward_for(inputs)()


def ours(workload: Workload) -> Call:
    def forward(inputs: Inputs) -> Callable[[], Gradients]:
        qkv = inputs.q, inputs.k, inputs.v
        options: dict[str, Any] = {
            "causal": workload.causal,
            "window": (workload.window, None),
            "cu_seqlens_q": inputs.cu_seqlens_q,
            "cu_seqlens_k": inputs.cu_seqlens_k,
        }
        out, lse = onepass.attention(*qkv, return_lse=True, **options)
        return partial(onepass.attention_backward, dout_for(inputs), *qkv, out, lse, **options)

    return _after_forward(forward)


def through_autograd(peer: Contender, workload: Workload) -> Call:
    attend = peer(workload)

    def forward(inputs: Inputs) -> Callable[[], Gradients]:
        q, k, v = (x.detach().requires_grad_() for x in (inputs.q, inputs.k, inputs.v))
        out = attend(replace(inputs, q=q, k=k, v=v))
        return partial(torch.autograd.grad, out, (q, k, v), dout_for(inputs), retain_graph=True)

    return _after_forward(forward)


def load_peer(name: str) -> Contender:
    """Raises `ImportError` if the peer is not installed."""
    return partial(through_autograd, contenders.load_peer(name))


class GradientCheck:
    """The accuracy rule in one KV head of the longest sequence, and in one of the last."""

    def __init__(self, workload: Workload, inputs: Inputs) -> None:
        lengths = workload.query_lengths
        self._workload = workload
        self._samples = [
            (lengths.index(max(lengths)), 0),
            (len(lengths) - 1, workload.kv_heads - 1),
        ]
        samples = list(self._sampled(inputs.q, inputs.k, inputs.v, dout_for(inputs)))
        exact, plain = (
            _joined([self._plain_gradients(dtype, *sample) for sample in samples])
            for dtype in (torch.float64, inputs.q.dtype)
        )
        self._expected = [Expected.of(*pair) for pair in zip(exact, plain, strict=True)]

    def fault(self, gradients: Gradients) -> str | None:
        sampled = _joined(list(self._sampled(*gradients)))
        for name, expected, gradient in zip("qkv", self._expected, sampled, strict=True):
            if fault := expected.fault(gradient):
                return f"{fault}, in d{name}"
        return None

    def _sampled(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """For each sample, its part of tensors laid out like q, k, v and, if given, out."""
        queries, keys = self._workload.query_lengths, self._workload.key_lengths
        for index, kv_head in self._samples:
            yield [
                tensor.flatten(0, -3)
                .narrow(0, sum(lengths[:index]), lengths[index])
                .chunk(self._workload.kv_heads, dim=1)[kv_head]
                for tensor, lengths in zip(tensors, (queries, keys, keys, queries), strict=False)
            ]

    def _plain_gradients(self, dtype: torch.dtype, *tensors: Tensor) -> Gradients:
        # Leaves in float64, so that summing the pieces adds no error.
        *leaves, dout = (tensor.double() for tensor in tensors)
        sums = [torch.zeros_like(leaf.requires_grad_()) for leaf in leaves]
        mask: dict[str, Any] = {
            "causal": self._workload.causal,
            "window": (self._workload.window, None),
        }
        for rows in torch.arange(len(dout), device=dout.device).split(ROWS_AT_ONCE):
            out, _ = plain_attention(*(leaf.to(dtype) for leaf in leaves), rows=rows, **mask)
            pieces = torch.autograd.grad(out, leaves, dout[rows].to(dtype))
            sums = [total + piece for total, piece in zip(sums, pieces, strict=True)]
        return [total.to(dtype) for total in sums]


def _joined(samples: Sequence[Gradients]) -> list[Tensor]:
    return [torch.cat(list(parts)) for parts in zip(*samples, strict=True)]
