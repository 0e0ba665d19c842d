"""onepass's drop-ins as contenders. Each refuses the workloads that its interface cannot state."""

from functools import cache, partial

import torch
from torch import Tensor

import onepass.torch
from bench.contenders import Call, Contender, flash_attention, with_sdpa_arguments
from bench.inputs import Inputs, sequence_starts
from bench.workloads import Workload
from onepass.compat import flash_attn, vllm_flash_attn
from onepass.vllm._layer import Layer, Step


def _window_size(workload: Workload) -> tuple[int, int]:
    return -1 if workload.window is None else workload.window, -1


def _as_flash_attention_2(workload: Workload) -> Call:
    if workload.page is None:
        return flash_attention(flash_attn.__name__, unbounded=-1)(workload)
    if workload.ragged:
        raise NotImplementedError("its call over a cache takes no packed batch")
    return lambda inputs: flash_attn.flash_attn_with_kvcache(
        inputs.q, inputs.k, inputs.v, cache_seqlens=inputs.seqused_k,
        block_table=inputs.page_table, causal=workload.causal, window_size=_window_size(workload),
    )  # fmt: skip


def _as_vllm_flash_attention(workload: Workload) -> Call:
    if workload.page is None:
        raise NotImplementedError("vLLM's caches are paged")
    queries, keys = max(workload.query_lengths), max(workload.key_lengths)

    @cache
    def prepared(inputs: Inputs) -> partial[Tensor]:
        starts = sequence_starts(workload.query_lengths, inputs.q.device)
        return partial(
            vllm_flash_attn.flash_attn_varlen_func, inputs.q.flatten(0, -3), inputs.k, inputs.v,
            queries, starts, keys, seqused_k=inputs.seqused_k, block_table=inputs.page_table,
            causal=workload.causal, window_size=_window_size(workload),
        )  # fmt: skip

    return lambda inputs: prepared(inputs)()


class _PlannedStep(Step):
    """As all of a model's layers but the first find it."""

    def forget_plans(self) -> None:
        pass


def _as_vllm(workload: Workload) -> Call:
    if workload.page is None:
        raise NotImplementedError("vLLM's caches are paged")
    window = None if workload.window is None else workload.window + 1
    layer = Layer(
        workload.heads, workload.dim, workload.dim**-0.5, workload.kv_heads, sliding_window=window
    )

    @cache
    def prepared(inputs: Inputs) -> partial[Tensor]:
        assert inputs.seqused_k is not None
        assert inputs.page_table is not None
        q = inputs.q.flatten(0, -3)
        starts = sequence_starts(workload.query_lengths, q.device)
        step = _PlannedStep(
            starts, inputs.seqused_k, inputs.page_table, starts, len(q),
            max(workload.query_lengths), workload.causal,
        )  # fmt: skip
        kv_cache = torch.cat([inputs.k, inputs.v], -1).transpose(1, 2)
        out = q.new_empty(len(q), workload.heads, workload.dim_v)
        return partial(layer.forward, None, q, inputs.k, inputs.v, kv_cache, step, out)

    return lambda inputs: prepared(inputs)()


def _as_transformers(workload: Workload) -> Call:
    if workload.page or workload.ragged:
        raise NotImplementedError("a model's layer gets a dense batch")
    from onepass.transformers import _attention, _Mask  # Importing Transformers takes seconds.

    window = None if workload.window is None else (workload.window, 0)
    module, mask = torch.nn.Module(), _Mask(workload.causal, window)

    @cache
    def heads_first(inputs: Inputs) -> tuple[Tensor, Tensor, Tensor]:
        return inputs.q.transpose(1, 2), inputs.k.transpose(1, 2), inputs.v.transpose(1, 2)

    return lambda inputs: _attention(module, *heads_first(inputs), mask)[0]


DROP_INS: dict[str, Contender] = {
    "as fa2": _as_flash_attention_2,
    "as fa3": flash_attention("onepass.compat.flash_attn_3", unbounded=-1),
    "as vllm's fa": _as_vllm_flash_attention,
    "as vllm": _as_vllm,
    "as sdpa": partial(with_sdpa_arguments, onepass.torch.scaled_dot_product_attention),
    "as transformers": _as_transformers,
}
