"""`onepass.merge`."""

import numpy as np
import pytest
import torch

import onepass
from cache_support import Guarded
from support import assert_accurate, qkv


def random_parts(device, count=2, rows=(2, 9, 3), dim=64, dtype=torch.bfloat16):
    *batch, tokens, heads = rows
    outs = torch.randn(count, *rows, dim, dtype=dtype, device=device)
    return outs, 3 * torch.randn(count, *batch, heads, tokens, device=device)


def assert_merged(result, outs, lses):
    """`result` is the float64 answer, to the precision of its type."""
    lses = torch.stack(list(lses)).double()
    lses[lses.isinf()] = -torch.inf
    weights = lses.softmax(0).nan_to_num(0).transpose(-1, -2)[..., None]
    terms = weights * torch.stack([out.double() for out in outs])
    torch.testing.assert_close(result[0], terms.where(weights > 0, 0).sum(0).to(result[0].dtype))
    torch.testing.assert_close(result[1], lses.logsumexp(0).float())


@pytest.mark.parametrize(
    ("count", "rows", "dim", "dtype"),
    [
        (1, (2, 9, 3), 64, torch.bfloat16),
        (2, (70, 4), 128, torch.bfloat16),
        (3, (2, 9, 3), 59, torch.float16),
        (5, (11, 1), 512, torch.float16),
        (32, (1, 5, 2), 72, torch.float32),
        (2, (7, 3), 1, torch.float32),
        (2, (0, 3), 64, torch.bfloat16),
    ],
)
def test_parts_of_every_layout_and_type(device, count, rows, dim, dtype):
    outs, lses = random_parts(device, count, rows, dim, dtype)
    result = onepass.merge(outs, lses)
    assert result[0].dtype == dtype
    assert_merged(result, outs, lses)


def test_split_attention_merges_to_the_whole(device):
    q, k, v = qkv(device, (2, 5), (2, 90))
    cuts = [slice(20), slice(20, 20), slice(20, 90)]
    parts = [onepass.attention(q, k[:, cut], v[:, cut], return_lse=True) for cut in cuts]
    assert_accurate(onepass.merge(*zip(*parts, strict=True)), q, k, v)


def test_rows_without_keys_count_for_nothing(device):
    outs, lses = random_parts(device, 3, (5, 1))
    for token, empty in enumerate([[0], [1, 2], [0, 1, 2], [0, 1, 2]]):
        outs[empty, token] = torch.nan
        lses[empty, :, token] = torch.inf if token % 2 else -torch.inf
    lses[:, 0, 4] = torch.tensor([-1e30, 3e38, 1e4])
    out, lse = onepass.merge(outs, lses)
    assert_merged((out, lse), outs, lses)
    assert torch.equal(out[1], outs[0, 1])


def test_a_broken_lse_is_not_hidden(device):
    outs, lses = random_parts(device)
    lses[1] = torch.nan
    assert all(x.isnan().all() for x in onepass.merge(outs, lses))


def test_a_float32_sum_takes_16_bit_parts_in_place(device):
    outs, lses = random_parts(device, 3, (40, 4), 512)
    out, lse = outs[0].float(), lses[0].clone()
    for part in (1, 2):
        result = onepass.merge([outs[part], out], [lses[part], lse], out=out, lse=lse)
    assert result[0] is out
    assert_merged((out, lse), outs, lses)


@pytest.mark.parametrize("layout", ["heads_first", "shifted", "strided"])
def test_strided_results_are_written_and_nothing_else(device, layout):
    outs, lses = random_parts(device)
    out = Guarded(device, outs.shape[1:], outs.dtype, layout)
    lse = Guarded(device, lses.shape[1:], lses.dtype, layout)
    assert_merged(onepass.merge(outs, lses, out=out.tensor, lse=lse.tensor), outs, lses)
    for part in (out, lse):
        part.wanted[:] = part.tensor
        part.check()


@pytest.mark.cuda
def test_a_graph_follows_its_inputs():
    outs, lses = random_parts("cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = onepass.merge(outs, lses)
    lses.normal_()
    graph.replay()
    assert_merged(result, outs, lses)


def test_numpy_arrays_and_compiled_calls():
    outs, lses = random_parts("cpu", dtype=torch.float16)
    result = onepass.merge(outs.numpy(), lses.numpy())
    assert all(isinstance(x, np.ndarray) for x in result)
    assert_merged([torch.from_numpy(x) for x in result], outs, lses)
    compiled = torch.compile(onepass.merge, backend="aot_eager", fullgraph=True)
    out = torch.zeros(outs.shape[1:])
    assert_merged((out, compiled(list(outs), list(lses), out=out)[1]), outs, lses)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda outs, lses: {"outs": [], "lses": []}, "one length above 0"),
        (lambda outs, lses: {"lses": lses[:1]}, "have 2 and 1"),
        (lambda outs, lses: {"outs": [outs[0]] * 33, "lses": [lses[0]] * 33}, "from 1 to 32"),
        (lambda outs, lses: {"outs": [outs[0], outs[1, 1:]]}, "each of outs must have shape"),
        (lambda outs, lses: {"outs": outs[:, 0]}, r"outs\[0\] must be \(batch"),
        (lambda outs, lses: {"outs": outs.int()}, "each of outs must be float32"),
        (lambda outs, lses: {"lses": lses.half()}, "each of lses must be float32"),
        (lambda outs, lses: {"lses": lses[..., 1:]}, "each of lses must have shape"),
        (lambda outs, lses: {"out": outs[1].transpose(0, 1)}, "out must not share memory"),
        (lambda outs, lses: {"lse": torch.zeros(3).expand(3, 3)}, "lse must not overlap itself"),
        (lambda outs, lses: {"lses": lses.clone().requires_grad_()}, "requires grad"),
    ],
)
def test_bad_input_is_refused_before_any_write(change, message):
    outs, lses = random_parts("cpu", rows=(3, 3))
    before = outs.clone()
    with pytest.raises((ValueError, NotImplementedError), match=message):
        onepass.merge(**{"outs": outs, "lses": lses, "out": outs[0]} | change(outs, lses))
    assert torch.equal(outs, before)
