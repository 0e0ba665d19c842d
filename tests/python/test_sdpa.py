"""`onepass.torch`, against PyTorch's own `scaled_dot_product_attention` in float64."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.nn.functional import scaled_dot_product_attention as theirs

from bench.reference import Expected, plain_attention
from onepass.torch import scaled_dot_product_attention as ours
from onepass.torch import serving_sdpa


def tensors(device, *leading, tokens=(40, 70), dims=(64, 32)):
    shapes = [(tokens[0], dims[0]), (tokens[1], dims[0]), (tokens[1], dims[1])]
    return [
        torch.randn(*axes, *shape, dtype=torch.bfloat16, device=device)
        for axes, shape in zip(leading, shapes, strict=True)
    ]


def with_gradients(function, inputs, dout, dtype, **options):
    inputs = [x.detach().to(dtype).requires_grad_() for x in inputs]
    out = function(*inputs, **options)
    return out.detach(), *torch.autograd.grad(out, inputs, dout.to(dtype))


def plain(q, k, v, attn_mask=None, is_causal=False, scale=None, enable_gqa=False):
    """PyTorch's own plain attention would widen 16-bit inputs."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if is_causal:
        scores = scores.masked_fill(torch.ones_like(scores).triu(1).bool(), -torch.inf)
    if attn_mask is not None:
        scores = scores + (attn_mask if attn_mask.is_floating_point() else attn_mask.to(q).log())
    return scores.softmax(-1) @ v


@pytest.mark.parametrize(
    ("leading", "options"),
    [
        ([(2, 4)] * 3, {}),
        ([(2, 4)] * 3, {"is_causal": True, "scale": 0.3}),
        ([(2, 4), (2, 2), (2, 2)], {"enable_gqa": True}),
        ([(2, 6), (2, 2), (2, 3)], {"enable_gqa": True}),
        ([(2, 4), (2, 1), (2, 1)], {}),
        ([(2, 1), (2, 4), (2, 4)], {}),
        ([(2, 4), (1, 4), (4,)], {}),
        ([(2, 3, 4), (2, 1, 4), (2, 1, 4)], {"is_causal": True}),
        ([(4,)] * 3, {}),
        ([(), (2, 4), (2, 4)], {}),
        ([()] * 3, {}),
    ],
)
def test_results_and_gradients(device, leading, options):
    inputs = tensors(device, *leading)
    inferred = ours(*inputs, **options)
    dout = torch.randn_like(inferred)
    trained = with_gradients(ours, inputs, dout, torch.bfloat16, **options)
    with sdpa_kernel(SDPBackend.MATH):
        exact = with_gradients(theirs, inputs, dout, torch.float64, **options)
    rounded = with_gradients(plain, inputs, dout, torch.bfloat16, **options)
    assert inferred.is_contiguous()
    assert trained[0].is_contiguous()
    assert Expected.of(exact[0], rounded[0]).fault(inferred) is None
    for result, wanted, allowed in zip(trained, exact, rounded, strict=True):
        assert result.shape == wanted.shape
        assert Expected.of(wanted, allowed).fault(result) is None


@pytest.mark.parametrize("boolean", [False, True])
@pytest.mark.parametrize(
    ("leading", "mask_axes"),
    [((2, 4), ()), ((2, 4), (4,)), ((2, 4), (2, 1)), ((4,), (4,)), ((2, 3, 4), (3, 1)),
     ((2, 3, 4), (1, 1, 4))],
)  # fmt: skip
def test_masks(device, leading, mask_axes, boolean):
    inputs = tensors(device, *[leading] * 3)
    mask = torch.randn(*mask_axes, 40, 70, device=device)
    options = {"attn_mask": mask > 0} if boolean else {}
    inputs += [] if boolean else [mask.bfloat16()]
    inferred = ours(*inputs, **options)
    dout = torch.randn_like(inferred)
    trained = with_gradients(ours, inputs, dout, torch.bfloat16, **options)
    with sdpa_kernel(SDPBackend.MATH):
        exact = with_gradients(theirs, inputs, dout, torch.float64, **options)
    rounded = with_gradients(plain, inputs, dout, torch.bfloat16, **options)
    assert torch.equal(inferred, trained[0])
    for result, wanted, allowed in zip(trained, exact, rounded, strict=True):
        assert result.shape == wanted.shape
        assert Expected.of(wanted, allowed).fault(result) is None


def test_a_mask_alone_may_be_trained(device):
    bias = torch.zeros(40, 70, device=device, requires_grad=True)
    ours(*tensors(device, *[(2, 4)] * 3), bias).square().sum().backward()
    assert bias.grad.any()


def test_dropout(device):
    q, k, _ = tensors(device, *[(2, 4)] * 3, tokens=(40, 64))
    weights = ours(q * 0, k, torch.eye(64).to(q), dropout_p=0.5) * 64
    assert weights.unique().tolist() == [0, 2]
    assert weights.float().mean().item() == pytest.approx(1, abs=0.04)


def test_tokens_first_in_memory_stay_so(device):
    inputs = tensors(device, *[(2, 4)] * 3)
    out = ours(*(x.transpose(1, 2).contiguous().transpose(1, 2) for x in inputs))
    assert out.transpose(1, 2).is_contiguous()
    assert torch.equal(out, ours(*inputs))


@pytest.mark.parametrize(
    ("bias", "align"), [(causal_upper_left, "top_left"), (causal_lower_right, "bottom_right")]
)
def test_causal_biases(device, bias, align):
    inputs = tensors(device, *[(1, 4)] * 3)
    exact, rounded = (
        plain_attention(*(x[0].transpose(0, 1).to(dtype) for x in inputs), causal=True, align=align)
        for dtype in (torch.float64, torch.bfloat16)
    )
    out = ours(*inputs, bias(40, 70))[0].transpose(0, 1)
    assert Expected.of(exact[0], rounded[0]).fault(out) is None


@pytest.mark.parametrize(
    ("leading", "options", "error", "message"),
    [
        ([(2, 4)] * 3, {"dropout_p": 1.1}, ValueError, "dropout"),
        ([(2, 4)] * 3, {"attn_mask": torch.ones(2, 40, 70)}, ValueError, "does not broadcast"),
        ([(4,)] * 3, {"attn_mask": torch.ones(2, 4, 40, 70)}, ValueError, "more axes"),
        ([(2, 4)] * 3, {"attn_mask": causal_lower_right(40, 60)}, ValueError, "attn_mask is for"),
        ([(2, 4)] * 3, {"attn_mask": causal_upper_left(40, 70), "is_causal": True}, ValueError,
         "is_causal"),
        ([(2, 4), (2, 2), (2, 2)], {}, ValueError, "enable_gqa"),
        ([(2, 4), (3, 4), (3, 4)], {}, ValueError, "must broadcast"),
        ([(2, 4), (2, 3), (2, 3)], {"enable_gqa": True}, ValueError, "heads"),
    ],
)  # fmt: skip
def test_bad_input(leading, options, error, message):
    with pytest.raises(error, match=message):
        ours(*tensors("cpu", *leading), **options)


def served_by_pytorch(call):
    with torch.autograd.profiler.profile() as profile:
        call()
    return any(each.name.startswith("aten::_scaled_dot_") for each in profile.function_events)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_the_switch_serves_an_imported_function_until_it_ends(device, mode):
    with mode():
        inputs = tensors(device, *[(2, 4)] * 3)
        with serving_sdpa():
            assert not served_by_pytorch(lambda: theirs(*inputs))
            options = {"is_causal": True, "scale": 0.2}
            assert torch.equal(theirs(*inputs, **options), ours(*inputs, **options))
        assert served_by_pytorch(lambda: theirs(*inputs))


def test_blocks_of_the_switch_may_nest():
    inputs = tensors("cpu", *[(2, 4)] * 3)
    with serving_sdpa():
        with serving_sdpa():
            assert not served_by_pytorch(lambda: theirs(*inputs))
        assert not served_by_pytorch(lambda: theirs(*inputs))
    assert served_by_pytorch(lambda: theirs(*inputs))


def test_the_switch_trains_a_model_under_autocast(device):
    layer = torch.nn.TransformerEncoderLayer(128, 2, 64, dropout=0, batch_first=True).to(device)
    x, dout = torch.randn(2, 2, 50, 128, device=device)

    def gradient(autocast=True):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            out = layer(x)
        return torch.autograd.grad(out, layer.self_attn.in_proj_weight, dout)[0]

    expected = Expected.of(gradient(autocast=False).double(), gradient())
    with serving_sdpa():
        assert not served_by_pytorch(gradient)
        assert expected.fault(gradient()) is None


@pytest.mark.parametrize("function", [ours, theirs])
@pytest.mark.parametrize("trains", [False, True])
def test_compiled(device, function, trains):
    torch.compiler.reset()
    compiled = torch.compile(
        lambda *inputs: function(*inputs, is_causal=True), fullgraph=True, backend="aot_eager"
    )
    with serving_sdpa():
        for tokens in (40, 56, 72):
            inputs = tensors(device, *[(2, 4)] * 3, tokens=(tokens, tokens))
            inputs = [x.requires_grad_(trains) for x in inputs]
            assert not served_by_pytorch(lambda inputs=inputs: compiled(*inputs))
            assert torch.equal(compiled(*inputs), ours(*inputs, is_causal=True))


def test_compiled_graphs_are_cached_apart():
    inputs = tensors("cpu", *[(2, 4)] * 3, dims=(64, 64))

    def compiled_to_pytorch():
        torch.compiler.reset()
        compiled = torch.compile(lambda *inputs: theirs(*inputs), fullgraph=True)
        compiled(*inputs)
        return served_by_pytorch(lambda: compiled(*inputs))

    assert compiled_to_pytorch()
    with serving_sdpa():
        assert not compiled_to_pytorch()
    assert compiled_to_pytorch()
