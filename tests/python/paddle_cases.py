"""The cases that test_paddle.py runs. PyTorch supplies the float64 reference."""

import inspect
from functools import partial
from importlib import import_module

import paddle
import pytest
import torch

import onepass
from onepass import paddle as ours
from support import assert_accurate, assert_accurate_gradients, qkv, reference, starts

TUNING = (1, False, False, 0)


def to_paddle(tensor, trains=False):
    result = paddle.from_dlpack(tensor.clone())
    result.stop_gradient = not trains
    return result


def to_torch(*tensors):
    return tuple(torch.from_dlpack(x.detach()) for x in tensors)


def small(trains=False, **shape):
    return [to_paddle(x, trains) for x in qkv("cpu", (2, 9), dtype=torch.float32, **shape)]


def version_3(q, k, v, qv=None, descales=(None,) * 3):
    return ours.flash_attn_v3(q, k, v, qv, *descales, 0.2, False, -1, -1, 0.0, *TUNING)


def check_both_passes(function, inputs, **options):
    out = function(*map(to_paddle, inputs))
    assert out.stop_gradient
    assert_accurate(*to_torch(out), *inputs, **options)
    leaves = [to_paddle(x, trains=True) for x in inputs]
    dout = torch.randn_like(*to_torch(out))
    function(*leaves).backward(to_paddle(dout))
    assert_accurate_gradients(to_torch(*(x.grad for x in leaves)), inputs, [dout], **options)


@pytest.mark.parametrize(
    "name",
    [
        "flash_attention",
        "flash_attn_unpadded",
        "flashmask_attention",
        "scaled_dot_product_attention",
    ],
)
def test_the_parameters_are_paddles(name):
    def parameters(module):
        found = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in found]

    theirs = "paddle.nn.functional" + (".flash_attention" if name.startswith("flash") else "")
    assert parameters(ours) == parameters(import_module(theirs))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("dims", "scale"), [((64, 64), None), ((192, 128), None), ((32, 48), 0.3)])
def test_flash_attention(dtype, dims, scale):
    def call(*inputs):
        out, softmax = ours.flash_attention(*inputs, 0.0, True, softmax_scale=scale)
        assert softmax is None
        return out

    inputs = qkv("cpu", (2, 30), (2, 45), dims=dims, dtype=dtype)
    check_both_passes(call, inputs, causal=True, align="top_left", scale=scale)


@pytest.mark.parametrize(("deterministic", "align"), [(False, "bottom_right"), (True, "top_left")])
def test_paddles_flags_choose_the_alignment(monkeypatch, deterministic, align):
    flags = {"FLAGS_flash_attn_version": 3, "FLAGS_cudnn_deterministic": deterministic}
    monkeypatch.setattr(ours, "_flag", flags.get)  # A CPU build has neither.
    inputs = qkv("cpu", (2, 30), (2, 45))
    check_both_passes(
        lambda *inputs: ours.flash_attention(*inputs, causal=True)[0],
        inputs, causal=True, align=align,
    )  # fmt: skip


def test_float32():
    inputs = qkv("cpu", (2, 30), (2, 45), dims=(192, 128), dtype=torch.float32)
    check_both_passes(lambda *inputs: ours.flash_attention(*inputs)[0], inputs)


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_tensors_with_no_elements(batch, queries, keys):
    leaves = [paddle.ones([batch, tokens, 4, 64]) for tokens in (queries, keys, keys)]
    for leaf in leaves:
        leaf.stop_gradient = False
    out = ours.flash_attention(*leaves)[0]
    out.backward(paddle.ones_like(out))
    for result, model in zip([out, *(x.grad for x in leaves)], [leaves[0], *leaves], strict=True):
        assert result.shape == model.shape
        assert not result.numpy().any()


@pytest.mark.parametrize("longest", [int, paddle.to_tensor])
def test_packed_sequences(longest):
    bounds = {"cu_seqlens_q": starts([25, 0, 5], "cpu"), "cu_seqlens_k": starts([15, 3, 9], "cpu")}
    rest = (*map(to_paddle, bounds.values()), longest(25), longest(15), 0.2, 0.0, True)
    check_both_passes(
        lambda *inputs: ours.flash_attn_unpadded(*inputs, *rest)[0],
        qkv("cpu", (30,), (27,)), causal=True, align="top_left", scale=0.2, **bounds,
    )  # fmt: skip


@pytest.mark.parametrize("batched", [True, False])
def test_scaled_dot_product_attention_agrees_with_paddles(batched):
    inputs = qkv("cpu", (1, 20), (1, 33))

    def call(*inputs, module=ours):
        inputs = inputs if batched else [x[0] for x in inputs]
        out = module.scaled_dot_product_attention(*inputs, None, 0.5, True, False, scale=0.2)
        assert out.ndim == inputs[0].ndim
        return out if batched else out[None]

    check_both_passes(call, inputs, causal=True, align="top_left", scale=0.2)
    wide = [to_paddle(x.float()) for x in inputs]
    outs = (call(*wide, module=each) for each in (ours, paddle.nn.functional))
    torch.testing.assert_close(*to_torch(*outs))


@pytest.mark.parametrize("causal", [False, True])
def test_version_3_and_its_gradient(causal):
    inputs = qkv("cpu", (2, 30), (2, 45), dims=(64, 32))
    scoring = (0.2, causal, 9, 4, 3.0)
    options = {"scale": 0.2, "causal": causal, "window": (9, 4), "softcap": 3.0}
    leaves = [to_paddle(x, trains=True) for x in inputs]
    results = ours.flash_attn_v3(*leaves, *(None,) * 4, *scoring, *TUNING)
    assert_accurate(to_torch(*results), *inputs, **options)
    cotangents = [torch.randn_like(x) for x in to_torch(*results)]
    gradients = ours.flash_attn_v3_grad(*leaves, *results, to_paddle(cotangents[0]), *scoring, 0)
    assert_accurate_gradients(to_torch(*gradients), inputs, cotangents[:1], **options)
    gradients = paddle.grad(list(results), leaves, [to_paddle(x) for x in cotangents])
    assert_accurate_gradients(to_torch(*gradients), inputs, cotangents, **options)


def test_version_3_with_latent_queries():
    q, k, v = qkv("cpu", heads=(4, 1))
    qv = torch.randn_like(q)
    results = version_3(*map(to_paddle, (q, k, v, qv)))
    assert_accurate(to_torch(*results), torch.cat([q, qv], -1), torch.cat([k, v], -1), v, scale=0.2)


def test_version_3_with_float8():
    stored = [x.to(torch.float8_e4m3fn) for x in qkv("cpu")]
    factors = (0.5, 2.0, 4.0)
    descales = [paddle.full([2, 2], factor) for factor in factors]
    results = version_3(*map(to_paddle, stored), descales=descales)
    real = [x.bfloat16() * factor for x, factor in zip(stored, factors, strict=True)]
    assert_accurate(to_torch(*results), *real, scale=0.2)


def test_strides_change_nothing():
    whole = paddle.randn([2, 4, 20, 3, 32])
    whole.stop_gradient = False
    views = [whole[:, :, ::2, index, 8:24].transpose([0, 2, 1, 3]) for index in range(3)]
    dout = paddle.randn([2, 16, 4, 10]).transpose([0, 3, 2, 1])
    assert not any(x.is_contiguous() for x in (*views, dout))
    results = []
    for *inputs, cotangent in ([*views, dout], [x.contiguous() for x in (*views, dout)]):
        out, _ = ours.flash_attention(*inputs, causal=True)
        results.append(to_torch(out, *paddle.grad(out, whole, cotangent, retain_graph=True)))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize("leaves", [True, False])
def test_the_gradient_of_each_input_alone(leaves):
    inputs = small(trains=True)

    def loss():
        return ours.flash_attention(*(x if leaves else x * 1 for x in inputs))[0].square().sum()

    for x, expected in zip(inputs, paddle.grad(loss(), inputs), strict=True):
        assert paddle.equal_all(paddle.grad(loss(), x)[0], expected)


def test_one_tensor_as_all_three_inputs():
    x = torch.randn(2, 9, 2, 32)
    leaf = to_paddle(x, trains=True)
    ours.flash_attention(leaf, leaf, leaf)[0].sum().backward()
    exact = x.double().requires_grad_()
    reference(exact, exact, exact)[0].sum().backward()
    torch.testing.assert_close(*to_torch(leaf.grad), exact.grad.float())


def test_a_loss_of_lse_alone_with_one_trainable_input():
    q, k, v = small()
    k.stop_gradient = False
    version_3(q, k, v)[1].sum().backward()
    assert q.grad is None
    assert v.grad is None
    exact = [x.double().requires_grad_() for x in to_torch(q, k, v)]
    reference(*exact, scale=0.2)[1].sum().backward()
    torch.testing.assert_close(*to_torch(k.grad), exact[1].grad.float())


def test_autocast(monkeypatch):
    # Paddle turns it on only for accelerators.
    monkeypatch.setattr(paddle.amp, "is_autocast_enabled", lambda: True)
    monkeypatch.setattr(paddle.amp, "get_autocast_dtype", lambda: "bfloat16")
    q, k, v = small(trains=True)
    out, _ = ours.flash_attention(q, k, v)
    out.backward(paddle.ones_like(out))
    assert (out.dtype, q.grad.dtype) == (paddle.bfloat16, paddle.float32)


@pytest.mark.parametrize("shape", [(9, 12), (2, 9, 12), (1, 4, 9, 12)])
def test_attn_mask(shape):
    inputs, bias = qkv("cpu", (2, 9), (2, 12)), torch.randn(shape).bfloat16()
    ours_shape = (2, 1, 9, 12) if len(shape) == 3 else shape
    for name, mask in {"mask": bias > -0.5, "bias": bias}.items():
        call = partial(ours.scaled_dot_product_attention, attn_mask=to_paddle(mask))
        check_both_passes(call, inputs, **{name: mask.view(ours_shape)})

    leaf = to_paddle(bias, trains=True)
    ours.scaled_dot_product_attention(*map(to_paddle, inputs), leaf).sum().backward()
    onepass.attention(*inputs, bias=bias.requires_grad_().view(ours_shape)).sum().backward()
    assert torch.equal(*to_torch(leaf.grad), bias.grad)


@pytest.mark.parametrize(("causal", "columns"), [(True, 1), (True, 2), (False, 2), (False, 4)])
def test_flashmask(causal, columns):
    inputs, row = qkv("cpu", (2, 40)), torch.arange(40)[:, None]
    bounds = torch.randint(41, (2, 2, 40, columns), dtype=torch.int32)
    first, *others = bounds.repeat_interleave(2, 1)[:, :, None].unbind(-1)
    hidden = row >= first
    if columns == 2:
        hidden = hidden & (row < others[0]) if causal else hidden | (row < others[0])
    if columns == 4:
        hidden = (hidden & (row < others[0])) | ((row >= others[1]) & (row < others[2]))
    call = partial(ours.flashmask_attention, startend_row_indices=to_paddle(bounds), causal=causal)
    check_both_passes(call, inputs, mask=~hidden, causal=causal)


def test_flashmasks_other_options():
    inputs = qkv("cpu", (2, 40))
    check_both_passes(partial(ours.flashmask_attention, window_size=(5, 2)), inputs, window=(5, 2))
    result = ours.flashmask_attention(
        *map(to_paddle, inputs), causal=True, window_size=7, return_softmax_lse=True
    )
    assert_accurate(to_torch(*result), *inputs, window=(7, 0))
    with pytest.raises(ValueError, match="startend_row_indices must be"):
        ours.flashmask_attention(*small(), paddle.zeros([2, 1, 9, 1], "int32"))
    with pytest.raises(ValueError, match="block_mask must be"):
        ours.flashmask_attention(*small(), block_mask=paddle.ones([2, 1, 2, 1], "int32"))
    with pytest.raises(NotImplementedError, match="mask_function"):  # It needs a GPU.
        ours.flashmask_attention(*small(), block_mask=paddle.ones([2, 1, 1, 1], "int32"))


def test_dropout():
    q, k, v = small(trains=True)
    paddle.seed(1)
    first, second = (ours.flash_attention(q, k, v, 0.5)[0] for _ in range(2))
    paddle.seed(1)
    again, pair = ours.flashmask_attention(q, k, v, dropout=0.5, return_seed_offset=True)
    fixed, _ = ours.flash_attention(q, k, v, 0.5, fixed_seed_offset=pair)
    assert (first == again).all()
    assert (first == fixed).all()
    assert (first != second).any()

    first.sum().backward()
    inputs = [x.requires_grad_() for x in to_torch(q, k, v)]
    onepass.attention(*inputs, dropout=0.5, seed=int(pair[0])).sum().backward()
    assert torch.equal(*to_torch(v.grad), inputs[2].grad)
    with pytest.raises(NotImplementedError, match="rng_name"):
        ours.flash_attention(q, k, v, 0.5, rng_name="local_seed")


def test_what_is_missing_is_refused_by_name():
    inputs, bounds = small(), paddle.to_tensor([0, 9], "int32")
    packed = (*(x[0] for x in inputs), bounds, bounds, 9, 9, 0.2)
    flash = {"return_softmax": True}
    plain = {"backend": "p2p"}
    for function, arguments, refused in [
        (ours.flash_attention, inputs, flash),
        (ours.flash_attn_unpadded, packed, flash),
        (ours.scaled_dot_product_attention, inputs, plain),
    ]:
        for name, value in refused.items():
            with pytest.raises(NotImplementedError, match=name):
                function(*arguments, **{name: value})


def test_missing_gradients_are_refused():
    q, k, v = small(trains=True)
    with pytest.raises(NotImplementedError, match="q_v_"):
        version_3(q, k, v, q)
    wide = small(trains=True, dims=(320, 320))
    with pytest.raises(NotImplementedError, match="head size above 256"):
        ours.flash_attention(*wide)
    with paddle.no_grad():
        ours.flash_attention(*wide)
    (dq,) = paddle.grad(ours.flash_attention(q, k, v)[0].sum(), q, create_graph=True)
    # Paddle wraps what a backward pass raises in a type of its own choosing.
    with pytest.raises(Exception, match="no second derivative"):
        dq.sum().backward()


@pytest.mark.parametrize("changed", ["k", "out"])
def test_a_change_in_place_before_the_backward_pass_is_an_error(changed):
    q, k, v = (x * 1 for x in small(trains=True))
    out, _ = ours.flash_attention(q, k, v)
    {"k": k, "out": out}[changed].scale_(2.0)
    with pytest.raises(Exception, match="changed in place"):
        out.sum().backward()


@pytest.mark.parametrize("trains", [False, True])
def test_bad_input(trains):
    q, k, v = small(trains)
    for inputs, error, words in [
        ((q.numpy(), k, v), TypeError, "must be a paddle.Tensor"),
        ((q, None, v), TypeError, "must be a paddle.Tensor"),
        ((q.astype("float64"), k, v), TypeError, "float64"),
        ((q, k, v[:, :5]), ValueError, "v"),
        ((q[:, :, :3], k, v), ValueError, "heads"),
        ((q[0], k, v), ValueError, "axes|has shape"),
    ]:
        for function in (ours.flash_attention, ours.scaled_dot_product_attention):
            with pytest.raises(error, match=words):
                function(*inputs)
    with pytest.raises(TypeError, match="k must be a dense tensor"):
        ours.flash_attention(q, k.to_sparse_coo(2), v)
    with pytest.raises(ValueError, match="enable_gqa"):
        ours.scaled_dot_product_attention(q, k, v, enable_gqa=False)
    with paddle.no_grad(), pytest.raises((TypeError, ValueError), match="k_descale"):
        version_3(q, k, v, descales=(None, paddle.ones([2, 2]), None))
