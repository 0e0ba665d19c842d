"""The ring: queries stay, and each rank's keys and values visit every other rank in turn.

All tensors here are packed: (tokens, heads, dim).
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import once_differentiable

import onepass
from onepass.distributed._agreement import Group
from onepass.distributed._zigzag import Zigzag, starts_of

Keywords = dict[str, Any]
SM_MARGIN = 4  # The default.
_KEYS_TAG, _GRADIENTS_TAG = 0, 2  # Each takes two tags: k's and v's.


@dataclass(frozen=True)
class Step:
    """One rank's queries over the keys of `source`, in one call."""

    source: int
    tokens: int
    options: Keywords


def _lengths(layout: Zigzag, rank: int, source: int, causal: bool) -> dict[str, Tensor]:
    """Leaves out the pairs of chunks that the mask hides. Only a rank's own keys need the mask."""
    queries, keys = layout.held_by(rank), layout.held_by(source)
    if causal and source > rank:
        # Both of the source's chunks lie between ours. So each of ours becomes a sequence: the
        # early one has no keys, and the late one has them all.
        seen = torch.stack([torch.zeros_like(keys[:, 0]), keys.sum(1)], dim=1)
        return {"cu_seqlens_q": starts_of(queries), "cu_seqlens_k": starts_of(seen)}
    lengths = {"cu_seqlens_q": starts_of(queries.sum(1)), "cu_seqlens_k": starts_of(keys.sum(1))}
    if causal and source < rank:
        # The source's early chunk lies before both of ours, and its late chunk after both.
        lengths["seqused_k"] = keys[:, 0]
    return lengths


def schedule(layout: Zigzag, rank: int, device: torch.device, options: Keywords) -> list[Step]:
    """Made ahead, since copying lengths to a GPU would make each step wait for the last."""
    steps, tokens = [], layout.tokens_by_rank()
    for distance in range(layout.ranks):
        source = (rank - distance) % layout.ranks
        lengths = _lengths(layout, rank, source, options["causal"])
        on_device = {name: each.to(device, torch.int32) for name, each in lengths.items()}
        mask = {"causal": options["causal"] and source == rank}
        steps.append(Step(source, tokens[source], options | on_device | mask))
    return steps


class _Transfer:
    """Starts sending tensors to the next rank, and receiving the previous rank's."""

    def __init__(self, sent: Sequence[Tensor], incoming: int, group: Group, tag: int) -> None:
        rank, ranks = dist.get_rank(group), dist.get_process_group_ranks(group or dist.group.WORLD)
        self._sent = [x.contiguous() for x in sent]
        self._received = [x.new_empty(incoming, *x.shape[1:]) for x in sent]
        directions = (
            (dist.isend, self._sent, ranks[(rank + 1) % len(ranks)]),
            (dist.irecv, self._received, ranks[rank - 1]),
        )
        # As one batch, or NCCL would have every rank wait in its send.
        operations = [
            dist.P2POp(operation, x, peer, group, tag + index)
            for operation, tensors, peer in directions
            for index, x in enumerate(tensors)
            if x.numel()
        ]
        self._requests = dist.batch_isend_irecv(operations) if operations else []

    def wait(self) -> list[Tensor]:
        """What was received. The transfer then holds no memory."""
        while self._requests:
            self._requests.pop().wait()
        received, self._sent, self._received = self._received, [], []
        return received


def _visits(
    k: Tensor, v: Tensor, steps: Sequence[Step], group: Group
) -> Iterator[tuple[Tensor, Tensor]]:
    """Each step's k and v. The next step's are on their way while the caller works on these."""
    for following in steps[1:]:
        transfer = _Transfer((k, v), following.tokens, group, _KEYS_TAG)
        yield k, v
        k, v = transfer.wait()
    yield k, v


def forward(
    q: Tensor, visits: Iterable[tuple[Tensor, Tensor]], steps: Sequence[Step]
) -> tuple[Tensor, Tensor]:
    """One rank's kernels and merges. The running result is float32, and is rounded at the end."""
    parts = (
        onepass.attention(q, k, v, return_lse=True, **step.options)
        for (k, v), step in zip(visits, steps, strict=True)
    )
    out, lse = next(parts)
    out = out.float()
    for part, part_lse in parts:
        onepass.merge([out, part], [lse, part_lse], out=out, lse=lse)
    return out.to(q.dtype), lse


def _gradients(
    dout: Tensor, q: Tensor, own_k: Tensor, own_v: Tensor, out: Tensor, lse: Tensor,
    steps: Sequence[Step], group: Group,
) -> list[Tensor]:  # fmt: skip
    """The float32 sums of dk and dv follow their keys a step behind, and end at their owner."""
    dq = torch.zeros_like(q, dtype=torch.float32)
    visits, sums = _visits(own_k, own_v, steps, group), None
    for (k, v), step, following in zip(visits, steps, [*steps[1:], steps[0]], strict=True):
        shares = onepass.attention_backward(dout, q, k, v, out, lse, **step.options)
        dq += shares[0]
        if sums is None:
            dk, dv = shares[1].float(), shares[2].float()
        else:
            dk, dv = sums.wait()
            dk += shares[1]
            dv += shares[2]
        sums = _Transfer((dk, dv), following.tokens, group, _GRADIENTS_TAG)
        del shares  # Or it would outlive the allocation of the next step's.
    assert sums is not None
    return [each.to(q.dtype) for each in (dq, *sums.wait())]


def backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, steps: Sequence[Step],
    group: Group,
) -> list[Tensor]:  # fmt: skip
    """Beyond two ranks, one visitor arrives while another is still in use.

    Half of the heads then go round at a time, which more than pays for that visitor's memory.
    """
    kv_heads, heads = k.shape[1], q.shape[1]
    if len(steps) == 2 or kv_heads == 1:
        return _gradients(dout, q, k, v, out, lse, steps, group)
    kv_cut = kv_heads // 2
    cut = kv_cut * heads // kv_heads
    halves = [
        _gradients(dout[:, h], q[:, h], k[:, kv], v[:, kv], out[:, h], lse[h], steps, group)
        for h, kv in ((slice(cut), slice(kv_cut)), (slice(cut, None), slice(kv_cut, None)))
    ]
    return [torch.cat(pair, dim=1) for pair in zip(*halves, strict=True)]


class _Ring(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, q: Tensor, k: Tensor, v: Tensor, steps: list[Step], group: Group
    ) -> Tensor:
        out, lse = forward(q, _visits(k, v, steps, group), steps)
        context.save_for_backward(q, k, v, out, lse)
        context.steps, context.group = steps, group
        return out

    @staticmethod
    @once_differentiable
    def backward(context: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = context.saved_tensors
        return *backward(dout, q, k, v, out, lse, context.steps, context.group), None, None


_attend: Callable[..., Tensor] = _Ring.apply


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Zigzag, group: Group, options: Keywords
) -> Tensor:
    steps = schedule(layout, dist.get_rank(group), q.device, options)
    if len(steps) > 1:
        return _attend(q, k, v, steps, group)
    out: Tensor = onepass.attention(q, k, v, **steps[0].options)  # A rank cannot send to itself.
    return out
