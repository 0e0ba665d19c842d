"""A context of a million tokens on a GPU. The CPU takes the same steps on a short one."""

import pytest
import torch

import onepass
from support import assert_accurate, assert_accurate_gradients, attend, qkv

TOKENS = {"cpu": 2**11, "cuda": 2**20}
CHECKED = 16


def both_passes(q, k, v, dout):
    out, lse = attend(q, k, v, causal=True)
    return out, lse, *onepass.attention_backward(dout, q, k, v, out, lse, causal=True)


def test_the_last_rows_are_accurate_in_both_passes(device):
    q, k, v = qkv(device, (1, TOKENS[device]), heads=(1, 1), dims=(128, 128))
    # So that float64 needs only the last queries, even for the gradients of k and v.
    dout = torch.zeros_like(q)
    dout[:, -CHECKED:].normal_()
    out, lse, dq, dk, dv = both_passes(q, k, v, dout)

    inputs = q[:, -CHECKED:], k, v
    assert_accurate((out[:, -CHECKED:], lse[..., -CHECKED:]), *inputs, causal=True)
    gradients = dq[:, -CHECKED:], dk, dv
    assert_accurate_gradients(gradients, inputs, [dout[:, -CHECKED:]], causal=True)
    assert not dq[:, :-CHECKED].any()


@pytest.mark.cuda
@pytest.mark.parametrize("tokens", [2**16, 2**20])
def test_memory_is_that_of_the_results_and_one_float32_dq(tokens):
    q, k, v = qkv("cuda", (1, tokens), heads=(1, 1), dims=(128, 128))
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    both_passes(q, k, v, q)
    assert torch.cuda.max_memory_allocated() - before <= 1.1 * (4 + 2) * q.nbytes
