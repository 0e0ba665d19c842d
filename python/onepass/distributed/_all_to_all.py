"""All-to-all: ranks trade some tokens of all heads for all tokens of some heads, and trade back.

All tensors here are packed: (tokens, heads, dim).
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import onepass
from onepass.distributed._agreement import Group
from onepass.distributed._zigzag import Zigzag, starts_of


class _Exchange(torch.autograd.Function):
    """Sends `sent[r]` rows to rank r, and takes `received[r]` from it. Gradients go back."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, sent: list[int], received: list[int], group: Group
    ) -> Tensor:
        context.way_back = received, sent, group
        result = x.new_empty(sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _exchange(gradient, *context.way_back), None, None, None


_exchange: Callable[..., Tensor] = _Exchange.apply


def attention(
    q: Tensor, k: Tensor, v: Tensor, layout: Zigzag, group: Group, options: dict[str, Any]
) -> Tensor:
    ranks, tokens = layout.ranks, len(q)
    own, everyones = [tokens] * ranks, layout.tokens_by_rank()
    positions = layout.all_positions().to(q.device)
    in_order = positions.argsort()
    starts = starts_of(layout.chunks.sum(1)).to(q.device, torch.int32)

    def all_tokens(x: Tensor) -> Tensor:
        # A KV head whose queries go to several ranks is copied to each.
        if (copies := ranks // math.gcd(ranks, x.shape[1])) > 1:
            x = x.repeat_interleave(copies, dim=1)
        by_rank = x.unflatten(1, (ranks, x.shape[1] // ranks)).transpose(0, 1).flatten(0, 1)
        return _exchange(by_rank, own, everyones, group).index_select(0, in_order)

    q, k, v = (all_tokens(x) for x in (q, k, v))
    out = onepass.attention(q, k, v, cu_seqlens_q=starts, cu_seqlens_k=starts, **options)
    returned = _exchange(out.index_select(0, positions), everyones, own, group)
    return returned.view(ranks, tokens, *out.shape[1:]).transpose(0, 1).flatten(1, 2)
