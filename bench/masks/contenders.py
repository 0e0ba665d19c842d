"""The calls that serve a masked workload, and its rows of the results."""

import os
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import onepass
from bench.backward import through_autograd
from bench.contenders import OURS, PLANLESS, Call, Contender, Planned
from bench.inputs import Inputs, random_inputs
from bench.masks.check import MaskCheck, density
from bench.masks.workloads import BackwardMaskWorkload, MaskWorkload, Sees, variant_of
from bench.rows import Row, measure
from bench.workloads import Workload


def _attend(workload: Workload, inputs: Inputs, mask: Any = None) -> Any:
    options = variant_of(workload, inputs.q.device).options
    if mask is not None:
        options = options | {"mask": mask}
    return onepass.attention(inputs.q, inputs.k, inputs.v, **options)


def _unprepared(workload: Workload) -> Call:
    return partial(_attend, workload)


def _prepared(workload: Workload) -> Call:
    def prepare(inputs: Inputs) -> Any:
        options = variant_of(workload, inputs.q.device).options
        return onepass.masks.prepare(q=inputs.q, k=inputs.k, v=inputs.v, **options)

    return Planned(prepare, partial(_attend, workload))


def _heads_first(inputs: Inputs) -> list[Tensor]:
    return [x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v)]


@cache
def _compiled_flex(sees: Sees, queries: int, keys: int, device: torch.device) -> Any:
    from torch._functorch import config
    from torch.nn.attention.flex_attention import create_block_mask, flex_attention

    config.donated_buffer = False  # Each backward pass runs many times.
    block_mask = create_block_mask(sees, None, None, queries, keys, device=device)
    return partial(torch.compile(flex_attention, dynamic=False), block_mask=block_mask)


def _flex(workload: Workload) -> Call:
    def call(inputs: Inputs) -> Any:
        q, k, v = _heads_first(inputs)
        flex = _compiled_flex(variant_of(workload, q.device).sees, q.shape[2], k.shape[2], q.device)
        return flex(q, k, v, enable_gqa=workload.heads != workload.kv_heads).transpose(1, 2)

    return call


def _cudnn(workload: Workload) -> Call:
    def call(inputs: Inputs) -> Tensor:
        q, k, v = _heads_first(inputs)
        variant = variant_of(workload, q.device)
        rate, causal = variant.options.get("dropout", 0), variant.options.get("causal", False)
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            out = scaled_dot_product_attention(q, k, v, variant.attn_mask, rate, causal)
        return out.transpose(1, 2)

    return call


def _contenders(workload: MaskWorkload, backward: bool) -> dict[str, Contender]:
    chosen: dict[str, Contender] = {OURS: _unprepared}
    if workload.prepared:
        chosen = {OURS: _prepared, PLANLESS: _unprepared}
    if workload.peer is not None:
        chosen[workload.peer] = {"flex": _flex, "cudnn": _cudnn}[workload.peer]
    if backward:
        return {name: partial(through_autograd, each) for name, each in chosen.items()}
    return chosen


def compile_kernels(workload: MaskWorkload, device: str) -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"  # The other rows fill the cores.
    inputs = random_inputs(workload, device)
    for backward in {False, workload.backward}:
        for contender in _contenders(workload, backward).values():
            with suppress(Exception):  # `measure` meets it again, and reports it.
                contender(workload)(inputs)
    _leave_the_gpu_idle(device)


def measure_passes(workload: MaskWorkload, device: str) -> list[Row]:
    """The forward pass's row, and then any backward pass's."""
    passes = [replace(workload, density=density(workload, device))]
    if workload.backward:
        passes.append(BackwardMaskWorkload(**vars(passes[0])))
    rows = []
    for each in passes:
        backward = isinstance(each, BackwardMaskWorkload)
        checker = partial(MaskCheck, gradients=backward)
        rows.append(measure(each, _contenders(each, backward), device, checker=checker))
    _leave_the_gpu_idle(device)
    return rows


def _leave_the_gpu_idle(device: str) -> None:
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
