"""One serving step over a paged cache: two requests decode while a third sends its prompt."""

from typing import Any

import torch

import onepass

PAGE, HEADS, KV_HEADS, DIM = 16, 32, 8, 128
device = "cuda" if torch.cuda.is_available() else "cpu"


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=device)


# Requests 0 and 1 began with the same 1024 tokens, which pages 0 to 63 hold.
k_cache, v_cache = normal(2, 256, PAGE, KV_HEADS, DIM)
page_table = torch.arange(3 * 70, dtype=torch.int32, device=device).view(3, 70)
page_table[1, :64] = page_table[0, :64]

# The step has 1, 1 and 100 new tokens. The lengths count them.
cu_seqlens_q = torch.tensor([0, 1, 2, 102], dtype=torch.int32, device=device)
seqused_k = torch.tensor([1100, 1030, 100], dtype=torch.int32, device=device)
request = torch.tensor([0, 1] + [2] * 100, device=device)
position = torch.tensor([1099, 1029, *range(100)], device=device)
slots = page_table[request, position // PAGE] * PAGE + position % PAGE

# Once for the step. The plan needs the queries' shape and type, but not their values.
step: dict[str, Any] = {
    "cu_seqlens_q": cu_seqlens_q,
    "seqused_k": seqused_k,
    "page_table": page_table,
}
plan = onepass.plan(k_cache.new_empty(102, HEADS, DIM), k_cache, v_cache, causal=True, **step)

# Once for each layer.
q, k, v = normal(102, HEADS, DIM), normal(102, KV_HEADS, DIM), normal(102, KV_HEADS, DIM)
onepass.write_cache(k, v, k_cache, v_cache, slots)
out = onepass.attention(q, k_cache, v_cache, causal=True, plan=plan, **step)

keys, values = (
    cache[page_table[1]].flatten(0, 1)[:1030].repeat_interleave(HEADS // KV_HEADS, 1).double()
    for cache in (k_cache, v_cache)
)
weights = (torch.einsum("hd,jhd->hj", q[1].double(), keys) / DIM**0.5).softmax(-1)
expected = torch.einsum("hj,jhd->hd", weights, values)
torch.testing.assert_close(out[1].double(), expected, rtol=0, atol=3e-3)
print(f"On {device}, request 1 matches plain attention")
