"""Inputs, and the comparison with float64, that the tests share."""

import os
import re
import subprocess
import sys
from functools import cache
from itertools import accumulate
from pathlib import Path

import torch

import onepass
from bench.narrow import quantised, widened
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


def integers(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


class PagedBatch:
    """A causal batch over shuffled pages. Unused slots hold NaN, and unused entries -1."""

    def __init__(self, device, queries, keys, page=16, heads=(8, 2), dims=(128, 128), shared=0):
        self.queries, self.keys, self.page = queries, keys, page
        counts = [-(-length // page) for length in keys]
        order = torch.randperm(sum(counts) + 1, dtype=torch.int32)
        table = torch.full((len(keys), max(counts)), -1, dtype=torch.int32)
        used = torch.zeros(len(order), page, dtype=torch.bool)
        for row, own, length in zip(table, order[1:].split(counts), keys, strict=True):
            row[: len(own)] = own
            row[: shared // page] = order[1 : 1 + shared // page]
            used[row[torch.arange(length) // page], torch.arange(length) % page] = True
        self.q, self.k, self.v = qkv(device, (sum(queries),), used.shape, heads, dims)
        self.k[~used], self.v[~used] = torch.nan, torch.nan
        self.options = {
            "causal": True,
            "cu_seqlens_q": starts(queries, device),
            "seqused_k": integers(keys, device),
            "page_table": table.to(device),
        }

    def narrow(self, kind):
        """Stores the cache as "float8", "int8" or "int4"."""
        for name in "kv":
            values = getattr(self, name)
            if kind == "float8":
                stored = values.to(torch.float8_e4m3fn)
                descale = torch.rand(len(self.keys), values.shape[2], device=values.device) + 0.5
                self.options[f"{name}_descale"] = descale
            else:
                stored, self.options[f"{name}_scale"] = quantised(values, kind)
            setattr(self, name, stored)
        return self

    def plan(self, **options):
        return onepass.plan(self.q, self.k, self.v, **(self.options | options))

    def attention(self, **options):
        return onepass.attention(self.q, self.k, self.v, **(self.options | options))

    def real_rows(self, name, index):
        """One sequence's "k" or "v" in float64."""
        length = self.keys[index]
        pages = self.options["page_table"][index, : -(-length // self.page)]
        rows = widened(getattr(self, name))[pages]
        if (scale := self.options.get(f"{name}_scale")) is not None:
            rows *= scale[pages][..., None]
        if (descale := self.options.get(f"{name}_descale")) is not None:
            rows *= descale[index][:, None]
        return rows.flatten(0, 1)[:length]

    def assert_accurate(self, out):
        """Each sequence meets the accuracy rule by itself."""
        assert out.shape[:2] == self.q.shape[:2]
        for index, rows in enumerate(torch.arange(sum(self.queries)).split(self.queries)):
            q = self.q.double()[rows]
            k, v = (self.real_rows(name, index) for name in "kv")
            if (qv := self.options.get("qv")) is not None:
                q, k = torch.cat([q, qv[rows].double()], -1), torch.cat([k, v], -1)
            exact, plain = (
                plain_attention(q.to(dtype), k.to(dtype), v.to(dtype), causal=True)[0]
                for dtype in (torch.float64, out.dtype)
            )
            fault = Expected.of(exact, plain).fault(out[rows])
            assert fault is None, f"sequence {index}: {fault}"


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
    tables = {name: options.pop(name, None) for name in ("mask", "bias", "kept")}
    for index, (rows, key_rows) in enumerate(zip(queries, keys, strict=True)):
        for name, table in tables.items():
            if table is not None:
                own = table.expand(len(queries), *(1, 1, 1, *table.shape)[-3:])[index]
                options[name] = own[:, : len(q[rows]), : len(k[key_rows])]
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


def attend(*inputs, **options):
    return onepass.attention(*inputs, return_lse=True, **options)


def gradients_of(function, inputs, cotangents, dtype=None, **options):
    """Of q, k, v and then any sinks and bias. The cotangents are dout and, optionally, dlse."""
    leaves = [x.detach().to(dtype or x.dtype).requires_grad_() for x in inputs]
    results = function(
        *leaves[:3], **dict(zip(("sinks", "bias"), leaves[3:], strict=False)), **options
    )
    results = results[: len(cotangents)]
    cotangents = [each.to(result.dtype) for each, result in zip(cotangents, results, strict=True)]
    return torch.autograd.grad(results, leaves, cotangents)


def assert_accurate_gradients(gradients, inputs, cotangents, **options):
    exact = gradients_of(reference, inputs, cotangents, torch.float64, **options)
    plain = gradients_of(reference, inputs, cotangents, **options)
    for index, (ours, *pair) in enumerate(zip(gradients, exact, plain, strict=True)):
        assert (ours.shape, ours.dtype) == (inputs[index].shape, inputs[index].dtype)
        fault = Expected.of(*pair).fault(ours)
        assert fault is None, f"gradient {index}: {fault}"


def compiled_for(device, function):
    """On a CPU, Inductor would spend half a minute in the C++ compiler."""
    backend = "inductor" if device == "cuda" else "aot_eager"
    return torch.compile(function, backend=backend, fullgraph=True)


def documented_examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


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


def pass_in_new_process(file_name, **environment):
    """Runs a file of tests whose imports must stay out of this process."""
    arguments = ["-q", "-p", "no:cacheprovider", str(Path(__file__).with_name(file_name))]
    process = start_python(f"import sys, pytest; sys.exit(pytest.main({arguments}))", **environment)
    output, errors = process.communicate()
    assert process.returncode == 0, output + errors
