"""Dropout: what it drops, and where its seed comes from."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import onepass
from support import (
    assert_accurate,
    assert_accurate_gradients,
    attend,
    compiled_for,
    gradients_of,
    qkv,
)

KEYS = 64


def blank(device, queries=KEYS):
    """Inputs whose result shows each probability."""
    q, k, _ = qkv(device, (2, queries), (2, KEYS), heads=(4, 4))
    v = torch.eye(KEYS, dtype=q.dtype, device=device)[None, :, None].repeat(2, 1, 4, 1)
    return q.zero_(), k, v


def kept(device, queries=KEYS, **options):
    """(batch, heads, queries, keys)"""
    return onepass.attention(*blank(device, queries), **options).transpose(1, 2) > 0


def test_both_passes_drop_the_same(device):
    inputs = qkv(device, (2, 150), (2, KEYS))
    options = {"dropout": 0.25, "seed": 7}
    factors = kept(device, 150, **options).double() / 0.75
    result = attend(*inputs, **options)
    assert_accurate(result, *inputs, kept=factors)
    dout = torch.randn_like(result[0])
    gradients = gradients_of(attend, inputs, [dout], **options)
    assert_accurate_gradients(gradients, inputs, [dout], kept=factors)
    again = onepass.attention_backward(dout, *inputs, *result, **options)
    assert all(map(torch.equal, again, gradients))
    with pytest.raises(ValueError, match="needs the seed that the forward call was given"):
        onepass.attention_backward(dout, *inputs, *result, dropout=0.25)


def test_every_form_of_seed_drops_the_same_on_every_device(device):
    expected = kept("cpu", dropout=0.5, seed=-3)
    tensor = torch.tensor(-3, device=device)
    for seed in (-3, 2**64 - 3, np.int32(-3), tensor, tensor[None]):
        assert torch.equal(kept(device, dropout=0.5, seed=seed).cpu(), expected)
    assert not torch.equal(kept("cpu", dropout=0.5, seed=-2), expected)


@pytest.mark.parametrize("compiles", [False, True])
def test_it_follows_manual_seed(device, compiles):
    inputs = blank(device)
    call = compiled_for(device, attend) if compiles else attend

    def two_draws():
        torch.manual_seed(1)
        return [call(*inputs, dropout=0.5)[0] for _ in range(2)]

    first, second = two_draws(), two_draws()
    assert all(map(torch.equal, first, second))
    assert not torch.equal(*first)


def test_it_follows_numpys_seed():
    arrays = [x.float().numpy() for x in blank("cpu")]
    np.random.seed(1)
    first, second = (onepass.attention(*arrays, dropout=0.5) for _ in range(2))
    np.random.seed(1)
    assert np.array_equal(onepass.attention(*arrays, dropout=0.5), first)
    assert not np.array_equal(first, second)


def test_without_dropout_the_generator_is_left_alone():
    inputs = qkv("cpu")
    state = torch.get_rng_state()
    onepass.attention(*inputs, dropout=0.0, bias=torch.zeros(70))
    assert torch.equal(torch.get_rng_state(), state)


def assert_same_weights(out, dv):
    """With `blank` inputs and a dout like v, dv shows the backward pass's probabilities."""
    assert torch.equal(out.permute(0, 2, 1, 3) > 0, dv.permute(0, 2, 3, 1) > 0)


@pytest.mark.parametrize("mode", ["reentrant", "plain", "compiled"])
def test_activation_checkpointing(device, mode):
    def layer(*inputs):
        return checkpoint(
            lambda *each: onepass.attention(*each, dropout=0.5),
            *inputs,
            use_reentrant=mode == "reentrant",
        )

    q, k, v = blank(device)
    call = compiled_for(device, layer) if mode == "compiled" else layer
    out = call(q, k, v.requires_grad_())
    out.backward(v.detach())
    assert_same_weights(out, v.grad)


@pytest.mark.cuda
def test_each_replay_of_a_graph_draws_anew():
    q, k, v = blank("cuda")

    def step():
        leaf = v.detach().requires_grad_()
        out = onepass.attention(q, k, leaf, dropout=0.1)
        return out.detach(), *torch.autograd.grad(out, leaf, v)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out, dv = step()
    results = []
    for _ in range(2):
        graph.replay()
        assert_same_weights(out, dv)
        results.append(out.clone())
    assert not torch.equal(*results)
