"""onepass under PyTorch's autograd, and the tools that build on it."""

from functools import partial

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.utils import checkpoint

import onepass
from examples import train
from support import qkv, starts

assert_equal = partial(torch.testing.assert_close, rtol=0, atol=0)


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def trainable(device, *arguments, **options):
    """q, k, v and sinks."""
    tensors = (*qkv(device, *arguments, **options), torch.randn(4, device=device))
    return tuple(tensor.requires_grad_() for tensor in tensors)


def layer(q, k, v, sinks, **options):
    heads_first = q.transpose(-3, -2).contiguous()
    return onepass.attention(
        heads_first.transpose(-3, -2), k, v, causal=True, sinks=sinks, return_lse=True, **options
    )


def step(function, inputs, **options):
    """The results, and the gradients of a loss that uses both."""
    out, lse = function(*inputs, **options)
    loss = out.float().square().sum() + lse.square().sum()
    return out.detach(), lse.detach(), *torch.autograd.grad(loss, inputs)


def test_the_gradient_of_a_sum_is_that_of_ones(device):
    q, k, v, _ = trainable(device)
    onepass.attention(q, k, v).sum().backward()
    with torch.no_grad():
        out, lse = onepass.attention(q, k, v, return_lse=True)
        expected = onepass.attention_backward(torch.ones_like(q), q, k, v, out, lse)
    assert_equal((q.grad, k.grad, v.grad), expected)


def test_a_loss_of_lse_alone(device):
    inputs = trainable(device)
    out, lse = layer(*inputs)
    alone = torch.autograd.grad(lse.sum(), inputs, retain_graph=True)
    assert_equal(alone, torch.autograd.grad(lse.sum() + 0 * out.sum(), inputs))
    assert alone[0].any()


@pytest.mark.parametrize("index", range(4))
def test_one_trainable_input(index):
    inputs = trainable("cpu")
    only = [x if x is inputs[index] else x.detach() for x in inputs]
    gradient = torch.autograd.grad(layer(*only)[0].sum(), inputs[index])
    assert_equal(gradient, torch.autograd.grad(layer(*inputs)[0].sum(), inputs[index]))


def test_lengths_that_change_before_backward_are_noticed():
    lengths = torch.tensor([70, 9])
    out, _ = layer(*trainable("cpu"), seqused_k=lengths)
    lengths += 0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize("wrap", [lambda f: f, partial(torch.compile, backend="aot_eager")])
@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("alibi_slopes requires grad", {"alibi_slopes": torch.ones(4, requires_grad=True)}),
        ("with page_table", {"page_table": torch.tensor([[0], [1]])}),
        ("with batch_indices", {"batch_indices": torch.tensor([1, 0])}),
        ("with left_padding", {"left_padding": torch.tensor([1, 0])}),
        ("with qv", {"qv": torch.zeros(2, 70, 4, 64, dtype=torch.bfloat16)}),
        ("with cp_world_size", {"cp_world_size": 2}),
        ("with out", {"out": torch.zeros(2, 70, 4, 64, dtype=torch.bfloat16)}),
    ],
)
def test_a_gradient_that_is_not_computed_is_an_error(wrap, message, options):
    with pytest.raises(NotImplementedError, match=message):
        wrap(layer)(*trainable("cpu"), **options)


def test_wider_queries_are_refused_before_the_forward_pass():
    q, k, v = qkv("cpu")
    with pytest.raises(NotImplementedError, match="float32 q over a 16-bit k"):
        onepass.attention(q.float().requires_grad_(), k, v)


def test_a_narrow_cache_has_no_gradients():
    q, k, v = qkv("cpu")
    k, v = (x.to(torch.float8_e4m3fn) for x in (k, v))
    with pytest.raises(NotImplementedError, match="k_descale requires grad"):
        onepass.attention(q, k, v, k_descale=torch.ones(2, 2, requires_grad=True))
    with pytest.raises(NotImplementedError, match="with a narrow k"):
        onepass.attention(q.requires_grad_(), k, v)


def test_a_head_too_large_for_gradients_is_refused_before_the_forward_pass():
    with pytest.raises(NotImplementedError, match="with a head size above 256"):
        layer(*trainable("cpu", dims=(64, 512)))


def test_a_second_derivative_is_an_error():
    q, *others = trainable("cpu")
    (dq,) = torch.autograd.grad(layer(q, *others)[0].sum(), q, create_graph=True)
    with pytest.raises(NotImplementedError, match="second derivative"):
        (dq.sum() + q.sum()).backward()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_is_an_error():
    q, k, v = qkv("cpu")
    with forward_ad.dual_level():
        onepass.attention(q, k, v)
        with pytest.raises(NotImplementedError, match="k has a forward-mode tangent"):
            onepass.attention(q, forward_ad.make_dual(k, torch.ones_like(k)), v)


@pytest.mark.parametrize("compiled", [False, True])
def test_autocast_casts_q_k_and_v(device, compiled):
    q, k, v, sinks = trainable(device, dtype=torch.float32)
    function = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    autocast = torch.autocast(device, torch.bfloat16)
    expected = step(lambda *x: layer(*(y.bfloat16() for y in x[:3]), x[3]), (q, k, v, sinks))
    assert_equal(step(autocast(function), (q, k, v, sinks)), expected)
    with torch.no_grad():
        assert_equal(autocast(function)(q, k, v.bfloat16(), sinks), expected[:2])


def _keep_attention(context, operator, *arguments, **options):
    return operator.namespace == "onepass"


@pytest.mark.parametrize(
    "options",
    [
        {"use_reentrant": True},
        {"use_reentrant": False},
        {
            "use_reentrant": False,
            "context_fn": partial(checkpoint.create_selective_checkpoint_contexts, _keep_attention),
        },
    ],
    ids=["reentrant", "plain", "selective"],
)
def test_activation_checkpointing(device, options):
    inputs = trainable(device)
    out, lse = checkpoint.checkpoint(layer, *inputs, **options)
    (out.float().square().sum() + lse.square().sum()).backward()
    assert_equal([x.grad for x in inputs], step(layer, inputs)[2:])


def test_changing_lengths_compile_once(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (130, 196, 77):
        inputs = trainable(device, (3, tokens), dims=(192, 128))
        assert_equal(step(compiled, inputs), step(layer, inputs))
    assert counter.frame_count == 1


@pytest.mark.parametrize("hint", [int, torch.tensor])
def test_changing_packed_batches_compile_once_with_inductor(device, hint):
    def call(q, k, v, sinks, **options):
        return onepass.attention(q, k, v, causal=True, sinks=sinks, return_lse=True, **options)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(call, backend=counter, fullgraph=True, dynamic=True)
    for lengths in ([30, 70], [5, 90, 17, 9, 11]):
        bounds = starts(lengths, device)
        options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
        options["max_seqlen_q"] = hint(max(lengths))
        inputs = trainable(device, (sum(lengths),))
        assert_equal(step(compiled, inputs, **options), step(call, inputs, **options))
    assert counter.frame_count == 1


@pytest.mark.parametrize("traced_with_gradients", [True, False])
def test_an_exported_program_trains(traced_with_gradients):
    class Layer(torch.nn.Module):
        def forward(self, q, k, v, sinks):
            return onepass.attention(q, k, v, sinks=sinks, window=(9, 3))

    examples = tuple(x.requires_grad_(traced_with_gradients) for x in trainable("cpu"))
    tokens = {1: torch.export.Dim("tokens")}
    program = torch.export.export(Layer(), examples, dynamic_shapes=(tokens, tokens, tokens, None))
    inputs = trainable("cpu", (2, 33))
    ours, eager = (module(*inputs).sum() for module in (program.module(), Layer()))
    assert_equal(torch.autograd.grad(ours, inputs), torch.autograd.grad(eager, inputs))


def test_the_operators_keep_pytorchs_rules(device):
    calls = {}

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, arguments, options):
            if operator.namespace == "onepass":
                calls[operator.name()] = operator, arguments
            return operator(*arguments, **options)

    inputs = trainable(device, (100,))
    bounds = starts([30, 70], device)
    with Recorder():
        step(layer, inputs, cu_seqlens_q=bounds, cu_seqlens_k=bounds)
    assert set(calls) == {"onepass::attention", "onepass::attention_backward"}
    for name, (operator, arguments) in calls.items():
        leaves = [
            x.detach().requires_grad_(name == "onepass::attention")
            if torch.is_tensor(x) and x.is_floating_point()
            else x
            for x in arguments
        ]
        assert set(torch.library.opcheck(operator, leaves).values()) == {"SUCCESS"}


@pytest.mark.cuda
def test_a_graph_replays_both_passes_with_new_lengths():
    inputs = trainable("cuda", (400,))
    bounds = starts([100, 300], "cuda")
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        step(layer, inputs, **options)
    with torch.cuda.graph(graph, stream=stream):
        results = step(layer, inputs, **options)
    for lengths in ([100, 300], [399, 1], [7, 393]):
        bounds.copy_(starts(lengths, "cuda"))
        graph.replay()
        assert_equal(results, step(layer, inputs, **options))


def test_the_examples_loss_follows_that_of_plain_attention(device):
    ours, plain = (
        train.train(attention, device, steps=60)
        for attention in (train.onepass_attention, train.plain_attention)
    )
    assert ours[-1] < 0.1 * ours[0]
    # On a GPU the two round to bfloat16 at different points, and training amplifies that.
    assert ours == pytest.approx(plain, abs=0.02 if device == "cuda" else 1e-3)
