"""Paged, narrow, latent and interleaved caches, plans, and batch invariance."""

import ml_dtypes
import numpy as np
import pytest
import torch

import onepass
from support import (
    ROOT,
    PagedBatch,
    assert_accurate,
    integers,
    output_of,
    qkv,
    start_python,
    starts,
)

FLOAT8 = torch.float8_e4m3fn
UNTOUCHED = 7


@pytest.mark.parametrize("page", [1, 16, 48])
def test_a_mixed_batch_over_pages(device, page):
    batch = PagedBatch(device, [1, 4, 0, 150, 1], [700, 45, 20, 200, 1], page)
    for hint in (None, 150, 1, torch.tensor(150, device=device)):
        batch.assert_accurate(batch.attention(max_seqlen_q=hint))


@pytest.mark.parametrize("tail", [[], [-1, -1], [0, 2**31 - 1]], ids=str)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_unused_page_table_entries_are_never_followed(device, tail, dtype):
    batch = PagedBatch(device, [1], [17])
    table = torch.tensor([batch.options["page_table"][0].tolist() + tail], dtype=dtype)
    batch.assert_accurate(batch.attention(page_table=table.to(device)))


def test_batch_indices_and_left_padding(device):
    q, k, v = qkv(device, (2, 3), (4, 90), dims=(128, 128))
    entries, padding, used = (integers(each, device) for each in ([3, 1], [20, 0], [80, 33]))
    out = onepass.attention(
        q, k, v, causal=True, batch_indices=entries, left_padding=padding, seqused_k=used
    )
    assert_accurate(out[:1], q[:1], k[3:, 20:80], v[3:, 20:80], causal=True)
    assert_accurate(out[1:], q[1:], k[1:2, :33], v[1:2, :33], causal=True)


@pytest.mark.parametrize("kind", ["float8", "int8", "int4"])
def test_narrow_caches(device, kind):
    batch = PagedBatch(device, [1, 2], [300, 45]).narrow(kind)
    out = batch.attention(max_seqlen_q=2)
    assert (out.shape, out.dtype) == (batch.q.shape, torch.bfloat16)
    batch.assert_accurate(out)


def test_float8_queries_give_bfloat16_unless_out_says_otherwise():
    batch = PagedBatch("cpu", [1, 2], [300, 45]).narrow("float8")
    stored = (batch.q * 4).to(FLOAT8)
    batch.q = stored.double() / 4
    options = batch.options | {"q_descale": torch.tensor(0.25).expand(2, 2)}
    for out, dtype in ((None, torch.bfloat16), (batch.q.half(), torch.float16)):
        result = onepass.attention(stored, batch.k, batch.v, **options, out=out)
        assert result.dtype == dtype
        batch.assert_accurate(result)


def test_latent_attention_over_slices_of_one_cache(device):
    batch = PagedBatch(device, [1, 1], [300, 45], page=64, heads=(16, 1), dims=(64, 512))
    batch.v, batch.k = torch.cat([batch.v, batch.k], -1).split([512, 64], -1)
    batch.options["qv"] = batch.q.new_empty(2, 16, 512).normal_()
    batch.assert_accurate(batch.attention(max_seqlen_q=1))


def test_interleaved_ranks_add_up_to_the_whole(device):
    q, k, v = qkv(device, (2, 5), (2, 101), dims=(128, 128))
    total, ranks = integers([101, 7], device), 3
    outs, lses = zip(*(
        onepass.attention(
            q, k[:, rank::ranks], v[:, rank::ranks], causal=True, return_lse=True,
            seqused_k=(total - rank + ranks - 1) // ranks,
            cp_world_size=ranks, cp_rank=rank, total_seqused_k=total,
        )
        for rank in range(ranks)
    ), strict=True)  # fmt: skip
    shares = torch.stack(lses).softmax(0).transpose(-1, -2)[..., None]
    out = (torch.stack(outs) * shares).sum(0).to(q.dtype)
    assert_accurate((out, torch.stack(lses).logsumexp(0)), q, k, v, causal=True, seqused_k=total)


def test_a_plan_with_shared_prefixes_may_be_made_again_in_place(device):
    sharing = PagedBatch(device, [1, 3, 1, 40], [1100, 1030, 1500, 1200], shared=1024)
    plan = sharing.plan()
    assert (plan.dtype, plan.device) == (torch.int32, sharing.q.device)
    sharing.assert_accurate(sharing.attention(plan=plan))
    apart = PagedBatch(device, [1] * 4, [1100] * 4)
    assert apart.plan(out=plan) is plan
    apart.assert_accurate(apart.attention(plan=plan))


def test_a_plan_needs_no_pages_and_no_queries(device):
    q, k, v = qkv(device, (3, 1), (3, 2000), (8, 2), (128, 128))
    used = integers([2000, 3, 700], device)
    plan = onepass.plan(q.new_empty(()).expand_as(q), k, v, seqused_k=used)
    planned = onepass.attention(q, k, v, seqused_k=used, plan=plan)
    assert torch.equal(planned, onepass.attention(q, k, v, seqused_k=used))


def test_invariant_rows_ignore_their_batch_mates(device):
    batch = PagedBatch(device, [1, 10], [19802, 10], heads=(14, 2))

    def first_row(queries):
        keys, count = [19802, *queries[1:]], len(queries)
        out = onepass.attention(
            batch.q[: sum(queries)], batch.k, batch.v, causal=True, batch_invariant=True,
            cu_seqlens_q=starts(queries, device), seqused_k=integers(keys, device),
            page_table=batch.options["page_table"][:count], max_seqlen_q=max(queries),
        )  # fmt: skip
        return out[0]

    together = batch.attention(batch_invariant=True, plan=batch.plan())
    batch.assert_accurate(together)
    assert [torch.equal(first_row(each), together[0]) for each in ([1], [1, 9], [1, 10])] == [
        True
    ] * 3


def test_invariant_rows_ignore_how_their_prompt_was_cut(device):
    batch = PagedBatch(device, [400], [400], heads=(14, 2))
    pieces = [
        onepass.attention(
            batch.q[None, begin:end], batch.k, batch.v, causal=True, batch_invariant=True,
            page_table=batch.options["page_table"], seqused_k=integers([end], device),
        )[0]
        for begin, end in ((0, 131), (131, 132), (132, 399), (399, 400))
    ]  # fmt: skip
    assert torch.equal(torch.cat(pieces), batch.attention(batch_invariant=True))


@pytest.mark.parametrize("kind", ["float8", "int8", "int4"])
def test_numpy_gives_pytorchs_bits(kind):
    def as_numpy(value):
        foreign = {torch.bfloat16: ml_dtypes.bfloat16, FLOAT8: ml_dtypes.float8_e4m3fn}
        if not isinstance(value, torch.Tensor):
            return value
        if value.dtype in foreign:
            return value.view(torch.uint8).numpy().view(foreign[value.dtype])
        return value.numpy()

    batch = PagedBatch("cpu", [1, 1], [600, 530], shared=512).narrow(kind)
    if kind == "float8":
        batch.q = batch.q.to(FLOAT8)
    options = {name: as_numpy(value) for name, value in batch.options.items()}
    q, k, v = map(as_numpy, (batch.q, batch.k, batch.v))
    out = onepass.attention(q, k, v, **options, plan=onepass.plan(q, k, v, **options))
    np.testing.assert_array_equal(out, as_numpy(batch.attention(plan=batch.plan())), strict=True)


# Each fault: the exception, what its message must say, and the change that causes it.
FAULTS = [
    (TypeError, "page_table must be a torch.Tensor.*list", "page_table", lambda x: x.tolist()),
    (TypeError, "k has type torch.float8_e5m2", "k", lambda x: x.view(torch.float8_e5m2)),
    (TypeError, "cp_world_size must be an integer", "cp_world_size", lambda x: 2.0),
    (TypeError, "batch_invariant must be True or False", "batch_invariant", lambda x: "yes"),
    (TypeError, "max_seqlen_q must be an integer", "max_seqlen_q", lambda x: "1"),
    (ValueError, "max_seqlen_q .* must not be negative", "max_seqlen_q", lambda x: -1),
    (ValueError, "page_table", "page_table", lambda x: x.float()),
    (ValueError, "page_table", "page_table", lambda x: x[:1]),
    (ValueError, "page_table", "page_table", lambda x: x[0]),
    (ValueError, "seqused_k", "seqused_k", lambda x: None),
    (ValueError, "k_scale is needed", "k_scale", lambda x: None),
    (ValueError, "v_scale must have shape", "v_scale", lambda x: x[:, :8]),
    (ValueError, "k_scale.*float32", "k_scale", lambda x: x.half()),
    (ValueError, "k and v must have one dtype", "v", lambda x: x.view(torch.uint8)),
    (ValueError, "float8 queries need a float8 cache", "q", lambda x: x.to(FLOAT8)),
    (ValueError, "total_seqused_k is needed", "cp_world_size", lambda x: 2),
    (ValueError, "rank", "cp_rank", lambda x: 1),
    (ValueError, "qv must have shape", "qv", lambda x: x[..., :64]),
    (ValueError, "plan must have shape", "plan", lambda x: x[1:]),
    (ValueError, "plan.*int32", "plan", lambda x: x.long()),
    (NotImplementedError, "qv requires grad", "qv", lambda x: x.requires_grad_()),
]


@pytest.mark.parametrize(("kind", "message", "name", "spoil"), FAULTS, ids=[f[1] for f in FAULTS])
def test_bad_input_is_named_and_nothing_is_written(kind, message, name, spoil):
    batch = PagedBatch("cpu", [1, 2], [40, 20]).narrow("int8")
    out = torch.full_like(batch.q, UNTOUCHED)
    arguments = {"q": batch.q, "k": batch.k, "v": batch.v, "qv": batch.q.clone(), "out": out}
    arguments |= batch.options | {"plan": batch.plan()}
    arguments[name] = spoil(arguments.get(name))
    with pytest.raises(kind, match=message):
        onepass.attention(**arguments)
    assert (out == UNTOUCHED).all()


@pytest.mark.parametrize(
    ("name", "values"), [("page_table", [[0, 99]]), ("page_table", [[-1, 0]]), ("seqused_k", [33])]
)
def test_pages_and_lengths_on_the_cpu_are_checked(name, values):
    with pytest.raises(ValueError, match=name):
        PagedBatch("cpu", [1], [17]).attention(**{name: integers(values, "cpu")})


@pytest.mark.parametrize(
    ("kind", "message", "change"),
    [
        (TypeError, "q must be a numpy.ndarray or", {"q": [[0]]}),
        (TypeError, "seqused_k must be a torch.Tensor", {"seqused_k": 16}),
        (TypeError, "unexpected keyword argument 'page_size'", {"page_size": 16}),
        (ValueError, r"q must be \(tokens, heads, dim\)", {"q": torch.tensor(1).bfloat16()}),
        (ValueError, "cu_seqlens_q must have batch", {"cu_seqlens_q": integers([], "cpu")}),
        (ValueError, "seqused_k", {"seqused_k": torch.tensor(16)}),
        (ValueError, "plan must have shape", {"out": integers([0], "cpu")}),
    ],
)
def test_a_plan_refuses(kind, message, change):
    batch = PagedBatch("cpu", [1], [16])
    with pytest.raises(kind, match=message):
        onepass.plan(**{"q": batch.q, "k": batch.k, "v": batch.v} | batch.options | change)


def test_the_example_runs():
    code = (ROOT / "examples" / "serving.py").read_text()
    assert output_of(start_python(code, CUDA_VISIBLE_DEVICES="")).endswith(
        "matches plain attention"
    )
