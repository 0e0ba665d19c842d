"""The cases that test_limits.py runs, under a cap on memory. Strides of zero make huge inputs."""

import resource
from pathlib import Path

import numpy as np
import pytest
import torch

import onepass
from onepass import masks

HEADROOM = 400 << 20


@pytest.fixture(autouse=True, scope="module")
def _cap_on_memory():
    torch.set_num_threads(2)  # Each thread's stack and heap count too.
    onepass.attention(*[torch.ones(1, 200, 2, 64)] * 3)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (in_use + HEADROOM, resource.RLIM_INFINITY))


def numpy_of(*shape, dtype="float32"):
    return np.broadcast_to(np.zeros((), dtype), shape)


def torch_of(*shape, dtype="float32"):
    return torch.zeros((), dtype=getattr(torch, dtype)).expand(shape)


def attend(x, q, k=(1, 1, 1, 64), **options):
    return onepass.attention(x(*q), x(*k), x(*k), **options)


def differentiate(x, q, k):
    out, lse = x(*q) + 0, x(q[0], q[2], q[1]) + 0  # These must have memory of their own.
    return onepass.attention_backward(x(*q), x(*q), x(*k), x(*k), out, lse)


def integers(x, *shape):
    return x(*shape, dtype="int32")


ONE = (1, 1, 1, 64)
BEYOND = {
    r"head size \(513\) must be from 1 to 512": lambda x: attend(x, (1, 2**20, 1, 513)),
    r"head size \(257\) must be at most 256 for gradients": lambda x: differentiate(
        x, (1, 1, 1, 257), (1, 2**20, 1, 257)
    ),
    r"q's tokens \(536870913\) must be at most 536870912": lambda x: attend(
        x, (1, 2**29 + 1, 1, 64)
    ),
    r"k's tokens \(536870913\) must be at most 536870912": lambda x: attend(
        x, ONE, (1, 2**29 + 1, 1, 64)
    ),
    r"tokens x heads and batch x heads must each be at most 1073741824": lambda x: attend(
        x, (1, 2**20, 1025, 64)
    ),
    r"q's batch \(1073741825\) must be at most 1073741824": lambda x: attend(
        x, (2**30 + 1, 1, 1, 64), (2**30 + 1, 1, 1, 64)
    ),
    r"too large for gradients: tokens x heads must be at most 1073741824": lambda x: differentiate(
        x, (1, 1, 1025, 64), (1, 2**20, 1025, 64)
    ),
    r"k's pages \(1073741825\) must be at most 1073741824": lambda x: attend(
        x, ONE, (2**30 + 1, 1, 1, 64), page_table=integers(x, 1, 1), seqused_k=integers(x, 1)
    ),
    r"page size \(536870913\) must be from 1 to 536870912": lambda x: attend(
        x, ONE, (1, 2**29 + 1, 1, 64), page_table=integers(x, 1, 1), seqused_k=integers(x, 1)
    ),
    r"world_size \(65537\) must be from 1 to 65536": lambda x: attend(
        x, ONE, cp_world_size=2**16 + 1, total_seqused_k=integers(x, 1)
    ),
    r"mask is too large: it must have under 2\^45 entries": lambda x: attend(
        x,
        (1, 2**23, 1, 64),
        (1, 2**23, 1, 64),
        mask=masks.block_lists(integers(x, 2**23), integers(x, 2**23, 0), block=(1, 1)),
    ),
    r"from 1 to 32 parts, but has 33": lambda x: onepass.merge([x(*ONE)] * 33, [x(1, 1, 1)] * 33),
}


@pytest.mark.parametrize("array_of", [numpy_of, torch_of])
@pytest.mark.parametrize("message", BEYOND)
def test_a_limit_is_refused_before_memory_is_taken(array_of, message):
    with pytest.raises(ValueError, match=message):
        BEYOND[message](array_of)


def overlapping(*shape):
    """Results may not have a stride of zero, so this is the least memory that one can take."""
    return np.lib.stride_tricks.as_strided(np.zeros(sum(shape), "f4"), shape, [4] * len(shape))


@pytest.mark.parametrize(
    ("tokens", "heads", "pages", "message"),
    [
        (1, 1, 2**16, r"pages x page size \(2147483648\) must be at most 2147483647"),
        (2**20, 1025, 1, r"tokens x heads \(1074790400\) must be at most 1073741824"),
    ],
)
def test_the_limits_of_a_cache_write(tokens, heads, pages, message):
    new = numpy_of(tokens, heads, 8)
    caches = [overlapping(pages, 2**15, heads, 8) for _ in "kv"]
    with pytest.raises(ValueError, match=message):
        onepass.write_cache(new, new, *caches, integers(numpy_of, tokens))


def test_a_result_too_large_for_the_memory_is_a_memory_error():
    with pytest.raises(MemoryError):
        attend(numpy_of, (1, 2**24, 1, 64))


def rising(tokens):
    return np.arange(tokens, dtype=np.float32).reshape(1, tokens, 1, 1)


def test_a_million_tokens_need_no_memory_for_each_pair():
    tokens = 2**20  # Even one bit for each pair would be 128 GiB.
    q, v = numpy_of(1, tokens, 1, 1), rising(tokens)
    out, lse = onepass.attention(q, q, v, window=(2, 0), return_lse=True)
    np.testing.assert_allclose(out[:, 2:], v[:, 1:-1], rtol=1e-6)
    dv = onepass.attention_backward(np.ones_like(v), q, q, v, out, lse, window=(2, 0))[2]
    np.testing.assert_allclose(dv[:, 2:-2], 1, rtol=1e-6)


def test_a_decode_reads_sixteen_million_keys():
    tokens = 2**24
    out = onepass.attention(numpy_of(1, 1, 1, 1), numpy_of(1, tokens, 1, 1), rising(tokens))
    assert out.item() == pytest.approx(tokens / 2, rel=1e-5)
