"""`onepass.append`."""

import pytest
import torch

import onepass
from cache_support import FORMATS, Caches, on, rotary_tables, turned
from support import assert_accurate, qkv, starts


def sequences_of(rows, cu_seqlens):
    return list(rows) if cu_seqlens is None else rows.tensor_split(cu_seqlens.long())[1:-1]


def expect_append(caches, k, v, cache_seqlens, q=None, **options):
    """Tells `caches` what to expect, and returns what the call should. All is on the CPU."""
    table, cu_seqlens = options.get("page_table"), options.get("cu_seqlens")
    world, rank = options.get("cp_world_size", 1), options.get("cp_rank", 0)
    entries, size = caches.arguments["k_cache"].shape[:2]
    rows, capacity = (entries, size) if table is None else (len(table), table.shape[1] * size)

    def turn(sequence, tokens, step=1):
        if "rotary_cos" not in options:
            return tokens
        cos, sin = options["rotary_cos"], options["rotary_sin"]
        first = options.get("rotary_positions", cache_seqlens)[sequence].clamp(0, len(cos))
        positions = (first + step * torch.arange(len(tokens))).clamp(max=len(cos) - 1)
        return turned(tokens, cos, sin, positions, options.get("rotary_interleaved"))

    lengths = []
    pairs = zip(sequences_of(k, cu_seqlens), sequences_of(v, cu_seqlens), strict=True)
    for sequence, (keys, values) in enumerate(pairs):
        length = int(cache_seqlens[sequence])
        row = int(options.get("batch_indices", range(len(cache_seqlens)))[sequence])
        held = len(range(rank, min(length + len(keys), capacity * world), world))
        lengths.append(held if length >= 0 else 0)
        for position, key, value in zip(
            range(length, length + len(keys)), turn(sequence, keys), values, strict=True
        ):
            place = position // world
            if length >= 0 and 0 <= row < rows and position % world == rank and place < capacity:
                entry = row if table is None else int(table[row, place // size])
                if 0 <= entry < entries:
                    caches.expect(entry, place % size, key, value, sequence)

    if q is not None:
        q = q.clone()
        bounds = options.get("cu_seqlens_q", cu_seqlens if q.ndim == 3 else None)
        for sequence, queries in enumerate(sequences_of(q, bounds)):
            queries[:] = turn(sequence, queries, 0 if options.get("rotary_fixed_queries") else 1)
    return torch.tensor(lengths, dtype=torch.int32), q


def check_append(device, caches, **arguments):
    result = onepass.append(**on(device, **arguments), **caches.arguments)
    wanted = expect_append(caches, **arguments)
    torch.testing.assert_close(result, wanted, rtol=0, atol=0, check_device=False)
    caches.check()


def new_tokens(q_rows, k_rows=None, **shapes):
    return dict(zip("qkv", qkv("cpu", q_rows, k_rows, **shapes), strict=True))


@pytest.mark.parametrize("cache_format", FORMATS)
@pytest.mark.parametrize("interleaved", [False, True])
def test_packed_tokens_into_pages(device, cache_format, interleaved):
    dtype = FORMATS[cache_format] or torch.bfloat16
    check_append(
        device,
        Caches(device, (20, 3, 2), dtype=dtype, layout="heads_first", batch=[5]),
        **new_tokens((19,)),
        **rotary_tables(12, 24),
        rotary_interleaved=interleaved,
        cu_seqlens=starts([1, 0, 12, 4, 0], "cpu") + 1,  # The first and last rows are in none.
        cache_seqlens=torch.tensor([11, 5, 0, 2, 12]),
        page_table=torch.randperm(20).view(5, 4),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "pairs", "heads", "dtype", "cache_format"),
    [
        (40, 20, (3, 1), torch.float16, "int4"),
        (59, 29, (7, 1), torch.bfloat16, "int8"),
        (72, 3, (6, 2), torch.bfloat16, "same"),
        (80, 16, (14, 2), torch.float16, "same"),
        (100, 17, (3, 3), torch.bfloat16, "float8"),
        (512, 256, (2, 1), torch.float16, "int4"),
    ],
)
def test_odd_head_sizes_and_groups(device, interleaved, dim, pairs, heads, dtype, cache_format):
    cache_dtype = FORMATS[cache_format] or dtype
    check_append(
        device,
        Caches(device, (4, 9, heads[1]), (dim, dim), cache_dtype, batch=[2]),
        **new_tokens((2, 3), heads=heads, dims=(dim, dim), dtype=dtype),
        **rotary_tables(9, pairs, dtype),
        rotary_interleaved=interleaved,
        cache_seqlens=torch.tensor([6, 1], dtype=torch.int32),
        batch_indices=torch.tensor([3, 0]),
    )


@pytest.mark.parametrize(
    "options",
    [
        {"rotary_fixed_queries": True},
        {"rotary_positions": torch.tensor([0, 15])},
        {"q": torch.randn(6, 4, 64).bfloat16(), "cu_seqlens_q": starts([1, 5], "cpu")},
        {"q": None},
    ],
    ids=lambda options: list(options)[-1],
)
def test_queries_have_their_own_count_and_positions(device, options):
    arguments = new_tokens((2, 5), (2, 2)) | rotary_tables(20, 32) | options
    check_append(device, Caches(device, (2, 9, 2)), cache_seqlens=torch.tensor([7, 3]), **arguments)


def test_float32_tables(device):
    tokens, tables = new_tokens((1, 4)), rotary_tables(4, 32, torch.float32)
    arguments = on(device, **tokens, **tables, cache_seqlens=torch.tensor([0]))
    _, q = onepass.append(**arguments, **Caches(device, (1, 4, 2)).arguments)
    wanted = turned(tokens["q"][0], *tables.values(), torch.arange(4), interleaved=False)
    torch.testing.assert_close(q[0].cpu(), wanted.bfloat16())


@pytest.mark.parametrize("rank", range(3))
def test_a_rank_stores_only_its_own_tokens(device, rank):
    check_append(
        device,
        Caches(device, (4, 4, 2)),
        **new_tokens((4, 5)),
        **rotary_tables(12, 32),
        cache_seqlens=torch.tensor([0, 1, 5, 7]),
        cp_world_size=3,
        cp_rank=rank,
    )


@pytest.mark.parametrize(("batch", "tokens"), [(0, 3), (2, 0), (300, 1)])
def test_empty_and_large_batches(device, batch, tokens):
    caches = Caches(device, (batch, 3, 1), (8, 8))
    arguments = new_tokens((batch, tokens), heads=(1, 1), dims=(8, 8))
    check_append(device, caches, **arguments, cache_seqlens=torch.arange(batch) % 3)


def test_results_are_ready_for_attention(device):
    q, k, v = qkv(device, (2, 3))
    _, k_cache, v_cache = qkv(device, (2, 40))
    tables, lengths = rotary_tables(40, 32), torch.tensor([37, 9])
    whole = [x.clone() for x in (q, k_cache, v_cache)]
    for entry, length in enumerate(lengths):
        angles = (*on(device, **tables).values(), length + torch.arange(3), False)
        whole[0][entry] = turned(q[entry], *angles)
        whole[1][entry, length : length + 3] = turned(k[entry], *angles)
        whole[2][entry, length : length + 3] = v[entry]

    arguments = on(device, cache_seqlens=lengths, **tables)
    seqused_k, q = onepass.append(k, v, k_cache, v_cache, q=q, **arguments)
    out = onepass.attention(q, k_cache, v_cache, seqused_k=seqused_k, causal=True)
    assert_accurate(out, *whole, seqused_k=lengths + 3, causal=True)


def test_offsets_beyond_32_bits(device):
    memory = torch.empty(4 * 2**30 + 2**10, dtype=torch.uint8, device=device)  # Barely touched.
    k_cache, v_cache = (
        memory.as_strided((5, 4, 1, 32), (2**30, 32, 32, 1), offset).zero_() for offset in (0, 512)
    )
    k = torch.full((4, 1, 1, 64), -8.0, device=device)
    k_scale, v_scale = torch.zeros(2, 5, 4, 1, device=device)
    arguments = {"k_cache": k_cache, "v_cache": v_cache, "k_scale": k_scale, "v_scale": v_scale}
    numbers = torch.arange(4, dtype=torch.int32, device=device)
    onepass.append(k, k, cache_seqlens=numbers, batch_indices=numbers + 1, **arguments)
    onepass.write_cache(k[0], k[0], slots=numbers[:1] + 16, **arguments)
    wanted = torch.zeros(5, 4, 1, 32, dtype=torch.uint8)
    wanted[[1, 2, 3, 4, 4], [0, 1, 2, 3, 0]] = 0x88
    assert torch.equal(k_cache.cpu(), wanted)
    assert torch.equal(v_cache.cpu(), wanted)


@pytest.mark.cuda
@pytest.mark.parametrize("cache_format", ["same", "int8"])
def test_a_gpu_drops_tokens_that_have_no_place(cache_format):
    page_table = torch.arange(16).view(8, 2)
    page_table[4:6] = torch.tensor([[-1, 9], [2**32 + 10, 16]])
    check_append(
        "cuda",
        Caches("cuda", (16, 4, 2), dtype=FORMATS[cache_format] or torch.bfloat16),
        **new_tokens((8, 3)),
        **rotary_tables(7, 32),
        cache_seqlens=torch.tensor([6, -2, 2**32, 2**62, 2, 3, 0, 0]),
        batch_indices=torch.tensor([0, 1, 2, 3, 4, 5, -1, 8]),
        page_table=page_table,
    )


@pytest.mark.cuda
def test_garbage_starts_stay_inside_the_cache():
    caches = Caches("cuda", (6, 8, 2))
    cu_seqlens = torch.tensor([5, -9, 2**31 - 1, 3, 2**40, 0, 11])
    arguments = new_tokens((20,)) | rotary_tables(4, 32) | {"cache_seqlens": torch.arange(6)}
    lengths, _ = onepass.append(
        **on("cuda", cu_seqlens=cu_seqlens, **arguments), **caches.arguments
    )
    assert ((lengths >= 0) & (lengths <= 8)).all()
    for part in caches.parts.values():
        part.wanted[:] = part.tensor
    caches.check()


@pytest.mark.cuda
def test_a_graph_follows_the_lengths():
    caches = Caches("cuda", (2, 9, 2), dtype=torch.uint8)
    arguments = new_tokens((2, 2)) | rotary_tables(9, 32) | {"cache_seqlens": torch.tensor([3, 0])}
    captured = on("cuda", **arguments)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        lengths, q = onepass.append(**captured, **caches.arguments)
        captured["cache_seqlens"].copy_(lengths)
    for _ in range(3):
        graph.replay()
        arguments["cache_seqlens"], wanted_q = expect_append(caches, **arguments)
        assert torch.equal(q.cpu(), wanted_q)
    assert lengths.tolist() == [9, 6]
    caches.check()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cache_seqlens": torch.tensor([0, 6])}, r"cache_seqlens\[1\] \(6\) .* leave room for 3"),
        ({"cache_seqlens": torch.tensor([0, -1])}, r"cache_seqlens\[1\] \(-1\)"),
        ({"cache_seqlens": torch.tensor([0])}, "cache_seqlens must have shape"),
        ({"cache_seqlens": 3}, "cache_seqlens must be a torch.Tensor"),
        ({"batch_indices": torch.tensor([0, 2])}, r"batch_indices\[1\] \(2\)"),
        ({"page_table": torch.tensor([[0], [-1]])}, r"page_table\[1, 0\] \(-1\)"),
        ({"page_table": torch.tensor([[0]])}, "page_table has a batch of 1"),
        ({"cu_seqlens": torch.tensor([0, 1, 2])}, r"k must be \(tokens, heads, dim\)"),
        (new_tokens((4,)) | {"cu_seqlens": torch.tensor([0, 3, 2])}, "must not decrease"),
        ({"rotary_sin": None}, "must come together"),
        ({"rotary_sin": torch.ones(8, 16)}, "rotary_sin must have shape"),
        (rotary_tables(8, 33), "at most half of k's head size"),
        (rotary_tables(7, 32), r"cache_seqlens\[1\] \(5\) .* 7 positions"),
        ({"rotary_positions": torch.tensor([0, -1])}, r"rotary_positions\[1\] \(-1\)"),
        ({"rotary_interleaved": "yes"}, "rotary_interleaved must be True or False"),
        ({"q": torch.ones(2, 3, 4, 32)}, "q's head size"),
        ({"q": torch.ones(1, 3, 4, 64)}, "q has a batch of 1"),
        ({"cp_rank": 1}, r"rank \(1\)"),
    ],
)
def test_bad_input_is_refused_before_any_write(change, message):
    caches = Caches("cpu", (2, 8, 2))
    good = new_tokens((2, 3)) | rotary_tables(8, 32) | {"cache_seqlens": torch.tensor([0, 5])}
    with pytest.raises((TypeError, ValueError), match=message):
        onepass.append(**good | caches.arguments | change)
    caches.check()


@pytest.mark.parametrize("tables", [{}, rotary_tables(8, 32)], ids=["plain", "rotary"])
def test_compiled_call_writes_in_place(tables):
    caches = Caches("cpu", (2, 8, 2))
    arguments = new_tokens((2, 3)) | tables | {"cache_seqlens": torch.tensor([0, 5])}
    compiled = torch.compile(onepass.append, backend="aot_eager", fullgraph=True)
    result = compiled(**arguments, **caches.arguments)
    torch.testing.assert_close(result, expect_append(caches, **arguments), rtol=0, atol=0)
    caches.check()
