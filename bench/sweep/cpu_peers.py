"""PyTorch and ggml on the rows that their interfaces lack, as a careful user would call them.

Each gets contiguous copies of the keys that are seen, and a mask that is ready, outside its time.
"""

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import groupby

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from bench.contenders import Call
from bench.ggml import Ggml, Layers
from bench.inputs import Inputs, packed
from bench.reference import visible_keys
from bench.workloads import Workload

MOST_MASK_ENTRIES = 1 << 25

Run = Callable[[], Tensor]
# From (batch, tokens, heads, dim) tensors, and which keys each query sees.
Prepare = Callable[[Tensor, Tensor, Tensor, Tensor], Run]


def _batches(workload: Workload, inputs: Inputs) -> Iterator[tuple[Tensor, Tensor, Tensor, Tensor]]:
    """Each run of sequences that are alike."""
    rows = packed(workload, inputs)
    q, k, v = rows.q, rows.k, rows.v
    lengths = zip(workload.query_lengths, workload.key_lengths, strict=True)
    for (queries, keys), run in groupby(lengths):
        count = len(list(run))
        visible = visible_keys(
            torch.arange(keys - queries, keys), keys, workload.causal, (workload.window, None)
        )
        first = int(visible[0].int().argmax())
        own_k, own_v = (x[: count * keys].unflatten(0, (count, keys))[:, first:] for x in (k, v))
        yield q[: count * queries].unflatten(0, (count, queries)), own_k, own_v, visible[:, first:]
        q, k, v = q[count * queries :], k[count * keys :], v[count * keys :]


def _batch_by_batch(prepare: Prepare, workload: Workload) -> Call:
    queries, keys = max(workload.query_lengths), max(workload.key_lengths)
    if queries * keys * workload.heads // workload.kv_heads > MOST_MASK_ENTRIES:
        raise NotImplementedError("its mask would be too large")

    @cache
    def runs(inputs: Inputs) -> list[Run]:
        return [prepare(*batch) for batch in _batches(workload, inputs)]

    def call(inputs: Inputs) -> Tensor:
        outs = [run() for run in runs(inputs)]
        out = outs[0] if len(outs) == 1 else torch.cat([each.flatten(0, 1) for each in outs])
        return out.reshape(*inputs.q.shape[:-1], -1)

    return call


def _prepare_sdpa(q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Run:
    """PyTorch decodes several times faster with a group's heads as the rows of one head."""
    batch, queries, heads, dim = q.shape
    group = heads // k.shape[2]
    shape = batch, k.shape[2], queries, group, v.shape[3]
    rows = q.unflatten(2, (-1, group)).transpose(1, 2).reshape(batch, -1, queries * group, dim)
    k, v = k.transpose(1, 2).contiguous(), v.transpose(1, 2).contiguous()
    mask = None if visible.all() else visible.repeat_interleave(group, 0).to(q.dtype).log()

    def run() -> Tensor:
        out = scaled_dot_product_attention(rows, k, v, mask).reshape(shape)
        return out.transpose(1, 2).flatten(2, 3)

    return run


def folded_sdpa(workload: Workload) -> Call:
    return _batch_by_batch(_prepare_sdpa, workload)


def _prepare_ggml(ggml: Ggml, q: Tensor, k: Tensor, v: Tensor, visible: Tensor) -> Run:
    cache_type = str(k.dtype).removeprefix("torch.")
    runs = [
        Layers(ggml, list(qkv), cache_type, visible, copies=1).on(ggml.stock)
        for qkv in zip(q, k, v, strict=True)
    ]
    return lambda: torch.stack([run() for run in runs])


def stock_ggml(ggml: Ggml, workload: Workload) -> Call:
    if workload.backward:
        raise NotImplementedError("ggml has no backward pass of attention")
    return _batch_by_batch(partial(_prepare_ggml, ggml), workload)
