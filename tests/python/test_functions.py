"""The caller's own C++ mask and score functions."""

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import create_block_mask

import onepass
from onepass import ScoreFunction, masks
from support import assert_accurate, assert_accurate_gradients, attend, gradients_of, qkv

QUERY, KEY = torch.arange(300)[:, None], torch.arange(300)


@pytest.mark.cuda
@pytest.mark.parametrize("compiles", [False, True])
def test_both_functions_in_both_passes(compiles):
    inputs, ids = qkv("cuda", (2, 300)), (KEY // 140).cuda()
    steps = torch.tensor([1, 2, 3, 4], device="cuda")
    table = torch.randn(4, 32, device="cuda").bfloat16()

    def layer(q, k, v, **options):
        function = masks.function("return (query - key) % steps(head) == 0;", steps=steps)
        scores = ScoreFunction(
            "return 2 * score + table(head, abs(position - key));", "return 2;", table=table
        )
        mask = masks.documents(ids) & function
        return attend(q, k, v, mask=mask, score_function=scores, **options)

    distance = (QUERY - KEY).cuda()
    same = {
        "mask": (ids[:, None] == ids) & (distance % steps[:, None, None] == 0),
        "bias": table[:, distance.abs().clamp(max=31)],
        "scale": 2 / 8,
    }
    call = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiles else layer
    assert_accurate(call(*inputs), *inputs, **same)
    dout = torch.randn_like(inputs[0])
    assert_accurate_gradients(gradients_of(call, inputs, [dout]), inputs, [dout], **same)


@pytest.mark.cuda
def test_a_function_stands_for_a_mask_mod():
    inputs = qkv("cuda", (2, 300))
    block_mask = create_block_mask(lambda b, h, q, k: k <= q, None, None, 300, 300, "cuda")
    mask = masks.from_flex(block_mask, "return key <= query;")
    assert mask.pattern == "block_lists"
    assert_accurate(attend(*inputs, mask=masks.prepare(mask, *inputs)), *inputs, causal=True)


@pytest.mark.cuda
def test_the_compilers_message_has_the_callers_lines():
    q, k, v = qkv("cuda")
    with pytest.raises(ValueError, match=r"mask_function\(2\): error.*limti"):
        attend(q, k, v, mask=masks.function("int limit = 3;\nreturn key < limti;"))
    with pytest.raises(ValueError, match=r"score_function\(1\): error"):
        attend(q, k, v, score_function=ScoreFunction("return scores;"))
    scores = ScoreFunction("return score;", "return one;")
    with pytest.raises(ValueError, match=r"derivative\(1\): error"):
        onepass.attention(q.requires_grad_(), k, v, score_function=scores).sum().backward()


def test_gradients_that_would_be_missing_are_refused_at_the_forward_call(device):
    q, k, v = qkv(device)
    with pytest.raises(ValueError, match="score_function needs its derivative"):
        attend(q, k.clone().requires_grad_(), v, score_function=ScoreFunction("return score;"))
    gain = torch.ones(4, device=device, requires_grad=True)
    scores = ScoreFunction("return score * bias(head);", "return bias(head);", bias=gain)
    for options in ({"score_function": scores}, {"mask": masks.function("return q(0);", q=gain)}):
        with pytest.raises(NotImplementedError, match=r"the function's \w+ requires grad"):
            attend(q, k, v, **options)


def test_the_cpu_refuses_them_by_name():
    inputs = [x.float().numpy() for x in qkv("cpu")]
    with pytest.raises(NotImplementedError, match="mask_function"):
        attend(*inputs, mask=np.ones((70, 70), bool) & masks.function("return true;"))
    with pytest.raises(NotImplementedError, match="score_function"):
        attend(*inputs, score_function=ScoreFunction("return score;"))


def test_bad_input():
    with pytest.raises(TypeError, match=r"body must be C\+\+ in a str"):
        masks.function(lambda batch, head, query, key: True)
    with pytest.raises(ValueError, match="body must not be empty"):
        ScoreFunction("")
    with pytest.raises(ValueError, match=r"needs a C\+\+ name"):
        masks.function("return true;", **{"two words": torch.ones(1)})
    with pytest.raises(TypeError, match=r"limit must be a torch\.Tensor"):
        attend(*qkv("cpu"), mask=masks.function("return key < limit(0);", limit=5))
