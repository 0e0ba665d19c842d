"""From a whole sequence to a rank's shard, and back."""

import torch
import torch.distributed as dist
from torch import Tensor

from onepass.distributed._agreement import Group, agreement, rank_and_size, require_tensors
from onepass.distributed._zigzag import Boundaries, Zigzag, host_boundaries


def _token_axis(x: Tensor, dim: int | None, packed: bool) -> int:
    require_tensors(x=x)
    if dim is None:
        dim = 0 if packed else 1
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim must be an axis of x, but is {dim} and x has {x.ndim}")
    return dim % x.ndim


def gathered(x: Tensor, group: Group) -> list[Tensor]:
    """Every rank's `x`. They have one shape."""
    x = x.detach().contiguous()
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return parts


def shard(
    x: Tensor, *, group: Group = None, cu_seqlens: Boundaries | None = None, dim: int | None = None
) -> Tensor:
    """A copy of this rank's tokens of `x`. It does not communicate.

    Args:
        x: Anything with an axis of tokens: ids, positions, labels or activations.
        group: The ranks that share the sequence. The default is all of them.
        cu_seqlens: (documents + 1). Where each packed document starts in `x`, then the end.
        dim: The axis of tokens. The default is 1, or 0 with `cu_seqlens`.
    """
    rank, size = rank_and_size(group)
    dim = _token_axis(x, dim, packed=cu_seqlens is not None)
    bounds = host_boundaries(cu_seqlens) or [0, x.shape[dim]]
    if bounds[-1] != x.shape[dim]:
        raise ValueError(f"cu_seqlens must end at x's {x.shape[dim]} tokens, not at {bounds[-1]}")
    return x.index_select(dim, Zigzag.of(bounds, size).positions(rank).to(x.device))


def unshard(
    x: Tensor, *, group: Group = None, cu_seqlens: Boundaries | None = None, dim: int | None = None
) -> Tensor:
    """The whole sequence, on every rank. All must call it, with the options that `shard` had.

    The gradient of `x` is this rank's part of the result's, which is right when every rank goes on
    to compute the same loss.
    """
    with agreement("unshard", group) as call:
        dim = _token_axis(x, dim, packed=cu_seqlens is not None)
        bounds = host_boundaries(cu_seqlens)
        x = x.movedim(dim, 0)
        call.tokens = len(x)
        call.terms |= {
            "dim": dim,
            "cu_seqlens": bounds,
            "x's other axes": tuple(x.shape[1:]),
            "x's type": (x.dtype, x.device.type),
        }
    layout = Zigzag.of_shards(call.tokens_by_rank, bounds)
    padding = x.new_zeros(max(call.tokens_by_rank) - len(x), *x.shape[1:])
    parts = gathered(torch.cat([x, padding]), group)
    parts[dist.get_rank(group)] = x  # This carries the gradient.
    joined = torch.cat([part[:n] for part, n in zip(parts, call.tokens_by_rank, strict=True)])
    return joined.movedim(0, dim).index_select(dim, layout.all_positions().argsort().to(x.device))
