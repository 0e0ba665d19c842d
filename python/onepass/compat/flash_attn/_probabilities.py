"""`S_dmask`, with which tests learn what dropout dropped. It takes memory for every score."""

from typing import Any

import torch
from torch import Tensor

import onepass


def _weights(q: Tensor, k: Tensor, v: Tensor, keys: int, options: dict[str, Any]) -> Tensor:
    """Shaped like q, but with one entry for each key: attention over the identity's columns."""
    positions = torch.arange(v.shape[-3], device=v.device)
    if (starts := options.get("cu_seqlens_k")) is not None:
        positions = positions - starts[torch.bucketize(positions, starts[1:-1], right=True)]
    columns = torch.arange(v.shape[-1], device=v.device)
    pieces = []
    for first in range(0, max(keys, 1), v.shape[-1]):
        identity = (positions[:, None, None] == first + columns).to(v.dtype)
        pieces.append(onepass.attention(q, k, identity.expand_as(v), **options))
    return torch.cat(pieces, -1)[..., :keys]


@torch.no_grad()
def signed_weights(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    """(batch, heads, queries, keys): `exp(score - its row's greatest)`, negative where dropped."""
    if options.get("page_table") is not None:
        raise NotImplementedError("the dropout mask cannot be returned with a block_table")
    starts_q, starts_k = options.get("cu_seqlens_q"), options.get("cu_seqlens_k")
    keys = k.shape[1] if starts_k is None else int(starts_k.diff().max())
    weights = _weights(q, k, v, keys, options | {"dropout": 0}).float()
    weights /= weights.amax(-1, keepdim=True).clamp_min(torch.finfo().tiny)
    weights = weights.where(_weights(q, k, v, keys, options) > 0, -weights).to(q.dtype)
    if starts_q is not None:
        weights = torch.nn.utils.rnn.pad_sequence(
            list(weights.tensor_split(starts_q.tolist())[1:-1]), batch_first=True
        )
    return weights.transpose(1, 2)
