"""A Llama with random weights, whose attention is a contender's."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import linear, rms_norm, silu

import onepass
from bench.contenders import Contender, Planned
from bench.inputs import Inputs
from bench.workloads import DTYPES, Workload

PAGE = 16
ROTARY_BASE = 500_000


@dataclass(frozen=True)
class Shape:
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    feed_forward: int
    vocabulary: int
    dtype: str = "bf16"


SHAPES = {
    "llama-3-8b": Shape(32, 32, 8, 128, feed_forward=14336, vocabulary=128256),
    "tiny": Shape(2, 4, 2, 128, feed_forward=64, vocabulary=256),
}


@dataclass(frozen=True)
class Step:
    """What one forward pass reads. Its tensors are int32."""

    query_lengths: tuple[int, ...]
    tokens: Tensor  # These three have an entry for each token.
    positions: Tensor
    slots: Tensor
    cu_seqlens_q: Tensor
    seqused_k: Tensor
    page_table: Tensor

    @property
    def tensors(self) -> list[Tensor]:
        return [value for value in vars(self).values() if isinstance(value, Tensor)]

    def to(self, device: str) -> "Step":
        return Step(self.query_lengths, *(tensor.to(device) for tensor in self.tensors))


@dataclass(frozen=True)
class Layer:
    qkv: Tensor
    output: Tensor
    gate_and_up: Tensor
    down: Tensor
    k_cache: Tensor
    v_cache: Tensor


class Model:
    """The cache starts full of random values, which stand for any request already in flight."""

    def __init__(self, shape: Shape, pages: int, longest: int, device: str) -> None:
        generator = torch.Generator(device).manual_seed(0)

        def normal(*size: int, deviation: float = 1) -> Tensor:
            values = torch.empty(size, dtype=DTYPES[shape.dtype], device=device)
            return values.normal_(std=deviation, generator=generator)

        def weights(outputs: int, inputs: int) -> Tensor:
            return normal(outputs, inputs, deviation=inputs**-0.5)

        self.shape, self.device = shape, device
        width = shape.heads * shape.head_dim
        self.embedding = normal(shape.vocabulary, width)
        self.unembedding = weights(shape.vocabulary, width)
        self.layers = [
            Layer(
                qkv=weights(width + 2 * shape.kv_heads * shape.head_dim, width),
                output=weights(width, width),
                gate_and_up=weights(2 * shape.feed_forward, width),
                down=weights(width, shape.feed_forward),
                k_cache=normal(pages, PAGE, shape.kv_heads, shape.head_dim),
                v_cache=normal(pages, PAGE, shape.kv_heads, shape.head_dim),
            )
            for _ in range(shape.layers)
        ]
        speeds = ROTARY_BASE ** -(torch.arange(0, shape.head_dim, 2) / shape.head_dim)
        angles = torch.outer(torch.arange(longest), speeds)
        self._turns = torch.polar(torch.ones_like(angles), angles).to(device)

    def workload(self, query_lengths: tuple[int, ...], key_lengths: tuple[int, ...]) -> Workload:
        shape = self.shape
        sizes = (shape.heads, shape.kv_heads, shape.head_dim, shape.head_dim)
        return Workload(
            "step",
            "serving",
            query_lengths,
            key_lengths,
            *sizes,
            True,
            dtype=shape.dtype,
            page=PAGE,
        )

    @staticmethod
    def attention_inputs(q: Tensor, layer: Layer, step: Step, packed: bool) -> Inputs:
        return Inputs(
            q if packed else q.unflatten(0, (len(step.query_lengths), -1)),
            layer.k_cache,
            layer.v_cache,
            cu_seqlens_q=step.cu_seqlens_q if packed else None,
            seqused_k=step.seqused_k,
            page_table=step.page_table,
        )

    def next_tokens(self, step: Step, contender: Contender) -> Tensor:
        """The likeliest token after each sequence's last. The host reads none of the tensors."""
        heads, kv_heads = self.shape.heads, self.shape.kv_heads
        capacities = (step.page_table.shape[1] * PAGE,) * len(step.query_lengths)
        workload = self.workload(step.query_lengths, capacities)
        packed = workload.ragged
        attention = contender(workload)
        assert isinstance(attention, Planned)

        plan = None
        hidden = self.embedding[step.tokens]
        turns = self._turns[step.positions, None]
        for layer in self.layers:
            qkv = linear(_normalised(hidden), layer.qkv).unflatten(1, (heads + 2 * kv_heads, -1))
            q, k = _turned(qkv[:, :-kv_heads], turns).split([heads, kv_heads], dim=1)
            onepass.write_cache(k, qkv[:, -kv_heads:], layer.k_cache, layer.v_cache, step.slots)
            inputs = self.attention_inputs(q, layer, step, packed)
            if plan is None:
                plan = attention.make_plan(inputs)
            hidden.addmm_(attention.attend(inputs, plan).view_as(hidden), layer.output.T)
            gate, up = linear(_normalised(hidden), layer.gate_and_up).chunk(2, dim=1)
            hidden.addmm_(silu(gate).mul_(up), layer.down.T)
        last = hidden[step.cu_seqlens_q[1:] - 1]
        return linear(_normalised(last), self.unembedding).argmax(-1)


def _normalised(hidden: Tensor) -> Tensor:
    return rms_norm(hidden, hidden.shape[-1:], eps=1e-5)


def _turned(heads: Tensor, turns: Tensor) -> Tensor:
    pairs = torch.view_as_complex(heads.float().unflatten(-1, (-1, 2)))
    return torch.view_as_real(pairs * turns).flatten(-2).to(heads.dtype)
