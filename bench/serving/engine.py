"""Runs steps: prompts eagerly, and decode from CUDA graphs."""

from collections.abc import Callable, Sequence
from itertools import accumulate

import numpy as np
import torch

from bench.contenders import Contender
from bench.reference import SampledCheck
from bench.serving.model import PAGE, Model, Step
from bench.serving.requests import Request
from bench.timing import captured

GRAPH_SPACING = 8  # A decode batch is padded to a multiple of this.

Batch = Sequence[tuple[Request, int]]  # Each request, with how many of its tokens the step takes.


class Engine:
    """A seat owns enough shuffled pages for a whole request, so none is ever preempted."""

    def __init__(self, model: Model, contender: Contender, seats: int) -> None:
        self.model, self.seats = model, seats
        self._contender = contender
        pages = np.random.default_rng(0).permutation(len(model.layers[0].k_cache))
        self._pages_of_seat = pages.reshape(seats, -1).astype(np.int32)
        sizes = range(GRAPH_SPACING, seats + GRAPH_SPACING, GRAPH_SPACING)
        self._decoders = {size: self._decoder(size) for size in sizes}

    def next_tokens(self, batch: Batch) -> list[int]:
        """Returns once the device has finished the step."""
        if all(count == 1 for _, count in batch):
            padding = -len(batch) % GRAPH_SPACING
            tokens = self._decoders[len(batch) + padding](self._step(batch, padding))
        else:
            step = self._step(batch).to(self.model.device)
            tokens = self.model.next_tokens(step, self._contender)
        return tokens.tolist()[: len(batch)]

    def fault(self, batch: Batch) -> str | None:
        """What is wrong with the contender's attention over the first layer's cache."""
        step, layer, shape = self._step(batch), self.model.layers[0], self.model.shape
        workload = self.model.workload(step.query_lengths, tuple(step.seqused_k.tolist()))
        q = layer.k_cache.new_empty(len(step.tokens), shape.heads, shape.head_dim).normal_()
        inputs = self.model.attention_inputs(q, layer, step.to(self.model.device), workload.ragged)
        return SampledCheck(workload, inputs).fault(self._contender(workload)(inputs))

    def _step(self, batch: Batch, padding: int = 0) -> Step:
        """On the host. A padding sequence has one token, which is not stored, and one key."""
        tokens: list[int] = []
        positions: list[int] = []
        for request, count in batch:
            tokens += request.tokens[request.cached : request.cached + count]
            positions += range(request.cached, request.cached + count)
        lengths = [count for _, count in batch]
        table = self._pages_of_seat[[request.seat for request, _ in batch] + [0] * padding]
        page, row = np.divmod(np.array(positions, np.int32), PAGE)
        slots = table[np.repeat(np.arange(len(batch)), lengths), page] * PAGE + row

        def padded(values: list[int], filler: int) -> torch.Tensor:
            return torch.from_numpy(np.array(values + [filler] * padding, np.int32))

        lengths += [1] * padding
        return Step(
            query_lengths=tuple(lengths),
            tokens=padded(tokens, 0),
            positions=padded(positions, 0),
            slots=padded(slots.tolist(), -1),
            cu_seqlens_q=torch.tensor([0, *accumulate(lengths)], dtype=torch.int32),
            seqused_k=padded([request.cached + count for request, count in batch], 1),
            page_table=torch.from_numpy(table),
        )

    def _decoder(self, size: int) -> Callable[[Step], torch.Tensor]:
        """One graph serves every decode step of this size, from copies of the step's tensors."""
        held = self._step([], padding=size).to(self.model.device)
        result = torch.zeros_like(held.tokens)

        def forward() -> None:
            result.copy_(self.model.next_tokens(held, self._contender))

        replay = captured(forward).replay if result.is_cuda else forward

        def decode(step: Step) -> torch.Tensor:
            for kept, new in zip(held.tensors, step.tensors, strict=True):
                kept.copy_(new, non_blocking=True)
            replay()
            return result

        return decode
