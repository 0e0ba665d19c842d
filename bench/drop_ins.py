"""The host's time that each drop-in adds to the native call: `python -m bench.drop_ins`."""

import argparse
from collections.abc import Callable, Sequence
from itertools import cycle

import torch

import onepass
import onepass.torch
import onepass.transformers
from bench.devices import add_device_option
from bench.overheads import CALLS, host_race
from onepass.compat import flash_attn, flash_attn_3, vllm_flash_attn
from onepass.vllm._layer import Layer, Step

Calls = dict[str, Callable[[], object]]
NATIVE = "native"


def _dense(tokens: int) -> Calls:
    q, k, v = torch.randn(3, 1, tokens, 8, 128, dtype=torch.bfloat16)
    query, key, value = (x.transpose(1, 2) for x in (q, k, v))
    module, mask = torch.nn.Module(), onepass.transformers._Mask(causal=True)
    sdpa, in_a_model = onepass.torch.scaled_dot_product_attention, onepass.transformers._attention
    return {
        NATIVE: lambda: onepass.attention(q, k, v, causal=True),
        "flash_attn_func, version 2": lambda: flash_attn.flash_attn_func(q, k, v, causal=True),
        "flash_attn_func, version 3": lambda: flash_attn_3.flash_attn_func(q, k, v, causal=True),
        "scaled_dot_product_attention": lambda: sdpa(query, key, value, is_causal=True),
        "Transformers": lambda: in_a_model(module, query, key, value, mask, scaling=0.1),
    }


def _packed(tokens: int) -> Calls:
    q, k, v = torch.randn(3, tokens, 8, 128, dtype=torch.bfloat16)
    starts = torch.tensor([0, tokens], dtype=torch.int32)
    return {
        NATIVE: lambda: onepass.attention(
            q, k, v, causal=True, cu_seqlens_q=starts, cu_seqlens_k=starts, max_seqlen_q=tokens
        ),
        "flash_attn_varlen_func, version 2": lambda: flash_attn.flash_attn_varlen_func(
            q, k, v, starts, starts, tokens, tokens, causal=True
        ),
        "flash_attn_varlen_func, version 3": lambda: flash_attn_3.flash_attn_varlen_func(
            q, k, v, starts, starts, tokens, tokens, causal=True
        ),
    }


def _cached(tokens: int) -> Calls:
    q = torch.randn(1, min(tokens, 1), 8, 128, dtype=torch.bfloat16)
    k, v = torch.randn(2, 1, 1024, 2, 128, dtype=torch.bfloat16)
    used = torch.tensor([1000], dtype=torch.int32)
    return {
        NATIVE: lambda: onepass.attention(q, k, v, seqused_k=used),
        "flash_attn_with_kvcache, version 2": lambda: flash_attn.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=used
        ),
        "flash_attn_with_kvcache, version 3": lambda: flash_attn_3.flash_attn_with_kvcache(
            q, k, v, cache_seqlens=used
        ),
    }


def _paged(tokens: int) -> Calls:
    q, out = torch.randn(2, min(tokens, 1), 8, 128, dtype=torch.bfloat16)
    cache = torch.randn(64, 2, 16, 256, dtype=torch.bfloat16)
    k, v = cache.transpose(1, 2).chunk(2, -1)
    starts, used = (torch.tensor(x, dtype=torch.int32) for x in ([0, len(q)], [1000]))
    table = torch.arange(64, dtype=torch.int32)[None]
    step = Step(starts, used, table, used, len(q), 1)
    layers = cycle([Layer(8, 128, 0.1, 2) for _ in range(CALLS)])  # A round makes one plan.
    return {
        NATIVE: lambda: onepass.attention(
            q, k, v, causal=True, cu_seqlens_q=starts, seqused_k=used, page_table=table,
            max_seqlen_q=1, out=out,
        ),
        "vllm_flash_attn": lambda: vllm_flash_attn.flash_attn_varlen_func(
            q, k, v, 1, starts, 1000, seqused_k=used, causal=True, block_table=table, out=out
        ),
        "vLLM back end": lambda: next(layers).forward(None, q, k, v, cache, step, out),
    }  # fmt: skip


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.drop_ins", description=__doc__)
    add_device_option(parser)
    device = parser.parse_args(arguments).device
    for make in (_dense, _packed, _cached, _paged):
        with torch.inference_mode():
            with torch.device(device):
                # The CPU does the work inside the call, so there it gets none.
                calls = make(128 if device == "cuda" else 0)
            times = host_race(calls, device)
        native = times.pop(NATIVE)
        for name, microseconds in times.items():
            print(f"{name}: {microseconds - native:+.1f} us, on {native:.1f}")


if __name__ == "__main__":
    main()
