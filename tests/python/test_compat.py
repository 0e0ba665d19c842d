"""FlashAttention's interfaces, called as its users call them, against float64."""

import pytest
import torch

import onepass
from onepass.compat import flash_attn, flash_attn_3, vllm_flash_attn
from onepass.compat.flash_attn import bert_padding
from onepass.compat.flash_attn import flash_attn_interface as passes
from onepass.compat.flash_attn.layers.rotary import apply_rotary_emb
from support import (
    PagedBatch,
    assert_accurate,
    documented_examples,
    integers,
    output_of,
    qkv,
    reference,
    start_python,
    starts,
)

SCORING = {"scale": 0.2, "causal": True, "window": (9, 0), "softcap": 3.0}
VERSION_2 = (0.0, 0.2, True, (9, 0), 3.0)


def rotary_tables(device):
    angles = torch.rand(64, 16, device=device) * 6
    return angles.cos(), angles.sin()


def test_version_2(device):
    q, k, v = qkv(device, heads=(4, 4))
    slopes, bounds = torch.rand(4, device=device), starts([70, 70], device)
    kv, packed = torch.stack([k, v], 2), torch.stack([q, k, v], 2)
    flat_q, flat_k, flat_v, flat_kv, flat = (x.flatten(0, 1) for x in (q, k, v, kv, packed))
    for function, arguments in [
        (flash_attn.flash_attn_func, (q, k, v)),
        (flash_attn.flash_attn_kvpacked_func, (q, kv)),
        (flash_attn.flash_attn_qkvpacked_func, (packed,)),
        (flash_attn.flash_attn_varlen_func, (flat_q, flat_k, flat_v, bounds, bounds, 70, 70)),
        (flash_attn.flash_attn_varlen_kvpacked_func, (flat_q, flat_kv, bounds, bounds, 70, 70)),
        (flash_attn.flash_attn_varlen_qkvpacked_func, (flat, bounds, 70)),
    ]:
        out = function(*arguments, *VERSION_2, slopes)
        assert_accurate(out.view(q.shape), q, k, v, alibi_slopes=slopes, **SCORING)
        torch.manual_seed(1)
        dropped = function(*arguments, 0.5).view(q.shape)
        torch.manual_seed(1)
        assert torch.equal(dropped, onepass.attention(q, k, v, dropout=0.5))


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3], ids=["2", "3"])
@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_tensors_with_no_elements(module, batch, queries, keys):
    inputs = [x.requires_grad_() for x in qkv("cpu", (batch, queries), (batch, keys))]
    out = module.flash_attn_func(*inputs, causal=True)
    results = [out, *torch.autograd.grad(out.sum(), inputs)]
    torch.testing.assert_close(results, [torch.zeros_like(x) for x in (inputs[0], *inputs)])


@pytest.mark.parametrize("packed", [False, True])
def test_the_dropout_mask_explains_the_result(device, packed):
    q, k, v = qkv(device, (2, 40), (2, 150), heads=(4, 4))
    if packed:
        lengths = starts([40, 40], device), starts([150, 150], device), 40, 150
        function, arguments = "flash_attn_varlen_func", [x.flatten(0, 1) for x in (q, k, v)]
    else:
        function, arguments, lengths = "flash_attn_func", (q, k, v), ()
    out, _, signed = getattr(flash_attn, function)(
        *arguments, *lengths, 0.25, return_attn_probs=True
    )
    weights = (torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 8).softmax(-1)
    relative = weights / weights.amax(-1, keepdim=True)
    torch.testing.assert_close(signed.abs().double(), relative, rtol=2**-5, atol=0)
    assert (signed < 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
    exact = torch.einsum("bhqk,bkhd->bqhd", weights * (signed > 0) / 0.75, v.double())
    torch.testing.assert_close(out.view_as(q).double(), exact, rtol=2**-7, atol=2**-7)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("dropout_p", [0.0, 0.3])
def test_the_passes_apart_agree_with_autograd(device, packed, dropout_p):
    rows = ((30,), (20,)) if packed else ((2, 30), (2, 20))
    inputs = [x.requires_grad_() for x in qkv(device, *rows)]
    lengths = (starts([25, 5], device), starts([15, 5], device), 25, 15) if packed else ()
    name = "flash_attn_varlen" if packed else "flash_attn"
    torch.manual_seed(1)
    whole = getattr(flash_attn, f"{name}_func")(*inputs, *lengths, dropout_p, *VERSION_2[1:])
    dout = torch.randn_like(whole)
    settings = (*lengths, dropout_p, 0.2, True, 9, 0, 3.0, None, False)
    torch.manual_seed(1)
    out, lse, _, state = getattr(passes, f"_{name}_forward")(*inputs, *settings)
    assert torch.equal(out, whole)
    assert lse[..., :10].isposinf().all()
    gradients = [torch.empty_like(x) for x in inputs]
    sums = getattr(passes, f"_{name}_backward")(
        dout, *inputs, out, lse, *gradients, *settings, state
    )
    assert sums.shape == lse.shape
    torch.testing.assert_close(gradients, list(torch.autograd.grad(whole, inputs, dout)))


def test_version_3(device):
    q, k, v = qkv(device)
    ignored = torch.full((2, 2), 5.0, device=device)
    options = (ignored, ignored, ignored, (9, 0), 16, 3.0)
    result = flash_attn_3.flash_attn_func(
        q, k, v, 0.2, True, None, *options, 2, True, True, 8, True
    )
    assert_accurate(result, q, k, v, chunk=16, **SCORING)
    packed = torch.cat([q, k, v], 2)
    out = flash_attn_3.flash_attn_qkvpacked_func(packed, 0.2, True, *options, num_heads_q=4)
    assert_accurate(out, q, k, v, chunk=16, **SCORING)

    flat = [x.flatten(0, 1) for x in (q, k, v)]
    bounds, used = starts([70, 70], device), integers([50, 61], device)
    out = flash_attn_3.flash_attn_varlen_func(*flat, bounds, bounds, 70, 70, used - 9, used)
    assert_accurate(
        out, *flat, cu_seqlens_q=bounds, cu_seqlens_k=bounds, seqused_q=used - 9, seqused_k=used
    )


def test_version_3_refuses_a_missing_gradient_only_when_it_is_asked_for(device):
    q, k, v = qkv(device, dims=(64, 512))
    out = flash_attn_3.flash_attn_func(q, k, v.requires_grad_())
    assert_accurate(out, q, k, v)
    with pytest.raises(NotImplementedError, match="head size above 256"):
        out.sum().backward()
    with pytest.raises(ValueError, match="sm_margin"):
        flash_attn_3.flash_attn_func(q, k, k, sm_margin=-1)


def test_combining_more_parts_than_one_merge_takes(device):
    q, k, v = qkv(device, dtype=torch.float32)
    parts = [reference(q, *shard) for shard in zip(k.split(2, 1), v.split(2, 1), strict=True)]
    outs, lses = map(torch.stack, zip(*parts, strict=True))
    out, lse = flash_attn_3.flash_attn_combine(outs, lses.mT)
    torch.testing.assert_close((out, lse.mT), reference(q, k, v))


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3])
@pytest.mark.parametrize("causal", [False, True])
def test_appending_with_rotary(device, module, causal):
    q, k, v = qkv(device, (2, 3))
    _, k_cache, v_cache = qkv(device, (3, 40))
    cos, sin = rotary_tables(device)
    out, lse, *rest = module.flash_attn_with_kvcache(
        q, k_cache, v_cache, k, v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=20, causal=causal,
        return_softmax_lse=True,
    )  # fmt: skip
    assert len(rest) == (2 if module is flash_attn_3 else 0)
    assert torch.equal(v_cache[:2, 20:23], v)
    torch.testing.assert_close(k_cache[:2, 20:23], apply_rotary_emb(k, cos, sin, True, False, 20))
    rows = q if causal else q.view(2, 1, 12, 64)
    turned = apply_rotary_emb(rows, cos, sin, True, False, 20).view(q.shape)
    assert_accurate((out, lse), turned, k_cache[:2, :23], v_cache[:2, :23], causal=causal)


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3])
def test_cache_entries_and_left_padding(device, module):
    q, k, v = qkv(device, (2, 1), (3, 40))
    entries, padding = integers([2, 0], device), integers([5, 5], device)
    out = module.flash_attn_with_kvcache(q, k, v, cache_batch_idx=entries, cache_leftpad=padding)
    assert_accurate(out, q, k[entries, 5:], v[entries, 5:])
    with pytest.raises(ValueError, match="cache_seqlens"):
        module.flash_attn_with_kvcache(q, k, v, k[:2, :1], v[:2, :1])


@pytest.mark.parametrize("module", [flash_attn, flash_attn_3])
@pytest.mark.parametrize(("length", "new"), [(41, 0), (-1, 0), (39, 2)])
def test_a_whole_number_past_the_cache_is_refused_on_every_device(device, module, length, new):
    q, k, v = qkv(device, (2, 2), (2, 40))
    before, keys = k.clone(), (k[:, :new] + 1, v[:, :new]) if new else ()
    with pytest.raises(ValueError, match=rf"cache_seqlens \({length}\) .* {new} new .* 40"):
        module.flash_attn_with_kvcache(q, k, v, *keys, cache_seqlens=length)
    assert torch.equal(k, before)


@pytest.mark.parametrize("trained", range(4))
def test_a_call_over_a_cache_is_outside_autograd(device, trained):
    q, k, v, slopes = tensors = (*qkv(device, (2, 1), (2, 40)), torch.rand(4, device=device))
    tensors[trained].requires_grad_()
    out = flash_attn.flash_attn_with_kvcache(q, k, v, alibi_slopes=slopes)
    assert not out.requires_grad
    assert_accurate(out, q, k, v, alibi_slopes=slopes)


def test_one_split_gives_a_last_query_the_bits_of_its_prompt(device):
    q, k, v = qkv(device, (1500,))
    outs = [
        passes._flash_attn_varlen_forward(
            q[-count:], k, v, starts([count], device), starts([1500], device), count, 1500, 0.0,
            0.1, True, num_splits=1,
        )[0][-1]
        for count in (1, 100)
    ]  # fmt: skip
    assert torch.equal(*outs)


def test_appending_float8(device):
    q, k, v = (x.to(torch.float8_e4m3fn) for x in qkv(device, (2, 3)))
    caches = [torch.zeros(2, 16, 2, 64, device=device).to(k.dtype) for _ in "kv"]
    twos = dict.fromkeys(["k_descale", "v_descale"], torch.full((2, 2), 2.0, device=device))
    out = flash_attn_3.flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, **twos)
    assert torch.equal(caches[0][:, :3].float(), k.float())
    assert_accurate(out, q.bfloat16(), 2 * k.bfloat16(), 2 * v.bfloat16())

    cos, sin = (x.to(k.dtype) for x in rotary_tables(device))
    out = flash_attn_3.flash_attn_with_kvcache(
        q, *caches, k, v, rotary_cos=cos, rotary_sin=sin, cache_seqlens=0, causal=True
    )
    q, k = (
        apply_rotary_emb(x.bfloat16(), cos.float(), sin.float(), True).to(x.dtype) for x in (q, k)
    )
    torch.testing.assert_close(caches[0][:, :3].float(), k.float(), rtol=2**-3, atol=2**-9)
    assert_accurate(out, q.bfloat16(), caches[0][:, :3].bfloat16(), v.bfloat16(), causal=True)


def test_pages(device):
    batch = PagedBatch(device, [1, 7], [40, 23])
    tensors, bounds = (batch.q, batch.k, batch.v), batch.options["cu_seqlens_q"]
    table, used = batch.options["page_table"], batch.options["seqused_k"]
    out = flash_attn.flash_attn_varlen_func(
        batch.q.clone().requires_grad_(), *tensors[1:], bounds, starts(batch.keys, device), 7, 40,
        causal=True, block_table=table,
    )  # fmt: skip
    batch.assert_accurate(out)
    _, k, v = qkv(device, (8,), heads=(8, 2), dims=(128, 128))
    out = flash_attn_3.flash_attn_with_kvcache(
        *tensors, k, v, cache_seqlens=used - bounds.diff(), page_table=table, cu_seqlens_q=bounds,
        cu_seqlens_k_new=bounds, causal=True,
    )  # fmt: skip
    assert torch.equal(batch.real_rows("k", 1)[-7:], k[1:].double())
    batch.assert_accurate(out)

    batch.narrow("float8")
    out = torch.empty_like(batch.q)
    vllm_flash_attn.flash_attn_varlen_func(
        batch.q, batch.k, batch.v, 7, bounds, 40, seqused_k=used, causal=True, block_table=table,
        out=out, k_descale=batch.options["k_descale"], v_descale=batch.options["v_descale"],
        scheduler_metadata=vllm_flash_attn.get_scheduler_metadata(2, 7, 40, 8, 2, 128, used),
    )  # fmt: skip
    batch.assert_accurate(out)


def test_vllm(device):
    q, k, v = qkv(device, (50,))
    bounds, sinks = starts([20, 30], device), torch.randn(4, device=device)
    arguments = (q, k, v, 30, bounds, 30, bounds, None, None)
    result = vllm_flash_attn.flash_attn_varlen_func(
        *arguments, 0.0, 0.2, True, [9, 0], 3.0, return_softmax_lse=True, num_splits=1, s_aux=sinks
    )
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    assert_accurate(result, q, k, v, sinks=sinks, **lengths, **SCORING)
    for name, value in {"fa_version": 4, "return_attn_probs": True}.items():
        with pytest.raises(NotImplementedError, match=name):
            vllm_flash_attn.flash_attn_varlen_func(*arguments, **{name: value})


@pytest.mark.parametrize("packed", [False, True])
def test_vllms_sparse_attention(device, packed):
    q, k, v = qkv(device, (2, 100), (2, 200))
    lists = [[1, 0], [[70], [0]], [2, 1], [[3, 199], [150, -1]]]
    lists = [torch.tensor([[each] * 4] * 2, dtype=torch.int32, device=device) for each in lists]
    keep = torch.zeros(100, 200, dtype=torch.bool, device=device)
    keep[:64, 70:134] = keep[:64, 3] = keep[:64, 199] = keep[64:, 150] = True
    options = {"softmax_scale": 0.2, "causal": True, "return_softmax_lse": True}
    if packed:
        lengths = starts([100] * 2, device), starts([200] * 2, device), 100, 200
        rows = (x.flatten(0, 1) for x in (q, k, v))
        out, lse = vllm_flash_attn.sparse_attn_varlen_func(*rows, *lists, *lengths, **options)
        out, lse = out.view_as(q), lse.view(4, 2, 100).transpose(0, 1)
    else:
        out, lse = vllm_flash_attn.sparse_attn_func(q, k, v, *lists, **options)
    assert_accurate((out, lse), q, k, v, mask=keep, scale=0.2, causal=True)


def test_padding():
    x, mask = torch.randn(2, 4, 3), torch.tensor([[0, 1, 1, 1], [1, 1, 0, 0]])
    rows, indices, bounds, longest, used = bert_padding.unpad_input(x, mask)
    assert (bounds.tolist(), longest, used.tolist()) == ([0, 3, 5], 3, [3, 2])
    assert torch.equal(bert_padding.pad_input(rows, indices, 2, 4), x * mask[..., None])
    lengths = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]])
    _, indices, bounds, longest = bert_padding.unpad_input_for_concatenated_sequences(x, lengths)
    assert (indices.tolist(), bounds.tolist(), longest) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)


@pytest.mark.parametrize("inplace", [False, True])
def test_rotary_over_packed_sequences(inplace):
    x, (cos, sin) = torch.randn(5, 2, 40, requires_grad=True), rotary_tables("cpu")
    offsets, bounds = torch.tensor([7, 1]), starts([2, 3], "cpu")
    given = x.clone()
    out = apply_rotary_emb(given, cos, sin, False, inplace, offsets, bounds, 3)
    assert (out is given) == inplace
    turned = torch.complex(x[..., :16], x[..., 16:32]) * (cos + 1j * sin)[[7, 8, 1, 2, 3], None]
    torch.testing.assert_close(out, torch.cat([turned.real, turned.imag, x[..., 32:]], -1))
    torch.testing.assert_close(torch.autograd.grad(out, x, out)[0], x)  # A turn is orthogonal.


def test_an_unchanged_script_and_the_documented_examples(tmp_path):
    pages = ("flash-attention.md", "sdpa.md", "transformers.md")
    examples = [example for page in pages for example in documented_examples(page)]
    script = tmp_path / "script.py"
    script.write_text(
        "import sys, flash_attn.layers.rotary, flash_attn_interface, vllm_flash_attn\n"
        + "".join(examples)
        + "print(__name__, *sys.argv[1:], flash_attn_interface.__name__, *out.shape, len(tokens))"
    )
    process = start_python(f"""
import runpy, sys, pytest, onepass.compat
assert not {{"torch", "transformers", "flash_attn"}} & set(sys.modules)
sys.modules["flash_attn"] = pytest
pytest.raises(RuntimeError, onepass.compat.install).match("already imported")
del sys.modules["flash_attn"]
sys.argv[1:] = [{str(script)!r}, "-m", "--help"]
runpy.run_module("onepass.compat", run_name="__main__")
""")
    assert output_of(process) == "__main__ -m --help onepass.compat.flash_attn_3 2 128 8 64 1"


def test_a_transformers_script_that_asks_for_flash_attention(device):
    """Transformers wants a GPU for it, so on the CPU it is told that there is one."""
    process = start_python(f"""
import onepass.compat
onepass.compat.install()
import torch, transformers
from test_transformers import LEFT, TOKENS, as_eager, small_model

checks = transformers.utils.import_utils
checks.is_torch_cuda_available = lambda: True
checks.is_flash_attn_2_available.cache_clear()
checks.is_flash_attn_3_available.cache_clear()
calls, native = [], onepass._native.attention
onepass._native.attention = lambda *arguments: calls.append(1) or native(*arguments)
model = small_model("gemma2").to({device!r}, torch.bfloat16)
tokens, mask = TOKENS.to({device!r}), LEFT.to({device!r})
logits = lambda model: model(tokens, mask).logits[mask.bool()].float()
exact, plain = logits(as_eager(model).float()), logits(as_eager(model))
for name in ("flash_attention_2", "flash_attention_3"):
    config = type(model.config).from_dict(model.config.to_dict())
    asked = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=name)
    asked.to({device!r}, torch.bfloat16).eval().load_state_dict(model.state_dict())
    assert (logits(asked) - exact).norm() <= 2 * (plain - exact).norm()
    asked.generate(tokens, attention_mask=mask, max_new_tokens=2)
    print(asked.config._attn_implementation, len(calls))
""", HF_HUB_OFFLINE="1")  # fmt: skip
    assert output_of(process).split() == ["flash_attention_2", "6", "flash_attention_3", "12"]
