"""torch.compile and PyTorch's other tracers."""

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.fx.experimental.proxy_tensor import make_fx

import onepass
from support import PagedBatch, compiled_for, output_of, qkv, start_python, starts


@pytest.fixture(autouse=True)
def _forget_compiled_code():
    torch.compiler.reset()


def layer(q, k, v):
    heads_first = q.transpose(1, 2).contiguous()
    out, lse = onepass.attention(
        heads_first.transpose(1, 2), k, v, causal=True, window=(100, None), return_lse=True
    )
    return out.flatten(2), lse


def test_changing_lengths_compile_once(device):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for tokens in (130, 196, 77):
        inputs = qkv(device, (3, tokens), dims=(192, 128))
        torch.testing.assert_close(compiled(*inputs), layer(*inputs), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_inductor_with_a_packed_batch(device):
    def packed(q, k, v, bounds):
        return onepass.attention(q, k, v, cu_seqlens_q=bounds, cu_seqlens_k=bounds, return_lse=True)

    inputs = (*qkv(device, (100,)), starts([30, 70], device))
    compiled = torch.compile(packed, fullgraph=True)
    torch.testing.assert_close(compiled(*inputs), packed(*inputs), rtol=0, atol=0)


def test_compiled_call_fills_out():
    q, k, v = qkv("cpu")
    out = torch.zeros_like(q)
    torch.compile(onepass.attention, backend="aot_eager", fullgraph=True)(q, k, v, out=out)
    assert torch.equal(out, onepass.attention(q, k, v))


def serving_step(q, k, v, options, max_seqlen_q):
    plan = onepass.plan(torch.empty_like(q), k, v, **options, max_seqlen_q=max_seqlen_q)
    return onepass.attention(q, k, v, **options, plan=plan, max_seqlen_q=max_seqlen_q)


@pytest.mark.parametrize(
    ("kind", "hint"), [("int4", int), ("float8", torch.tensor)], ids=["int4", "float8"]
)
def test_serving_steps_compile_once(kind, hint):
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(serving_step, backend=counter, fullgraph=True, dynamic=True)
    for queries, keys in (([1, 1, 9], [600, 700, 530]), ([1, 20, 1, 1, 1], [900] * 5)):
        batch = PagedBatch("cpu", queries, keys, shared=512).narrow(kind)
        q = batch.q.to(batch.k.dtype) if kind == "float8" else batch.q
        arguments = (q, batch.k, batch.v, batch.options, hint(max(queries)))
        torch.testing.assert_close(compiled(*arguments), serving_step(*arguments), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_inductor_with_a_plan():
    batch = PagedBatch("cpu", [1, 1, 9], [600, 700, 530], shared=512)
    compiled = torch.compile(serving_step, fullgraph=True)
    batch.assert_accurate(compiled(batch.q, batch.k, batch.v, batch.options, 9))


@pytest.mark.parametrize("return_lse", [False, True])
def test_the_operator_keeps_pytorchs_rules(device, return_lse):
    from onepass._adapters import torch_operator  # noqa: F401 - It registers the operator.
    from onepass._adapters.torch_flattening import flattened
    from onepass._options import Options

    arguments = *qkv(device), torch.bfloat16, return_lse, *flattened(Options(causal=True))
    results = torch.library.opcheck(torch.ops.onepass.attention.default, arguments)
    assert set(results.values()) == {"SUCCESS"}


def test_numpy_scalars_serve_as_options_of_a_compiled_call():
    def call(q, k, v):
        return onepass.attention(
            q, k, v, scale=1 / np.sqrt(50), softcap=np.float32(9), window=(np.int64(9), 0)
        )

    inputs = qkv("cpu")
    assert torch.equal(compiled_for("cpu", call)(*inputs), call(*inputs))


def test_a_traced_scale_is_not_silently_a_constant():
    scale = torch.ones((), requires_grad=True)
    with pytest.raises(TypeError, match="scale must be a constant"):
        make_fx(lambda q, k, v: onepass.attention(q, k, v, scale=scale))(*qkv("cpu"))


class Layer(torch.nn.Module):
    def forward(self, q, k, v):
        return layer(q, k, v)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        pytest.param(lambda inputs: torch.export.export(Layer(), inputs).module(), id="export"),
        pytest.param(lambda inputs: make_fx(layer)(*inputs), id="make_fx"),
        pytest.param(lambda inputs: torch.jit.trace(layer, inputs), id="jit"),
    ],
)
def test_other_tracers_record_the_call(trace):
    traced, inputs = trace(tuple(qkv("cpu"))), qkv("cpu")
    torch.testing.assert_close(traced(*inputs), layer(*inputs), rtol=0, atol=0)


def test_wrapped_tensors_give_the_same_bits_in_both_passes(device):
    """Each has an offset into a storage that does not exist."""
    *inputs, dout = torch.randn(4, 2, 70, 4, 64, dtype=torch.bfloat16, device=device)
    q, k, v = (x.requires_grad_() for x in inputs)
    out = onepass.attention(q, k, v)
    assert torch.equal(onepass.attention(q, AsyncCollectiveTensor(k.detach()), v), out)
    gradients = [
        torch.autograd.grad(out, inputs, x, retain_graph=True)
        for x in (dout, AsyncCollectiveTensor(dout))
    ]
    assert all(map(torch.equal, *gradients))
    with pytest.raises(TypeError, match="bias must be a plain tensor"):
        onepass.attention(q, k, v, bias=AsyncCollectiveTensor(dout[0, :, 0, 0]))


def test_a_saved_program_loads_in_another_process(tmp_path):
    class Merging(torch.nn.Module):
        def forward(self, q, k, v):
            return onepass.merge(*zip(onepass.attention(q, k, v, return_lse=True), strict=True))

    torch.export.save(torch.export.export(Merging(), tuple(qkv("cpu"))), tmp_path / "saved.pt2")
    code = f"""
import torch, onepass.torch
program = torch.export.load({str(tmp_path / "saved.pt2")!r})
inputs, _ = program.example_inputs
print(torch.equal(program.module()(*inputs)[0], onepass.attention(*inputs)))
"""
    assert output_of(start_python(code)) == "True"


def test_tracing_the_forward_pass_registers_the_backward_operator():
    """A backward graph that comes from Inductor's disk cache is never traced."""
    code = """
import torch, onepass
q = torch.randn(1, 9, 2, 8)
torch.compile(lambda q: onepass.attention(q, q, q), backend="eager", fullgraph=True)(q)
print(hasattr(torch.ops.onepass, "attention_backward"))
"""
    assert output_of(start_python(code)) == "True"


def test_a_process_may_compile_before_any_eager_call():
    code = """
import torch, onepass
q = torch.randn(1, 9, 2, 8)
compiled = torch.compile(lambda q: onepass.attention(q, q, q), backend="eager", fullgraph=True)
print(torch.equal(compiled(q), onepass.attention(q, q, q)))
"""
    assert output_of(start_python(code)) == "True"
