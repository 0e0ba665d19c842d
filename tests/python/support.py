"""Inputs, and the comparison with float64, that the tests share."""

import os
import subprocess
import sys
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch

import onepass
from bench.reference import Expected, plain_attention

ROOT = Path(__file__).parents[2]


@cache
def missing_cuda():
    """Why the CUDA tests cannot run, or the empty string."""
    (cuda,) = (backend for backend in onepass.backends() if backend.name == "cuda")
    return cuda.unavailable or ("" if torch.cuda.is_available() else "PyTorch sees no GPU")


def qkv(device, q_rows=(2, 70), k_rows=None, heads=(4, 2), dims=(64, 64), dtype=torch.bfloat16):
    """Random q, k and v. Rows are (batch, tokens), or (tokens,) when packed."""
    k_rows = k_rows or q_rows
    shapes = [(*q_rows, heads[0], dims[0]), *((*k_rows, heads[1], dim) for dim in dims)]
    return [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]


def starts(lengths, device, dtype=torch.int32):
    return torch.tensor([0, *accumulate(lengths)], dtype=dtype, device=device)


def _used_rows(tensor, cu_seqlens, seqused):
    """The index of each sequence's used rows in `tensor`."""
    if cu_seqlens is None:
        spans = [((entry,), 0, tensor.shape[1]) for entry in range(len(tensor))]
    else:
        bounds = cu_seqlens.tolist()
        spans = [((), bounds[i], bounds[i + 1]) for i in range(len(bounds) - 1)]
    used = [end - begin for _, begin, end in spans] if seqused is None else seqused.tolist()
    return [
        (*entry, slice(begin, begin + count))
        for (entry, begin, _), count in zip(spans, used, strict=True)
    ]


def reference(q, k, v, *, alibi_slopes=None, sinks=None, **options):
    """`onepass.attention(..., return_lse=True)` as plain PyTorch in the inputs' type."""
    queries = _used_rows(q, options.pop("cu_seqlens_q", None), options.pop("seqused_q", None))
    keys = _used_rows(k, options.pop("cu_seqlens_k", None), options.pop("seqused_k", None))
    out = q.new_zeros(*q.shape[:-1], v.shape[-1])
    lse = q.new_full(q.shape[:-1], -torch.inf)
    if sinks is not None:
        lse[:] = sinks
    for index, (rows, key_rows) in enumerate(zip(queries, keys, strict=True)):
        slopes = None if alibi_slopes is None else alibi_slopes.expand(len(queries), -1)[index]
        out[rows], sequence_lse = plain_attention(
            q[rows], k[key_rows], v[key_rows], alibi_slopes=slopes, sinks=sinks, **options
        )
        lse[rows] = sequence_lse.T
    return out, lse.transpose(-1, -2)


def assert_accurate(result, q, k, v, **options):
    """`result`, which is out or (out, lse), meets the accuracy rule for this call."""
    out, lse = result if isinstance(result, tuple) else (result, None)
    exact, exact_lse = reference(q.double(), k.double(), v.double(), **options)
    assert (out.shape, out.dtype, out.device) == (exact.shape, q.dtype, q.device)
    fault = Expected.of(exact, reference(q, k, v, **options)[0]).fault(out)
    assert fault is None, fault
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(lse.double(), exact_lse, rtol=1e-4, atol=1e-3)


def check_call(q, k, v, **options):
    out, lse = onepass.attention(q, k, v, return_lse=True, **options)
    assert_accurate((out, lse), q, k, v, **options)
    return out, lse


def start_python(code, **environment):
    """A new interpreter that runs `code`, and can import what the tests can."""
    path = os.pathsep.join(filter(None, [str(ROOT), str(Path(__file__).parent), *sys.path]))
    return subprocess.Popen(
        [sys.executable, "-c", code],
        env={**os.environ, "PYTHONPATH": path, **environment},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def output_of(process):
    output, errors = process.communicate()
    assert process.returncode == 0, errors
    return output.strip()
