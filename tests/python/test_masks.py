"""Masks and bias in Python. The conformance suite checks the kernels far more widely."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask

import onepass
from onepass import masks
from support import (
    assert_accurate,
    assert_accurate_gradients,
    attend,
    compiled_for,
    documented_examples,
    gradients_of,
    qkv,
    reference,
    starts,
)

TOKENS = 300
QUERY, KEY = torch.arange(TOKENS)[:, None], torch.arange(TOKENS)


def inputs_on(device):
    return qkv(device, (2, TOKENS))


def spread(blocks, height, width):
    return blocks[..., QUERY // height, KEY // width]


def as_lists(keep, device):
    """Counts and indices. The entries that do not count are the hidden blocks."""
    return keep.sum(-1).to(device), keep.byte().argsort(descending=True).to(device)


# Each gives a mask, and what it keeps.
def boolean(device):
    keep = torch.rand(2, 1, TOKENS, TOKENS) < 0.7
    return keep.to(device), keep


def expanded(device):
    keep = torch.rand(2, 1, 1, TOKENS) < 0.7
    return keep.to(device).expand(2, 4, TOKENS, TOKENS), keep


def blocks(device):
    keep = torch.rand(2, 5, 3) < 0.6
    return masks.blocks(keep.to(device), (64, 100)), spread(keep, 64, 100).repeat_interleave(2, 0)


def block_lists(device):
    first, second = torch.rand(2, 2, 4, 3, 3) < 0.4
    mask = masks.block_lists(*as_lists(first, device), *as_lists(second, device))
    return mask, spread(first | second, 128, 128)


def blocks_and_columns(device):
    runs, columns = torch.rand(2, 2, 4, 5, TOKENS) < 0.01
    covered = torch.stack([runs.roll(shift, -1) & (shift <= KEY) for shift in range(64)]).any(0)
    mask = masks.blocks_and_columns(*as_lists(runs, device), *as_lists(columns, device))
    return mask, spread(covered | columns, 64, 1)


def documents(device):
    ids = torch.stack([KEY // 140, KEY // 33])
    return masks.documents(ids.to(device)), (ids[:, :, None] == ids[:, None])[:, None]


def documents_with_query_ids(device):
    mask = masks.documents((KEY // 100).to(device), (KEY // 70).to(device))
    return mask, QUERY // 70 == KEY // 100


def prefix_lm(device):
    lengths = torch.tensor([200, 0])
    return masks.prefix_lm(lengths.to(device)), (lengths[:, None, None, None] > KEY) | (
        KEY <= QUERY
    )


def tree(device):
    """Three chains that interleave."""
    return masks.tree((KEY - 3).to(device)), (KEY <= QUERY) & (KEY % 3 == QUERY % 3)


def intervals(device):
    bounds = torch.randint(TOKENS, (4, 2, 1, TOKENS)).sort(0).values
    first, second = (
        (low <= QUERY) & (high > QUERY) for low, high in bounds.view(2, 2, 2, 1, 1, -1)
    )
    return masks.intervals(*bounds.to(device)), ~(first | second)


def flex_lists(device):
    keep = torch.rand(1, 4, 3, 3) < 0.6
    block_mask = BlockMask.from_kv_blocks(*as_lists(keep, device), seq_lengths=(TOKENS, TOKENS))
    mask = masks.from_flex(block_mask)
    assert mask.pattern == "block_lists"
    return mask, spread(keep, 128, 128)


def flex_mask_mod(device):
    def sees(batch, head, query, key):
        return key <= query + 50 * batch

    mask = masks.from_flex(create_block_mask(sees, 2, None, TOKENS, TOKENS, device))
    return mask, sees(torch.arange(2)[:, None, None, None], 0, QUERY, KEY)


def flex_lists_and_mask_mod(device):
    """It decides only in the partial blocks, and tells apart heads that the lists do not."""
    kinds = torch.tensor([[[[0, 1, 2], [1, 2, 0], [2, 0, 1]]]])

    def sees(batch, head, query, key):
        return (query + key + head) % 4 == 0

    lists = *as_lists(kinds == 1, device), *as_lists(kinds == 2, device)
    block_mask = BlockMask.from_kv_blocks(*lists, mask_mod=sees, seq_lengths=(TOKENS, TOKENS))
    kinds, seen = spread(kinds, 128, 128), sees(0, torch.arange(4)[:, None, None], QUERY, KEY)
    return masks.from_flex(block_mask, heads=4), (kinds == 2) | ((kinds == 1) & seen)


@pytest.mark.parametrize(
    "pattern",
    [
        boolean, expanded, blocks, block_lists, blocks_and_columns, documents,
        documents_with_query_ids, prefix_lm, tree, intervals, flex_lists, flex_mask_mod,
        flex_lists_and_mask_mod,
    ],
)  # fmt: skip
def test_every_pattern_in_both_passes(device, pattern):
    inputs = inputs_on(device)
    mask, keep = pattern(device)
    result = attend(*inputs, mask=mask)
    assert_accurate(result, *inputs, mask=keep.to(device))
    dout = torch.randn_like(result[0])
    gradients = gradients_of(attend, inputs, [dout], mask=mask)
    assert_accurate_gradients(gradients, inputs, [dout], mask=keep.to(device))

    prepared = masks.prepare(mask, *inputs)
    assert all(map(torch.equal, attend(*inputs, mask=prepared), result))
    again = onepass.attention_backward(dout, *inputs, *result, mask=prepared)
    assert all(map(torch.equal, again, gradients))


def test_one_preparation_serves_other_layers_and_can_be_renewed(device):
    ids = (KEY // 140).to(device)
    prepared = masks.prepare(masks.documents(ids), *inputs_on(device), causal=True)
    other = qkv(device, (2, TOKENS), dims=(128, 128))
    for _ in range(2):
        out = onepass.attention(*other, mask=prepared, window=(200, 0))
        assert_accurate(out, *other, mask=ids[:, None] == ids, window=(200, 0))
        ids.copy_(KEY // 200)
        assert masks.prepare(prepared, *other, out=prepared).tiles is prepared.tiles


def test_tiles_take_no_memory_for_each_pair_of_tokens():
    q = torch.empty(1, 16384, 16, 8)
    ids = torch.arange(16384) // 3000
    for mask in (masks.documents(ids), masks.intervals(ids)):
        assert masks.prepare(mask, q, q, q).tiles.nbytes < 16384


def test_a_packed_batch_counts_from_each_sequence(device):
    inputs, bounds = qkv(device, (230,)), starts([150, 80], device)
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    options["mask"] = torch.rand(2, 1, 150, 150, device=device) < 0.5
    options["bias"] = torch.randn(4, 1, 150, device=device).bfloat16()
    assert_accurate(attend(*inputs, **options), *inputs, **options)


@pytest.mark.parametrize("name", ["mask", "bias"])
def test_hidden_cells_change_no_bit(device, name):
    q, k, v = qkv(device, (1, 70), (1, 256), dtype=torch.float16)
    keep = torch.ones(256, dtype=torch.bool, device=device)
    keep[100:140] = False
    options = {name: keep if name == "mask" else keep.half().log()}
    results = []
    for value in (0, 1000, torch.inf)[: 3 if device == "cpu" else 2]:
        k[:, ~keep], v[:, ~keep] = value, value
        results.append(onepass.attention(q, k, v, **options))
    assert all(torch.equal(results[0], other) for other in results)


@pytest.mark.parametrize("shape", [(2, 4, 70, 70), (4, 70, 70), (2, 1, 1, 70)])
def test_the_gradient_of_a_bias(device, shape):
    q, k, v = qkv(device)
    bias, sinks = (torch.randn(size, device=device).bfloat16() for size in (shape, 4))
    dout = torch.randn_like(q)
    result = attend(q, k, v, bias=bias, sinks=sinks)
    *_, dsinks, dbias = onepass.attention_backward(
        dout, q, k, v, *result, bias=bias, sinks=sinks, dbias=True
    )
    gradients = gradients_of(attend, [q, k, v, sinks, bias], [dout])
    assert_accurate_gradients(gradients, [q, k, v, sinks, bias], [dout])
    assert torch.equal(dbias, gradients[4])
    assert torch.equal(dsinks.bfloat16(), gradients[3])
    onepass.attention(q, k, v, bias=bias.requires_grad_(), sinks=sinks).backward(dout)
    assert torch.equal(bias.grad, dbias)


def test_numpy():
    q, k, v = qkv("cpu", dtype=torch.float32)
    keep, bias = torch.rand(70, 70) < 0.5, torch.randn(4, 1, 70).bfloat16()
    arrays = [x.numpy() for x in (q, k, v)]
    options = {"mask": keep.numpy(), "bias": bias.float().numpy().astype(ml_dtypes.bfloat16)}
    options["mask"] = masks.prepare(options["mask"], *arrays)
    out, lse = attend(*arrays, **options)
    assert_accurate(torch.from_numpy(out), q, k, v, mask=keep, bias=bias)

    dbias = np.empty_like(options["bias"])
    assert onepass.attention_backward(out, *arrays, out, lse, dbias=dbias, **options)[3] is dbias
    exact = bias.double().requires_grad_()
    doubles = (x.double() for x in (q, k, v))
    reference(*doubles, mask=keep, bias=exact)[0].backward(torch.from_numpy(out).double())
    np.testing.assert_allclose(dbias.astype(float), exact.grad, rtol=2**-7, atol=1e-4)


def test_compile(device):
    def layer(q, k, v, bias, ids):
        mask = masks.prepare(masks.documents(ids), q, k, v)
        return onepass.attention(q, k, v, mask=mask, bias=bias, dropout=0.2, seed=5)

    compiled = compiled_for(device, layer)
    leaves = [x.requires_grad_() for x in (*qkv(device), torch.randn(70, 70, device=device))]
    ids = torch.arange(70, device=device) // 30
    eager, traced = (each(*leaves, ids) for each in (layer, compiled))
    assert torch.equal(eager, traced)
    gradients = (torch.autograd.grad(out, leaves, eager.detach()) for out in (eager, traced))
    assert all(map(torch.equal, *gradients))


def test_a_mask_prepared_outside_the_compiled_code(device):
    inputs = inputs_on(device)
    prepared = masks.prepare(block_lists(device)[0], *inputs)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert all(map(torch.equal, compiled(*inputs, mask=prepared), attend(*inputs, mask=prepared)))


@pytest.mark.cuda
@pytest.mark.parametrize("prepares", [False, True])
def test_a_graph_reads_the_mask_on_each_replay(prepares):
    inputs, ids = inputs_on("cuda"), (KEY // 140).cuda()

    def step():
        mask = masks.documents(ids)
        return onepass.attention(*inputs, mask=masks.prepare(mask, *inputs) if prepares else mask)

    step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = step()
    for length in (300, 20, 128):
        ids.copy_(KEY // length)
        graph.replay()
        assert_accurate(out, *inputs, mask=ids[:, None] == ids)


def test_a_mask_that_changes_before_the_backward_pass_is_noticed():
    q, k, v = qkv("cpu")
    keep = torch.rand(70, 70) < 0.5
    out = onepass.attention(q.requires_grad_(), k, v, mask=keep)
    keep.logical_not_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


def integers(*shape):
    return torch.zeros(shape, dtype=torch.int32)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"mask": torch.ones(70, 70)}, ValueError, "mask must be bool"),
        ({"mask": torch.ones(70, 69).bool()}, ValueError, r"mask of shape \(70, 69\) does not"),
        ({"mask": np.ones((70, 70), bool)}, TypeError, "mask must be a torch.Tensor"),
        ({"mask": "causal"}, TypeError, "mask must be"),
        ({"mask": masks.blocks(torch.ones(1, 1).bool(), 0.5)}, TypeError, "block must be"),
        ({"mask": masks.documents(torch.zeros(70))}, ValueError, "ids must be int32 or int64"),
        ({"mask": masks.prefix_lm(5)}, TypeError, "lengths must be a torch.Tensor"),
        ({"mask": masks.block_lists(integers(1), integers(1, 1), integers(1))}, TypeError,
         "full_indices"),
        ({"bias": torch.ones(3, 70, 70)}, ValueError, "bias of shape .* does not broadcast"),
        ({"bias": torch.ones(70, 70).bool()}, ValueError, "bias must be float32"),
        ({"dropout": 1.5}, ValueError, "dropout .* must be from 0 to 1"),
        ({"dropout": "0.1"}, TypeError, "dropout must be a number"),
        ({"dropout": 0.1, "seed": 0.5}, TypeError, "seed must be"),
        ({"dropout": 0.1, "seed": integers(1)}, ValueError, "seed must be int64"),
        ({"score_function": "return score;"}, TypeError, "must be a onepass.ScoreFunction"),
    ],
)  # fmt: skip
def test_bad_input(options, error, message):
    q, k, v = qkv("cpu")
    out = torch.zeros_like(q)
    with pytest.raises(error, match=message):
        onepass.attention(q, k, v, out=out, **options)
    assert not out.any()


def test_misuse():
    q, k, v = qkv("cpu")
    mask = masks.documents(integers(1))
    with pytest.raises(ValueError, match="only one pattern"):
        mask & masks.prefix_lm(integers(1))
    with pytest.raises(ValueError, match="tiles must have shape"):
        onepass.attention(*inputs_on("cpu"), mask=masks.prepare(mask, q, k, v))
    with pytest.raises(ValueError, match="only if it has a pattern or a function"):
        masks.prepare(None, q, k, v)
    with pytest.raises(TypeError, match="out must be what"):
        masks.prepare(mask, q, k, v, out=mask)
    with pytest.raises(TypeError, match="block must be an integer"):
        onepass.attention(q, k, v, mask=masks.blocks(torch.ones(70, 70).bool(), None))
    with pytest.raises(ValueError, match="dbias needs bias"):
        onepass.attention_backward(q, q, k, v, *attend(q, k, v), dbias=True)
    with pytest.raises(ValueError, match="dbias must be bfloat16, like bias"):
        onepass.attention_backward(
            q, q, k, v, *attend(q, k, v), bias=q[0, :, 0, 0], dbias=torch.empty(70)
        )


def test_the_documented_examples(device):
    portable, *needing_cuda = documented_examples("masks.md")
    scope = {}
    with torch.device(device):
        for example in (portable, *needing_cuda) if device == "cuda" else (portable,):
            exec(example, scope)
    assert scope["out"].isfinite().all()
    assert scope["bias"].grad.any()
