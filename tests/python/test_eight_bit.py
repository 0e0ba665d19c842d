"""Float8 prompts and the fast mode, from Python. The conformance suite covers their features."""

import math

import pytest
import torch

import onepass
from bench import eight_bit_error
from bench.inputs import Inputs
from bench.narrow import per_tensor_float8, through_per_tensor_float8
from bench.reference import SampledCheck, plain_attention
from bench.timing import captured
from bench.workloads import Workload
from onepass.compat import flash_attn_3, vllm_flash_attn
from support import PagedBatch, assert_accurate, documented_examples, qkv, starts

FLOAT8 = torch.float8_e4m3fn
TOKENS = 300
PROMPT = Workload("prompt", "", (TOKENS,), (TOKENS,), 4, 2, 128, 128, causal=True)


def prompt(device):
    return qkv(device, (1, TOKENS), dims=(128, 128))


def fast_fault(out, q, k, v):
    return SampledCheck(PROMPT, Inputs(q, k, v), TOKENS, quantize=True).fault(out)


def fast(q, k, v):
    return onepass.attention(q, k, v, causal=True, quantize=True)


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability()[0] != 9:
        pytest.skip("only Hopper has the fast mode")


def test_drop_ins_pass_float8_prompts_through(device):
    stored, scalars = zip(*map(per_tensor_float8, prompt(device)), strict=True)
    descales = {f"{name}_descale": x.expand(1, 2) for name, x in zip("qkv", scalars, strict=True)}
    out = onepass.attention(*stored, causal=True, **descales)
    assert out.dtype == torch.bfloat16
    assert torch.equal(flash_attn_3.flash_attn_func(*stored, causal=True, **descales), out)

    rows, bounds = [x[0] for x in stored], starts([TOKENS], device)
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "causal": True, **descales}
    packed = onepass.attention(*rows, **options)
    for module in (flash_attn_3, vllm_flash_attn):
        sizes = {"max_seqlen_q": TOKENS, "max_seqlen_k": TOKENS}
        assert torch.equal(module.flash_attn_varlen_func(*rows, **sizes, **options), packed)


@pytest.mark.parametrize(
    ("message", "inputs", "options"),
    [
        ("q in float16 or bfloat16, but it is float32", {"dtype": torch.float32}, {}),
        ("head sizes of at most 256, not 264", {"dims": (64, 264)}, {}),
        ("batch_invariant", {}, {"batch_invariant": True}),
        ("qv", {}, {"qv": torch.zeros(2, 70, 4, 64, dtype=torch.bfloat16)}),
    ],
)
def test_what_the_fast_mode_cannot_serve_is_named(message, inputs, options):
    with pytest.raises(ValueError, match=f"quantize .*{message}"):
        onepass.attention(*qkv("cpu", **inputs), quantize=True, **options)


def test_narrow_inputs_are_not_quantised_again():
    q, k, v = qkv("cpu")
    with pytest.raises(ValueError, match="quantize needs k and v in bfloat16, but they are float8"):
        fast(q, k.to(FLOAT8), v.to(FLOAT8))
    with pytest.raises(ValueError, match=r"quantize needs q in .* but it is float8"):
        fast(*(x.to(FLOAT8) for x in (q, k, v)))
    with pytest.raises(TypeError, match="quantize must be True or False"):
        onepass.attention(q, k, v, quantize="int8")


@pytest.mark.parametrize("traced", [False, True])
def test_the_cpu_and_gradients_are_refused(traced):
    call = torch.compile(fast, backend="aot_eager") if traced else fast
    q, k, v = qkv("cpu")
    with pytest.raises(NotImplementedError, match="quantize needs a Hopper GPU"):
        call(q, k, v)
    with pytest.raises(NotImplementedError, match="a call with quantize has no backward pass"):
        call(q.requires_grad_(), k, v)


def test_the_benchmarks_check_of_the_fast_mode_can_fail():
    q, k, v = prompt("cpu")
    rounded = [through_per_tensor_float8(x).bfloat16() for x in (q, k, v)]
    assert fast_fault(onepass.attention(*rounded, causal=True), q, k, v) is None
    v_with_a_wrong_scale = torch.cat([v[:, :256], 2 * v[:, 256:]], 1)
    assert fast_fault(onepass.attention(q, k, v_with_a_wrong_scale, causal=True), q, k, v)


def test_the_error_table_ranks_the_formats():
    errors = eight_bit_error.errors_of(eight_bit_error.drawn(256, 0, seed=0), False, "cpu")
    plain, ours, bfloat16 = errors.values()
    assert ours == pytest.approx(plain, rel=0.01)
    assert plain > 10 * bfloat16
    assert f"{plain:.2%}" in eight_bit_error.table({"Normal": [errors]})[2]


@pytest.mark.cuda
@pytest.mark.usefixtures("hopper")
class TestOnHopper:
    def test_the_fast_mode_is_lossy_but_close(self):
        q, k, v = prompt("cuda")
        out = fast(q, k, v)
        assert fast_fault(out, q, k, v) is None
        assert not torch.equal(out, onepass.attention(q, k, v, causal=True))

    def test_outliers_cost_half_of_what_per_tensor_float8_loses(self):
        errors = eight_bit_error.errors_of(eight_bit_error.drawn(4096, 0.001, 0), False, "cuda")
        assert errors[eight_bit_error.FAST] <= errors[eight_bit_error.BASELINE] / 2

    def test_compiled_and_captured_calls_give_the_same_bits(self):
        inputs, outs = prompt("cuda"), []
        graph = captured(lambda: outs.append(fast(*inputs)))
        for each in inputs:
            each.normal_(1, 2)  # The mean and every scale must be found again.
        graph.replay()
        compiled = torch.compile(fast, backend="aot_eager", fullgraph=True)
        assert torch.equal(outs[-1], fast(*inputs))
        assert torch.equal(compiled(*inputs), fast(*inputs))

    @pytest.mark.parametrize("keys", [40, 3000])
    def test_decode_stays_exact(self, keys):
        q, k, v = qkv("cuda", (2, 1), (2, keys))
        assert_accurate(fast(q, k, v), q, k, v, causal=True)
        batch = PagedBatch("cuda", [1, 4], [keys, keys + 7])
        batch.assert_accurate(batch.attention(quantize=True))

    @pytest.mark.parametrize("quantize", [False, True])
    @pytest.mark.parametrize("lead", [0, 12])
    def test_sums_over_131072_keys_are_within_one_percent(self, quantize, lead):
        # So many rows fill the GPU, and the keys are then not split.
        q, k, v = qkv("cuda", (1, 8192), (1, 131072), heads=(1, 1), dims=(128, 128))
        q[..., 0], k[..., 0] = 8, 0
        k[0, 70000, 0, 0] = lead * math.sqrt(128) / 8
        v.fill_(1.5)
        if not quantize:
            q, k, v = (x.to(FLOAT8) for x in (q, k, v))
        out = onepass.attention(q, k, v, quantize=quantize)
        assert (out.float() / 1.5 - 1).abs().max() < 0.01

    def test_the_documented_examples(self):
        scope = {}
        for example in documented_examples("eight-bit.md"):
            exec(example, scope)
            rows = torch.arange(0, scope["q"].shape[1], 512, device="cuda")
            real = (scope[name][0].float() for name in "qkv")
            exact = plain_attention(*real, rows=rows, causal=True)[0]
            assert (scope["out"][0, rows] - exact).norm() < 0.1 * exact.norm()
