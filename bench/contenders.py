"""onepass and its peers, each as a function from a workload to the call that serves it."""

import importlib
from collections.abc import Callable
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import onepass
from bench.inputs import Inputs, packed
from bench.workloads import Workload

Call = Callable[[Inputs], Any]  # It gives out, or the gradients.
Contender = Callable[[Workload], Call]

OURS = "onepass"
PLANLESS = "planless"
INVARIANT = "invariant"
FAST = "fast"
PEERS = {"cpu": ["sdpa"], "cuda": ["cudnn", "fa2", "fa3", "fa4"]}
ORDERED_FA3 = "fa3-det"  # It joins fa3 in the backward pass.


def is_ours(name: str) -> bool:
    """A drop-in is named "as", and then what it stands for."""
    return name in (OURS, PLANLESS, INVARIANT, FAST) or name.startswith("as ")


class Planned:
    """A call whose plan is made when it first meets its inputs, and so is never timed with it."""

    def __init__(self, make_plan: Call, attend: Callable[[Inputs, Tensor], Tensor]) -> None:
        self.make_plan = make_plan
        self._plan_for = cache(make_plan)
        self.attend = attend

    def __call__(self, inputs: Inputs) -> Tensor:
        return self.attend(inputs, self._plan_for(inputs))


def _our_call(
    operation: Callable[..., Tensor], workload: Workload, **modes: bool
) -> Callable[..., Tensor]:
    """`onepass.attention` or `onepass.plan`, which take the same arguments."""
    window = None if workload.window is None else (workload.window, None)
    max_seqlen_q = max(workload.query_lengths)

    def call(inputs: Inputs, **options: Tensor) -> Tensor:
        return operation(
            inputs.q,
            inputs.k,
            inputs.v,
            causal=workload.causal,
            window=window,
            cu_seqlens_q=inputs.cu_seqlens_q,
            cu_seqlens_k=inputs.cu_seqlens_k,
            seqused_k=inputs.seqused_k,
            page_table=inputs.page_table,
            q_descale=inputs.descale,
            k_descale=inputs.descale,
            v_descale=inputs.descale,
            k_scale=inputs.k_scale,
            v_scale=inputs.v_scale,
            qv=inputs.qv,
            max_seqlen_q=max_seqlen_q,
            **modes,
            **options,
        )

    return call


def our_plan(workload: Workload) -> Call:
    return _our_call(onepass.plan, workload)


def ours(workload: Workload, planned: bool = True, **modes: bool) -> Call:
    """Only a paged workload has a plan."""
    attend = _our_call(onepass.attention, workload, **modes)
    if not (planned and workload.page):
        return attend
    make_plan = _our_call(onepass.plan, workload, **modes)
    return Planned(make_plan, lambda inputs, plan: attend(inputs, plan=plan))


def _why_sdpa_refuses(workload: Workload) -> str | None:
    if workload.ragged:
        return "SDPA takes no packed batch"
    if workload.window is not None:
        return "SDPA has no sliding window"
    if not workload.plain_cache:
        return "SDPA reads no narrow, latent or shared cache"
    decodes = max(workload.query_lengths) == 1
    if workload.page and (not decodes or len({*workload.key_lengths}) > 1):
        return "SDPA reads no pages"
    if workload.causal and not decodes and workload.query_lengths != workload.key_lengths:
        return "SDPA aligns its causal mask top-left"
    return None


def with_sdpa_arguments(attend: Callable[..., Tensor], workload: Workload) -> Call:
    """For plain decode it is given a contiguous copy of a paged cache, which favours it."""
    if reason := _why_sdpa_refuses(workload):
        raise NotImplementedError(reason)
    is_causal = workload.causal and max(workload.query_lengths) > 1
    options = {"is_causal": is_causal, "enable_gqa": workload.heads != workload.kv_heads}

    @cache
    def heads_first(inputs: Inputs) -> list[Tensor]:
        k, v = inputs.k, inputs.v
        if inputs.page_table is not None:
            k, v = (
                x[inputs.page_table].flatten(1, 2)[:, : workload.key_lengths[0]] for x in (k, v)
            )
        return [x.transpose(1, 2) for x in (inputs.q, k, v)]

    return lambda inputs: attend(*heads_first(inputs), **options).transpose(1, 2)


def sdpa(backend: SDPBackend, workload: Workload) -> Call:
    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return scaled_dot_product_attention(q, k, v, **options)

    return with_sdpa_arguments(attend, workload)


def flash_attention_2(workload: Workload) -> Call:
    """PyTorch's copy, whose operator takes the packed batches and windows that SDPA does not."""
    if not (workload.plain_cache and _why_sdpa_refuses(workload)):
        return sdpa(SDPBackend.FLASH_ATTENTION, workload)
    without_pages = cache(partial(packed, workload))

    def call(given: Inputs) -> Tensor:
        inputs = without_pages(given) if workload.page else given
        out: Tensor = torch.ops.aten._flash_attention_forward(
            inputs.q,
            inputs.k,
            inputs.v,
            inputs.cu_seqlens_q,
            inputs.cu_seqlens_k,
            max(workload.query_lengths),
            max(workload.key_lengths),
            dropout_p=0.0,
            is_causal=workload.causal,
            return_debug_mask=False,
            window_size_left=workload.window,
            window_size_right=None if workload.window is None or not workload.causal else 0,
        )[0]
        return out

    return call


def paged_flash_attention(module: ModuleType, workload: Workload) -> Planned:
    """FlashAttention-3 over a paged cache, with its scheduler's metadata as the plan."""
    if not hasattr(module, "get_scheduler_metadata"):
        raise NotImplementedError("only FlashAttention-3 is run on paged caches")
    if workload.cache_dtype is not None:
        raise NotImplementedError("FlashAttention reads no integer cache")
    max_seqlen_q = max(workload.query_lengths)
    left = -1 if workload.window is None else workload.window
    mask = {"causal": workload.causal, "window_size": (left, -1)}

    def make_plan(inputs: Inputs) -> Tensor:
        assert inputs.page_table is not None
        batch, pages = inputs.page_table.shape
        metadata: Tensor = module.get_scheduler_metadata(
            batch,
            max_seqlen_q,
            pages * inputs.k.shape[1],  # What the call takes for the longest sequence.
            workload.heads,
            workload.kv_heads,
            workload.dim,
            inputs.seqused_k,
            qkv_dtype=inputs.q.dtype,
            headdim_v=workload.dim_v,
            cu_seqlens_q=inputs.cu_seqlens_q,
            page_size=workload.page,
            **mask,
        )
        return metadata

    def call(inputs: Inputs, metadata: Tensor) -> Tensor:
        out: Tensor = module.flash_attn_with_kvcache(
            inputs.q,
            inputs.k,
            inputs.v,
            qv=inputs.qv,
            cache_seqlens=inputs.seqused_k,
            page_table=inputs.page_table,
            cu_seqlens_q=inputs.cu_seqlens_q,
            max_seqlen_q=max_seqlen_q if workload.ragged else None,
            q_descale=inputs.descale,
            k_descale=inputs.descale,
            v_descale=inputs.descale,
            scheduler_metadata=metadata,
            **mask,
        )
        return out

    return Planned(make_plan, call)


def flash_attention(module_name: str, unbounded: int | None, **modes: bool) -> Contender:
    """FlashAttention-3 and -4 name these arguments alike, but for an unbounded window side."""
    module = importlib.import_module(module_name)

    def contender(workload: Workload) -> Call:
        if workload.page is not None:
            return paged_flash_attention(module, workload)
        left = unbounded if workload.window is None else workload.window
        function = module.flash_attn_varlen_func if workload.ragged else module.flash_attn_func

        def call(inputs: Inputs) -> Tensor:
            options = {"causal": workload.causal, "window_size": (left, unbounded), **modes}
            if inputs.descale is not None:
                options |= {f"{name}_descale": inputs.descale for name in "qkv"}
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
    if name == "fa2":
        return flash_attention_2
    if name == "cudnn":
        return partial(sdpa, SDPBackend.CUDNN_ATTENTION)
    # Choosing a back end would take longer than a small call on the CPU does.
    return partial(with_sdpa_arguments, scaled_dot_product_attention)
