"""The call's results, against float64."""

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import scaled_dot_product_attention

import onepass
from onepass._adapters import for_torch
from support import assert_accurate, check_call, output_of, qkv, reference, start_python, starts


def test_the_reference_agrees_with_pytorch():
    q, k, v = qkv("cpu", (2, 9), (2, 14), dtype=torch.float64)
    heads_first = (x.transpose(1, 2) for x in (q, k, v))
    theirs = scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    ours, _ = reference(q, k, v, causal=True, align="top_left")
    torch.testing.assert_close(ours, theirs.transpose(1, 2))


def test_the_accuracy_rule_notices_one_missing_key():
    q, k, v = qkv("cpu")
    with pytest.raises(AssertionError, match="wrong result"):
        assert_accurate(onepass.attention(q, k[:, 1:], v[:, 1:]), q, k, v)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"causal": True, "align": "top_left"},
        {"window": (17, 5)},
        {"window": [None, 3]},
        {"window": (40, -1), "causal": True},
        {"chunk": 48, "causal": True},
        {"scale": 0.3},
        {"scale": 0},
        {"softcap": 2.0},
    ],
    ids=str,
)
def test_options(device, dtype, options):
    check_call(*qkv(device, (2, 70), (2, 200), dtype=dtype), **options)


@pytest.mark.parametrize("dims", [(59, 59), (72, 72), (128, 128), (192, 128), (256, 256)], ids=str)
def test_head_sizes(device, dims):
    check_call(*qkv(device, (1, 150), heads=(6, 2), dims=dims), causal=True)


@pytest.mark.parametrize("shape", [(4,), (2, 4)], ids=str)
def test_alibi_and_sinks(device, shape):
    slopes, sinks = torch.rand(shape, device=device) / 8, torch.randn(4, device=device).bfloat16()
    check_call(*qkv(device), alibi_slopes=slopes, sinks=sinks)


@pytest.mark.parametrize("index_type", [torch.int32, torch.int64], ids=str)
def test_packed_batch_with_empty_sequences_and_padding(device, index_type):
    out, lse = check_call(
        *qkv(device, (110,), (90,)),
        causal=True,
        cu_seqlens_q=starts([0, 70, 30], device, index_type),
        cu_seqlens_k=starts([40, 50, 0], device, index_type),
        seqused_k=torch.tensor([40, 33, 0], dtype=index_type, device=device),
    )
    assert not out[70:].any()
    assert lse[:, 70:].isneginf().all()


@pytest.mark.parametrize("rows", [((0, 5), (0, 5)), ((2, 0), (2, 5)), ((2, 5), (2, 0))], ids=str)
def test_tensors_with_no_elements(device, rows):
    out, _ = check_call(*qkv(device, *rows))
    assert not out.any()


def _offset(x):
    return torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x.transpose(1, 2).contiguous().transpose(1, 2), id="heads first"),
        pytest.param(lambda x: torch.stack([x, x], dim=2)[:, :, 1], id="fused projection"),
        pytest.param(lambda x: x.repeat_interleave(2, dim=-1)[..., ::2], id="last stride 2"),
        pytest.param(lambda x: x[:1].expand_as(x), id="broadcast"),
        pytest.param(_offset, id="misaligned"),
        pytest.param(lambda x: torch.nn.Parameter(x, requires_grad=False), id="parameter"),
    ],
)
def test_layout_does_not_change_the_bits(device, layout):
    views = [layout(x) for x in qkv(device)]
    expected = onepass.attention(*(x.contiguous().clone() for x in views), causal=True)
    result = onepass.attention(*views, causal=True)
    assert result.is_contiguous()
    assert torch.equal(result, expected)


def test_writes_into_a_strided_out_and_nowhere_else(device):
    q, k, v = qkv(device)
    buffer = q.new_full((2, 70, 4, 3, 64), 7)
    out = buffer[:, :, :, 1]
    assert onepass.attention(q, k, v, out=out) is out
    assert torch.equal(out, onepass.attention(q, k, v))
    assert (buffer[:, :, :, ::2] == 7).all()


def test_autograd_learns_that_out_was_overwritten():
    q, k, v = qkv("cpu")
    out = torch.zeros_like(q)
    loss = (torch.ones_like(q, requires_grad=True) * out).sum()
    onepass.attention(q, k, v, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_runs_on_trainable_inputs_without_grad_mode(device, mode):
    q, k, v = (x.requires_grad_() for x in qkv(device))
    with mode():
        assert_accurate(onepass.attention(q, k, v, out=torch.empty_like(q)), q, k, v)


def test_pytorch_without_the_exchange_table(device, monkeypatch):
    monkeypatch.setattr(for_torch, "FRAMEWORK", for_torch.describe_torch(use_exchange=False))
    check_call(*qkv(device), causal=True, seqused_k=torch.tensor([70, 9], device=device))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
def test_numpy_gives_what_pytorch_does(dtype):
    tensors = qkv("cpu", dims=(40, 24), dtype=getattr(torch, dtype.__name__))
    arrays = [x.float().numpy().astype(dtype) for x in tensors]
    out, lse = onepass.attention(*arrays, seqused_k=np.array([70, 9]), return_lse=True)
    expected, expected_lse = check_call(*tensors, seqused_k=torch.tensor([70, 9]))
    assert (type(out), out.dtype) == (np.ndarray, dtype)
    np.testing.assert_array_equal(out.astype(np.float32), expected.float().numpy())
    np.testing.assert_array_equal(lse, expected_lse.numpy(), strict=True)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(
    "layout",
    [
        pytest.param(lambda x: x[::-1, ::-1, :, ::-1], id="negative strides"),
        pytest.param(np.asfortranarray, id="fortran"),
        pytest.param(lambda x: np.broadcast_to(x[:1], x.shape), id="read-only"),
    ],
)
def test_numpy_layout_does_not_change_the_bits(layout, dtype):
    views = [layout(x.float().numpy().astype(dtype)) for x in qkv("cpu")]
    expected = onepass.attention(*(x.copy(order="C") for x in views))
    assert onepass.attention(*views).tobytes() == expected.tobytes()


def test_importing_onepass_imports_no_framework():
    code = "import sys, onepass; print({'numpy', 'torch', 'paddle'} & set(sys.modules))"
    assert output_of(start_python(code)) == "set()"


@st.composite
def calls(draw, device):
    """Any call. Few head sizes are drawn on CUDA, where each one compiles a kernel."""
    torch.manual_seed(draw(st.integers(0, 2**16)))
    batch, kv_heads, group = (draw(st.integers(1, 3)) for _ in range(3))
    sides = st.none() | st.integers(-1, 150)
    options = {
        "causal": draw(st.booleans()),
        "align": draw(st.sampled_from(["bottom_right", "top_left"])),
        "window": draw(st.none() | st.tuples(sides, sides)),
        "chunk": draw(st.none() | st.integers(1, 150)),
        "scale": draw(st.sampled_from([None, 0.05, -0.2])),
    }
    rows = []
    for side in "qk":
        lengths = draw(st.lists(st.integers(0, 200), min_size=batch, max_size=batch))
        if draw(st.booleans()):
            options[f"cu_seqlens_{side}"] = starts(lengths, device)
            rows.append((sum(lengths) + draw(st.integers(0, 3)),))
        else:
            rows.append((batch, max(lengths)))
        if draw(st.booleans()):
            used = [draw(st.integers(0, length)) for length in lengths]
            options[f"seqused_{side}"] = torch.tensor(used, device=device)
    if draw(st.booleans()):
        options["sinks"] = torch.randn(kv_heads * group, device=device)
    if draw(st.booleans()):
        options["softcap"] = 3.0
        options["alibi_slopes"] = torch.rand(kv_heads * group, device=device) / 16
    dim = st.integers(8, 256) if device == "cpu" else st.just(64)
    dtypes = [torch.bfloat16, torch.float16] if device == "cpu" else [torch.bfloat16]
    heads, dims = (kv_heads * group, kv_heads), (draw(dim), draw(dim))
    return qkv(device, *rows, heads, dims, draw(st.sampled_from(dtypes))), options


@settings(max_examples=80)
@given(st.data())
def test_any_call_is_accurate_and_repeats_its_bits(device, data):
    inputs, options = data.draw(calls(device))
    out, _ = check_call(*inputs, **options)
    assert torch.equal(onepass.attention(*inputs, **options), out)
