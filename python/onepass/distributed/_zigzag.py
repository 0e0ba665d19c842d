"""Which tokens each rank holds.

Every document is cut into two chunks for each rank. Rank `r` holds the `r`-th from the start, its
early chunk, and the `r`-th from the end, its late one. Under a causal mask the late chunk's extra
keys make up for those that the early chunk lacks, so every rank has the same work.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor

Boundaries = Tensor | Sequence[int]


def host_boundaries(cu_seqlens: Boundaries | None) -> list[int] | None:
    if cu_seqlens is None:
        return None
    given = torch.as_tensor(cu_seqlens)
    if given.ndim != 1 or given.dtype not in (torch.int32, torch.int64):
        raise TypeError("cu_seqlens must have one axis of int32 or int64")
    bounds: list[int] = given.tolist()
    if len(bounds) < 2 or bounds[0] != 0 or any(end < begin for begin, end in pairwise(bounds)):
        raise ValueError("cu_seqlens must have 2 or more entries, start at 0 and never decrease")
    return bounds


def starts_of(lengths: Tensor) -> Tensor:
    """Where each length starts, then the end."""
    return torch.cat([lengths.new_zeros(1), lengths.flatten().cumsum(0)])


@dataclass(frozen=True)
class Zigzag:
    chunks: Tensor  # (documents, 2 * ranks): the lengths in sequence order, on the CPU.

    @staticmethod
    def of(bounds: Sequence[int], ranks: int) -> "Zigzag":
        edges = torch.tensor(bounds, device="cpu")[:, None]
        lengths, count = edges.diff(dim=0), 2 * ranks
        # A document deals its spare tokens from the chunk at which the last one stopped, so that
        # the shards differ by at most one token, however many documents there are.
        turn = (torch.arange(count, device="cpu") - edges[:-1]) % count
        return Zigzag(lengths // count + (turn < lengths % count))

    @staticmethod
    def of_shards(tokens_by_rank: list[int], bounds: Sequence[int] | None) -> "Zigzag":
        """The layout that these shards came from. With no bounds, they are of one document."""
        layout = Zigzag.of(bounds or [0, sum(tokens_by_rank)], len(tokens_by_rank))
        if tokens_by_rank != layout.tokens_by_rank():
            raise ValueError(
                f"the ranks hold {tokens_by_rank} tokens, but onepass.distributed.shard gives them "
                f"{layout.tokens_by_rank()}: use it, with the same cu_seqlens as here"
            )
        return layout

    @property
    def ranks(self) -> int:
        return self.chunks.shape[1] // 2

    def repeated(self, batch: int) -> "Zigzag":
        """The layout of a dense batch whose first two axes are joined."""
        return Zigzag(self.chunks.repeat(batch, 1))

    def held_by(self, rank: int) -> Tensor:
        """(documents, 2): the lengths of the early and late chunks, in the shard's order."""
        return self.chunks[:, [rank, -1 - rank]]

    def tokens_by_rank(self) -> list[int]:
        return [int(self.held_by(rank).sum()) for rank in range(self.ranks)]

    def positions(self, rank: int) -> Tensor:
        """Where each token of a shard lies in the whole."""
        lengths = self.held_by(rank).flatten()
        in_whole = starts_of(self.chunks)[:-1].view_as(self.chunks)[:, [rank, -1 - rank]]
        shifts = (in_whole.flatten() - starts_of(lengths)[:-1]).repeat_interleave(lengths)
        return shifts + torch.arange(len(shifts), device="cpu")

    def all_positions(self) -> Tensor:
        """The same for the shards joined in the order of their ranks."""
        return torch.cat([self.positions(rank) for rank in range(self.ranks)])
