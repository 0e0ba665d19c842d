"""Models give with attn_implementation="onepass" what they give with eager attention."""

import copy

import pytest
import torch
import transformers
from transformers import masking_utils

import onepass.transformers
from bench import drop_ins
from bench import models as models_bench
from bench.capture import MODEL

onepass.transformers.register()

SMALL = {
    "vocab_size": 100, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2,
    "num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "initializer_range": 0.2,
    "pad_token_id": 0, "bos_token_id": None, "eos_token_id": None,
}  # fmt: skip
FAMILIES = {
    "llama": {},
    "gemma2": {"sliding_window": 5, "attn_logit_softcapping": 0.5},
    "gpt_oss": {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},
    "phimoe": {"sliding_window": 5, "num_local_experts": 2},  # Its window is in the mask alone.
}
TOKENS = torch.arange(1, 25).view(2, 12) * 37 % 99 + 1
LEFT = (torch.arange(12) >= torch.tensor([[0], [9]])).long()


def small_model(family, **changes):
    config = transformers.AutoConfig.for_model(family, **SMALL | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="onepass")
    return model.eval()


def as_eager(model):
    eager = copy.deepcopy(model)
    eager.set_attn_implementation("eager")
    assert model.config._attn_implementation == "onepass" != eager.config._attn_implementation
    return eager


@pytest.fixture(params=FAMILIES)
def models(request):
    model = small_model(request.param)
    return model, as_eager(model)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=1e-3)


def generated_logits(model, tokens, mask, **options):
    return model.generate(
        tokens, attention_mask=mask, max_new_tokens=4, do_sample=False, output_logits=True,
        return_dict_in_generate=True, **options,
    ).logits  # fmt: skip


@pytest.mark.parametrize("mask", [None, LEFT, LEFT.flip(1)], ids=["full", "left", "right"])
def test_logits_and_gradients(models, mask):
    results = []
    for model in models:
        logits = model(TOKENS, attention_mask=mask).logits[... if mask is None else mask.bool()]
        results.append(
            (logits, torch.autograd.grad(logits.logsumexp(-1).sum(), model.parameters()))
        )
    assert_close(*results)


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("mask", [torch.ones_like(LEFT), LEFT], ids=["full", "left"])
@pytest.mark.parametrize("length", [3, 10], ids=["within the window", "beyond it"])
def test_generate(models, cache, mask, length):
    prompt = TOKENS[:, 10 - length : 10], mask[:, 10 - length : 10]
    assert_close(*(generated_logits(x, *prompt, cache_implementation=cache) for x in models))


def test_packing(models):
    ours, eager = models
    lengths = [8, 4, 3, 9]
    pieces = TOKENS.view(1, -1).split(lengths, 1)
    expected = torch.cat([eager(piece).logits for piece in pieces], 1)
    positions = torch.cat([torch.arange(length) for length in lengths])
    for use_cache in (False, True):
        packed = ours(TOKENS, position_ids=positions.view(2, 12), use_cache=use_cache)
        assert_close(packed.logits, expected.view(2, 12, -1))
    bounds = torch.tensor([0, 8, 12, 15, 24])
    # Rotary embedding is relative, so the positions need not start again.
    packed = ours(TOKENS.view(1, -1), cu_seq_lens_q=bounds, cu_seq_lens_k=bounds)
    assert_close(packed.logits, expected)


def test_an_encoder_with_padding():
    config = transformers.BertConfig(**SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="onepass").eval()
    assert_close(*(x(TOKENS, LEFT.flip(1)).last_hidden_state for x in (model, as_eager(model))))


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@torch.no_grad()
def test_bfloat16_is_as_accurate_as_eager(device, family):
    model = small_model(family).to(device, torch.bfloat16)
    exact, plain, ours = (
        x(TOKENS.to(device), LEFT.to(device)).logits.cpu()[LEFT.bool()]
        for x in (as_eager(model).float(), as_eager(model), model)
    )
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_generating_after_right_padding_leaves_gaps(models, cache):
    prompt = TOKENS, LEFT.flip(1)
    # The first token follows a padding row, which has no defined result under a window.
    prompt[1][:, -1] = 1
    assert_close(*(generated_logits(x, *prompt, cache_implementation=cache) for x in models))


@pytest.mark.parametrize("mask", [LEFT, LEFT.flip(1)], ids=["left", "right"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
def test_layers_neither_copy_the_cache_nor_wait(mask, cache, monkeypatch):
    """Under the profiler, a layer's attention is views and one allocation."""
    attention, operators = onepass.transformers._attention, set()

    def profiled(*arguments, **options):
        with torch.autograd.profiler.profile() as profile:
            result = attention(*arguments, **options)
        operators.update(event.name.removeprefix("aten::") for event in profile.function_events)
        return result

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "onepass", profiled)
    generated_logits(small_model("llama"), TOKENS, mask, cache_implementation=cache)
    allocating = {"empty", "empty_like", "empty_strided", "new_empty"}
    assert {"transpose"} <= operators <= allocating | {"transpose", "as_strided", "alias"}


def test_masks_of_other_kinds():
    ours = small_model("llama")
    eager, embeddings = as_eager(ours), torch.zeros(2, 12, 64)
    ours.config.attention_chunk_size = eager.config.attention_chunk_size = 4
    ours.config.sliding_window = eager.config.sliding_window = 3
    keep = (torch.rand(2, 1, 12, 12) < 0.5) | torch.eye(12, dtype=torch.bool)
    additive = torch.randn(2, 1, 12, 12).masked_fill(~keep, torch.finfo().min)
    assert_close(*(x(TOKENS, attention_mask=additive).logits for x in (ours, eager)))
    zeros = additive.masked_fill(keep, 0)
    assert_close(ours(TOKENS, keep).logits, eager(TOKENS, zeros).logits)
    for create, options in [
        (masking_utils.create_causal_mask, {"or_mask_function": lambda b, h, q, k: k < 2}),
        (masking_utils.create_causal_mask, {"block_sequence_ids": LEFT - 1}),
        (masking_utils.create_chunked_causal_mask, {}),
        (masking_utils.create_sliding_window_causal_mask, {"block_sequence_ids": 0 * LEFT}),
    ]:
        masks = [create(x.config, embeddings, None, None, **options) for x in (ours, eager)]
        assert_close(ours(TOKENS, masks[0]).logits, eager(TOKENS, masks[1]).logits)


def test_an_encoder_decoder_with_a_position_bias():
    sizes = {"vocab_size": 100, "d_model": 32, "d_kv": 8, "d_ff": 32, "num_layers": 1}
    ours, eager = (
        transformers.AutoModel.from_config(transformers.T5Config(**sizes), attn_implementation=name)
        for name in ("onepass", "eager")
    )
    eager.load_state_dict(ours.state_dict())
    results = []
    for model in (ours.eval(), eager.eval()):
        states = model(TOKENS, LEFT, decoder_input_ids=TOKENS[:, :5]).last_hidden_state
        results.append((states, torch.autograd.grad(states[..., 0].sum(), model.parameters())))
    assert_close(*results)


def test_dropout_follows_the_seed_and_survives_checkpointing():
    model, results = small_model("llama", attention_dropout=0.3).train(), []
    for seed, checkpoints in ((1, False), (2, False), (1, True)):
        if checkpoints:
            model.gradient_checkpointing_enable({"use_reentrant": True})
        torch.manual_seed(seed)
        model.zero_grad()
        model(TOKENS, LEFT, use_cache=False).logits[LEFT.bool()].logsumexp(-1).sum().backward()
        results.append(torch.cat([x.grad.flatten() for x in model.parameters()]))
    assert_close(results[2], results[0])
    assert not torch.allclose(results[1], results[0], atol=0.1)


@pytest.mark.cuda
@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt_oss"])
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@torch.no_grad()
def test_decoding_on_a_gpu(family, cache):
    model = small_model(family).to("cuda", torch.bfloat16)
    tokens, mask = TOKENS.cuda(), LEFT.cuda()

    def last_logits(model):
        kinds = {"dynamic": transformers.DynamicCache, "static": transformers.StaticCache}
        sizes = {"max_cache_len": 20} if cache == "static" else {}
        past = kinds[cache](config=model.config, **sizes)
        model(tokens[:, :10], mask[:, :10], past_key_values=past)
        steps = [model(tokens[:, [n]], mask[:, : n + 1], past_key_values=past) for n in (10, 11)]
        return torch.cat([step.logits for step in steps]).float()

    exact, plain, ours = map(last_logits, (as_eager(model).float(), as_eager(model), model))
    assert (ours - exact).norm() <= 2 * (plain - exact).norm()


def test_a_compiled_model_over_a_static_cache():
    model, graphs = small_model("llama"), []
    expected = generated_logits(as_eager(model), TOKENS, LEFT)

    def count(graph, inputs):
        graphs.append(graph)
        return graph

    model.forward = torch.compile(model.forward, backend=count, fullgraph=True, dynamic=False)
    assert_close(generated_logits(model, TOKENS, LEFT, cache_implementation="static"), expected)
    assert len(graphs) == 2  # The prompt's, and one for all the steps.


def test_refusals():
    model = small_model("gemma2")
    with pytest.raises(ValueError, match="attention_mask must cover"):
        model(TOKENS, attention_mask=LEFT[:, 1:])
    with pytest.raises(NotImplementedError, match="head_mask"):
        model(TOKENS, head_mask=torch.zeros(1))
    with pytest.raises(NotImplementedError, match="output_attentions"):
        model(TOKENS, output_attentions=True)


@pytest.mark.parametrize("family", ["bloom", "mpt"])
def test_a_model_that_does_its_own_attention_is_refused(family):
    config = transformers.AutoConfig.for_model(family, **SMALL)
    model = transformers.AutoModel.from_config(config, attn_implementation="onepass")
    with pytest.raises((NotImplementedError, AttributeError), match="does not support this model"):
        model(TOKENS)


def test_a_pretrained_model_on_a_left_padded_batch():
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL, padding_side="left")
        model = transformers.AutoModelForCausalLM.from_pretrained(
            MODEL, dtype=torch.float32, attn_implementation="onepass"
        )
    except OSError as error:
        pytest.skip(f"{MODEL} cannot be downloaded: {error}")
    prompts = ["Paris is", "The three longest rivers in the world, in order, are"]
    batch = tokenizer(prompts, padding=True, return_tensors="pt")
    ours = generated_logits(model, batch.input_ids, batch.attention_mask)
    model.set_attn_implementation("eager")
    assert_close(ours, generated_logits(model, batch.input_ids, batch.attention_mask))


def test_the_benchmarks_run(capsys):
    drop_ins.main(["--device=cpu"])
    assert capsys.readouterr().out.count(" us, on ") == 10
    models_bench.main(["--device=cpu", "--tokens=32", "--layers=2", "--width=64", "--rounds=1"])
    assert capsys.readouterr().out.count("ratio") == 12
