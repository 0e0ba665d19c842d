"""Gradients: their accuracy against float64 autograd, and `onepass.attention_backward`."""

import numpy as np
import pytest
import torch

import onepass
from support import (
    assert_accurate,
    assert_accurate_gradients,
    attend,
    gradients_of,
    qkv,
    reference,
    starts,
)


def backward(inputs, dout=None, **options):
    out, lse = attend(*inputs, **options)
    dout = torch.randn_like(out) if dout is None else dout
    return dout, onepass.attention_backward(dout, *inputs, out, lse, **options)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("dims", [(64, 64), (128, 128), (256, 256)])
def test_the_accuracy_rule(device, dims, dtype):
    inputs = qkv(device, (2, 300), dims=dims, dtype=dtype)
    dout = torch.randn_like(inputs[0])
    gradients = gradients_of(attend, inputs, [dout], causal=True)
    assert_accurate_gradients(gradients, inputs, [dout], causal=True)


@pytest.mark.parametrize("dims", [(128, 128), (192, 128), (256, 256)])
def test_the_accuracy_rule_for_wide_float32_heads(dims):
    for seed in range(20):
        torch.manual_seed(seed)
        inputs = qkv("cpu", (2, 70), dims=dims, dtype=torch.float32)
        dout = torch.randn(2, 70, 4, dims[1])
        assert_accurate(onepass.attention(*inputs), *inputs)
        assert_accurate_gradients(gradients_of(attend, inputs, [dout]), inputs, [dout])


OPTIONS = {
    "plain": lambda device: {},
    "rows_without_keys": lambda device: {"causal": True},
    "top_left": lambda device: {"causal": True, "align": "top_left"},
    "window": lambda device: {"window": (20, 5)},
    "chunk": lambda device: {"chunk": 32},
    "softcap": lambda device: {"scale": 0.3, "softcap": 4.0},
    "alibi": lambda device: {"alibi_slopes": torch.rand(2, 4, device=device) / 4},
    "used_keys": lambda device: {"seqused_k": torch.tensor([9, 130], device=device)},
}


@pytest.mark.parametrize("name", OPTIONS)
def test_every_option_with_sinks_and_through_lse(device, name):
    options = OPTIONS[name](device)
    q, k, v = qkv(device, (2, 150), (2, 130))
    inputs = q, k, v, torch.randn(4, device=device).bfloat16() + 2
    cotangents = torch.randn_like(q), torch.randn(2, 4, 150, device=device)
    gradients = gradients_of(attend, inputs, cotangents, **options)
    assert_accurate_gradients(gradients, inputs, cotangents, **options)


def test_a_packed_batch_with_empty_sequences_and_padding(device):
    inputs = qkv(device, (103,), (95,), heads=(4, 1), dims=(192, 128))
    options = {
        "cu_seqlens_q": starts([0, 70, 30], device),
        "cu_seqlens_k": starts([40, 50, 0], device),
        "seqused_q": torch.tensor([0, 66, 30], device=device),
    }
    dout, (dq, dk, dv) = backward(inputs, **options)
    assert_accurate_gradients((dq, dk, dv), inputs, [dout], **options)
    for unused in (dq[66:], dk[:40], dv[:40], dk[90:], dv[90:]):
        assert not unused.any()


def test_float32_is_close_to_float64():
    inputs = (*qkv("cpu", dims=(40, 24), dtype=torch.float32), torch.randn(4))
    cotangents = torch.randn(2, 70, 4, 24), torch.randn(2, 4, 70)
    options = {"causal": True, "softcap": 3.0, "alibi_slopes": torch.rand(4)}
    ours = gradients_of(attend, inputs, cotangents, **options)
    exact = gradients_of(reference, inputs, cotangents, torch.float64, **options)
    torch.testing.assert_close(ours, exact, check_dtype=False, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("q_rows", "k_rows"), [((0, 9), (0, 9)), ((2, 0), (2, 9)), ((2, 9), (2, 0))]
)
def test_tensors_without_elements(device, q_rows, k_rows):
    inputs = qkv(device, q_rows, k_rows)
    for gradient, tensor in zip(backward(inputs)[1], inputs, strict=True):
        assert torch.equal(gradient, torch.zeros_like(tensor))


def test_shards_of_the_keys_use_the_merged_out_and_lse(device):
    q, k, v = qkv(device, (2, 70), (2, 200))
    out, lse = attend(q, k, v)
    dout = torch.randn_like(out)
    shards = [
        onepass.attention_backward(dout, q, k[:, keys], v[:, keys], out, lse)
        for keys in (slice(0, 77), slice(77, 200))
    ]
    dqs, dks, dvs = zip(*shards, strict=True)
    assert_accurate_gradients((sum(dqs), torch.cat(dks, 1), torch.cat(dvs, 1)), (q, k, v), [dout])


def test_writes_into_slices_of_one_gradient(device):
    inputs = qkv(device, heads=(4, 4))
    out, lse = attend(*inputs)
    dqkv = out.new_full((2, 70, 3, 4, 64), torch.nan)
    dq, dk, dv = dqkv.unbind(2)
    results = onepass.attention_backward(out + 1, *inputs, out, lse, dq=dq, dk=dk, dv=dv)
    assert [id(result) for result in results] == [id(dq), id(dk), id(dv)]
    assert torch.equal(dqkv, torch.stack(backward(inputs, out + 1)[1], dim=2))


def test_numpy_gives_what_pytorch_does():
    inputs = qkv("cpu", dtype=torch.float16)
    tensors = (torch.randn_like(inputs[0]), *inputs, *attend(*inputs))
    arrays = [tensor.numpy() for tensor in tensors]
    for array in arrays:
        array.flags.writeable = False
    expected = onepass.attention_backward(*tensors, sinks=torch.ones(4))
    results = onepass.attention_backward(*arrays, sinks=np.ones(4, np.float32))
    assert len(results) == 4
    for result, tensor in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, tensor.numpy(), strict=True)
    with pytest.raises(ValueError, match="dk is read-only"):
        onepass.attention_backward(*arrays, dk=arrays[2])


@pytest.mark.parametrize(
    ("kind", "message", "name", "spoil"),
    [
        (ValueError, "dout must have shape", "dout", lambda x: x[:, :9]),
        (ValueError, "dout must be bfloat16", "dout", lambda x: x.float()),
        (TypeError, "dout must be a torch.Tensor", "dout", lambda x: None),
        (ValueError, "out must have shape", "out", lambda x: x.transpose(1, 2)),
        (ValueError, "out is float16", "out", lambda x: x.half()),
        (ValueError, "lse must have shape", "lse", lambda x: x.transpose(1, 2)),
        (ValueError, "lse must be float32", "lse", lambda x: x.bfloat16()),
        (TypeError, "lse must be a torch.Tensor", "lse", lambda x: None),
        (ValueError, "dlse must have shape", "dlse", lambda x: x[0]),
        (ValueError, "dk must have shape", "dk", lambda x: x[:1]),
    ],
)
def test_bad_input_is_refused_by_name(device, kind, message, name, spoil):
    q, k, v = qkv(device)
    out, lse = attend(q, k, v)
    dq = torch.full_like(q, 7)
    arguments = {"dout": out + 1, "out": out, "lse": lse, "dlse": lse + 1, "dk": k + 1}
    arguments[name] = spoil(arguments[name])
    with pytest.raises(kind, match=message):
        onepass.attention_backward(q=q, k=k, v=v, dq=dq, **arguments)
    assert (dq == 7).all()


@pytest.mark.cuda
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("kind", ["causal", "window", "packed"])
def test_200_repeats_give_the_same_bits(dim, kind):
    options = {"causal": True, "window": (128, 0) if kind == "window" else None}
    if kind == "packed":
        options["cu_seqlens_q"] = options["cu_seqlens_k"] = starts([1100, 1, 0, 947], "cuda")
    inputs = qkv("cuda", (2048,) if kind == "packed" else (1, 2048), heads=(16, 2), dims=(dim, dim))
    out, lse = attend(*inputs, **options)
    dout = torch.randn_like(out)

    def gradients():
        results = onepass.attention_backward(dout, *inputs, out, lse, **options)
        return torch.cat(results, dim=-2)

    first = gradients()
    assert not torch.stack([(gradients() != first).any() for _ in range(200)]).any()


@pytest.mark.cuda
def test_the_workspace_follows_the_real_tokens():
    # Rounding each sequence up to a tile of 128 rows would pass 2^31 elements.
    inputs = qkv("cuda", (8300, 1), (8300, 2), heads=(16, 16), dims=(128, 128))
    out, lse = attend(*inputs)
    dout = torch.randn_like(out)
    torch.cuda.reset_peak_memory_stats()
    gradients = onepass.attention_backward(dout, *inputs, out, lse)
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    assert workspace <= 1.1 * 4 * out.numel()
    last = slice(-3, None)
    assert_accurate_gradients([x[last] for x in gradients], [x[last] for x in inputs], [dout[last]])


@pytest.mark.cuda
@pytest.mark.parametrize("strides", [(2**30 + 2**20, 256, 64, 1), (256, 2**24 + 2**23, 64, 1)])
def test_rows_beyond_32_bit_offsets(strides):
    inputs = qkv("cuda", (3, 100))
    out, lse = attend(*inputs)
    dout, expected = backward(inputs)
    memory = out.new_empty(2**31 + 2**29)
    far_dout, far_dq = (memory.as_strided(out.shape, strides, offset) for offset in (0, 2**16))
    results = onepass.attention_backward(far_dout.copy_(dout), *inputs, out, lse, dq=far_dq)
    torch.testing.assert_close(results, expected, rtol=0, atol=0)
