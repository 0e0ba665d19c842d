"""onepass and its peers, each as a function from a workload to the call that serves it."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import onepass
from bench.inputs import Inputs
from bench.workloads import Workload

Call = Callable[[Inputs], Any]  # It gives out, or the gradients.
Contender = Callable[[Workload], Call]

OURS = "onepass"
PEERS = {"cpu": ["sdpa"], "cuda": ["cudnn", "fa2", "fa3", "fa4"]}
ORDERED_FA3 = "fa3-det"  # It joins fa3 in the backward pass.


def ours(workload: Workload) -> Call:
    window = None if workload.window is None else (workload.window, None)

    def call(inputs: Inputs) -> Tensor:
        out: Tensor = onepass.attention(
            inputs.q,
            inputs.k,
            inputs.v,
            causal=workload.causal,
            window=window,
            cu_seqlens_q=inputs.cu_seqlens_q,
            cu_seqlens_k=inputs.cu_seqlens_k,
        )
        return out

    return call


def sdpa(backend: SDPBackend, workload: Workload) -> Call:
    if workload.ragged:
        raise NotImplementedError("SDPA takes no packed batch")
    if workload.window is not None:
        raise NotImplementedError("SDPA has no sliding window")
    if workload.causal and workload.query_lengths != workload.key_lengths:
        raise NotImplementedError("SDPA aligns its causal mask top-left")

    def call(inputs: Inputs) -> Tensor:
        q, k, v = (x.transpose(1, 2) for x in (inputs.q, inputs.k, inputs.v))
        with sdpa_kernel(backend):
            out = scaled_dot_product_attention(
                q, k, v, is_causal=workload.causal, enable_gqa=workload.heads != workload.kv_heads
            )
        return out.transpose(1, 2)

    return call


def flash_attention(module_name: str, unbounded: int | None, **modes: bool) -> Contender:
    """FlashAttention-3 and -4 name these arguments alike, but for an unbounded window side."""
    module = importlib.import_module(module_name)

    def contender(workload: Workload) -> Call:
        left = unbounded if workload.window is None else workload.window
        function = module.flash_attn_varlen_func if workload.ragged else module.flash_attn_func

        def call(inputs: Inputs) -> Tensor:
            options = {"causal": workload.causal, "window_size": (left, unbounded), **modes}
            packing = {
                "cu_seqlens_q": inputs.cu_seqlens_q,
                "cu_seqlens_k": inputs.cu_seqlens_k,
                "max_seqlen_q": max(workload.query_lengths),
                "max_seqlen_k": max(workload.key_lengths),
            }
            result = function(
                inputs.q, inputs.k, inputs.v, **options, **(packing if workload.ragged else {})
            )
            out: Tensor = result[0] if isinstance(result, tuple) else result
            return out

        return call

    return contender


def load_peer(name: str) -> Contender:
    """Raises `ImportError` if the peer is not installed."""
    if name == "fa3":
        return flash_attention("flash_attn_interface", unbounded=-1)
    if name == ORDERED_FA3:
        return flash_attention("flash_attn_interface", unbounded=-1, deterministic=True)
    if name == "fa4":
        return flash_attention("flash_attn.cute", unbounded=None)
    # PyTorch's flash back end is FlashAttention-2 on CUDA, and a kernel of its own on the CPU.
    return partial(
        sdpa, SDPBackend.CUDNN_ATTENTION if name == "cudnn" else SDPBackend.FLASH_ATTENTION
    )
