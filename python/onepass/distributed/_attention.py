"""The sharded call: its checks, and the choice of a strategy."""

from typing import Any, Literal

import torch
from torch import Tensor

import onepass
from onepass.distributed import _all_to_all, _ring
from onepass.distributed._agreement import Group, agreement, rank_and_size, require_tensors
from onepass.distributed._zigzag import Boundaries, Zigzag, host_boundaries

Strategy = Literal["ring", "all_to_all"]
_STRATEGIES = {"ring": _ring.attention, "all_to_all": _all_to_all.attention}


def choose_strategy(named: Strategy | None, heads: int, kv_heads: int, ranks: int) -> Strategy:
    """By default the ring, which hides its transfers, unless all-to-all sends fewer bytes.

    For each token and each other rank, the ring sends k and v. All-to-all sends a rank's share of
    q, k, v and out.
    """
    if named is None:
        sends_less = heads + kv_heads < kv_heads * ranks
        return "all_to_all" if sends_less and kv_heads % ranks == 0 else "ring"
    if named not in _STRATEGIES:
        raise ValueError(f'strategy must be "ring", "all_to_all" or None, not {named!r}')
    if named == "all_to_all" and heads % ranks:
        raise ValueError(f"all_to_all needs the {ranks} ranks to divide q's {heads} heads")
    return named


def _as_batches(q: Tensor, k: Tensor, v: Tensor, packed: bool) -> list[Tensor]:
    require_tensors(q=q, k=k, v=v)
    for name, x in (("q", q), ("k", k), ("v", v)):
        if x.ndim != (3 if packed else 4):
            raise ValueError(
                f"{name} must be (batch, tokens, heads, dim), or (tokens, heads, dim) with "
                f"cu_seqlens, but is {tuple(x.shape)}"
            )
        if x.shape[:-2] != q.shape[:-2]:
            raise ValueError(
                f"{name} must have q's rows, {tuple(q.shape[:-2])}, not {tuple(x.shape[:-2])}"
            )
        if x.element_size() == 1:
            raise NotImplementedError(f"{name} is {x.dtype}, but only decode takes narrow types")
    return [x[None] if packed else x for x in (q, k, v)]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    group: Group = None,
    cu_seqlens: Boundaries | None = None,
    strategy: Strategy | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sm_margin: int = _ring.SM_MARGIN,
) -> Tensor:
    """This rank's shard of self-attention over the whole sequence, with gradients.

    Every rank of the group must call it, and later run its backward pass if any does.

    Args:
        q: This rank's tokens, as `shard` deals them: (batch, tokens, heads, dim), or
            (tokens, heads, dim) with `cu_seqlens`.
        k: The same tokens. Its heads divide q's.
        v: Shaped like k, but for its head size.
        causal: Hide the keys that come after a query in the whole sequence.
        group: The ranks that share the sequence. The default is all of them.
        cu_seqlens: (documents + 1). Where each document starts in the whole, then the end.
        strategy: "ring" or "all_to_all". By default it is chosen from the heads and the ranks.
        scale: As in `onepass.attention`.
        softcap: Likewise.
        sm_margin: The multiprocessors that the ring's kernels leave free for its transfers.

    Raises:
        ValueError: The ranks disagree, or another rank's arguments break a rule. That rank raises
            what `onepass.attention` would.
    """
    options: dict[str, Any] = {"causal": causal, "scale": scale, "softcap": softcap}
    with agreement("attention", group) as call:
        bounds = host_boundaries(cu_seqlens)
        q, k, v = _as_batches(q, k, v, packed=bounds is not None)
        # A call with no tokens applies every other rule, and shows the type that autocast wants.
        nothing = (x[:, :0] for x in (q, k, v))
        dtype = onepass.attention(*nothing, sm_margin=sm_margin, **options).dtype
        strategy = choose_strategy(strategy, q.shape[2], k.shape[2], rank_and_size(group)[1])
        batch, call.tokens = q.shape[:2]
        call.terms |= options | {"cu_seqlens": bounds, "the batch size": batch}
        for name, x in (("q", q), ("k", k), ("v", v)):
            call.terms[f"{name}'s heads and dim"] = tuple(x.shape[2:])
            call.terms[f"{name}'s need of a gradient"] = x.requires_grad and torch.is_grad_enabled()
        call.terms |= {"the type": (dtype, q.device.type), "strategy": strategy}

    # A dense batch is packed too, with a document for each entry.
    layout = Zigzag.of_shards(call.tokens_by_rank, bounds).repeated(batch)
    q, k, v = (x.to(dtype).flatten(0, 1) for x in (q, k, v))
    if strategy == "ring" and layout.ranks > 1:
        options["sm_margin"] = sm_margin
    out = _STRATEGIES[strategy](q, k, v, layout, group, options)
    return out.unflatten(0, (batch, call.tokens)) if bounds is None else out
