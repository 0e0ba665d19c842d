"""Streams, threads, graphs, sizes and processes on a GPU."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from itertools import product

import pytest
import torch

import onepass
from onepass._adapters import for_torch
from support import (
    PagedBatch,
    assert_accurate,
    check_call,
    integers,
    output_of,
    qkv,
    start_python,
    starts,
)

pytestmark = pytest.mark.cuda


def capture(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = call()
    return graph, result


@pytest.mark.parametrize("use_exchange", [True, False])
def test_runs_in_order_on_a_side_stream(use_exchange, monkeypatch):
    monkeypatch.setattr(for_torch, "FRAMEWORK", for_torch.describe_torch(use_exchange))
    q, k, v = qkv("cuda")
    expected, late = onepass.attention(q, k, v), torch.zeros_like(v)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # On any other stream the call would read the zeros.
        late.copy_(v)
        out = onepass.attention(q, k, late)
    torch.cuda.synchronize()
    assert torch.equal(out, expected)


@pytest.mark.parametrize("margin", [1, 16, 125])
def test_a_margin_keeps_both_passes_right(margin):
    batch = PagedBatch("cuda", [1, 1, 300, 3], [5000, 700, 2100, 900], shared=512)
    plan = batch.plan(sm_margin=margin)
    for options in ({}, {"plan": plan}, {"plan": batch.plan()}):
        batch.assert_accurate(batch.attention(sm_margin=margin, **options))
    batch.assert_accurate(batch.attention(plan=plan))

    inputs = [x.requires_grad_() for x in qkv("cuda", (3, 1100), heads=(16, 4))]
    out, whole = (onepass.attention(*inputs, causal=True, sm_margin=n) for n in (margin, 0))
    assert_accurate(out, *inputs, causal=True)
    dout = torch.randn_like(out)
    gradients, expected = (torch.autograd.grad(x, inputs, dout) for x in (out, whole))
    torch.testing.assert_close(gradients, expected, rtol=1.6e-2, atol=1.6e-2)


def test_runs_on_the_tensors_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("it needs two GPUs")
    for device in ("cuda:0", "cuda:1"):
        inputs = qkv(device)
        assert_accurate(onepass.attention(*inputs), *inputs)
        assert torch.cuda.current_device() == 0


def test_many_threads_on_many_streams():
    problems = [qkv("cuda", (4, 500 + 130 * index), heads=(16, 4)) for index in range(8)]
    expected = [onepass.attention(*inputs, causal=True) for inputs in problems]
    torch.cuda.synchronize()

    def repeats(inputs, wanted):
        with torch.cuda.stream(torch.cuda.Stream()):
            outs = [onepass.attention(*inputs, causal=True) for _ in range(20)]
            return all(torch.equal(out, wanted) for out in outs)

    with ThreadPoolExecutor(len(problems)) as pool:
        assert all(pool.map(repeats, problems, expected))


def test_a_kernels_very_first_call_can_be_captured(tmp_path):
    code = """
import torch, onepass, support
inputs = support.qkv("cuda", (4, 1000), heads=(16, 4))
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    out = onepass.attention(*inputs, causal=True)
for _ in range(3):
    out.fill_(torch.nan)
    graph.replay()
    support.assert_accurate(out, *inputs, causal=True)
print("accurate")
"""
    assert output_of(start_python(code, ONEPASS_CACHE_DIR=str(tmp_path))) == "accurate"


@pytest.mark.parametrize("dim", [64, 59], ids=["in place", "through a workspace"])
def test_a_replay_reads_lengths_that_changed_in_place(dim):
    inputs = qkv("cuda", (900,), dims=(dim, dim))
    bounds, used = starts([300, 300, 300], "cuda"), torch.tensor([16, 16, 16], device="cuda")
    options = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds, "seqused_k": used, "causal": True}
    graph, result = capture(lambda: onepass.attention(*inputs, return_lse=True, **options))
    for lengths in ([1, 850, 20], [0, 0, 900], [129, 0, 3]):
        bounds.copy_(starts(lengths, "cuda"))
        used.copy_(torch.tensor(lengths))
        graph.replay()
        assert_accurate(result, *inputs, **options)


def test_two_graphs_replay_at_once():
    problems = [qkv("cuda", (8, tokens), heads=(16, 4)) for tokens in (1500, 1100)]
    expected = [onepass.attention(*inputs, causal=True) for inputs in problems]
    graphs = [capture(lambda x=inputs: onepass.attention(*x, causal=True)) for inputs in problems]
    streams = [torch.cuda.Stream() for _ in graphs]
    mismatches = torch.zeros(2, dtype=torch.int64, device="cuda")
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # Both queues fill, so that the replays overlap.
    for _ in range(20):
        for index, (graph, out) in enumerate(graphs):
            with torch.cuda.stream(streams[index]):
                out.fill_(torch.nan)
                graph.replay()
                mismatches[index] += (out != expected[index]).sum()
    torch.cuda.synchronize()
    assert mismatches.tolist() == [0, 0]


def test_one_graph_of_plan_and_attention_serves_every_step():
    steps = [
        PagedBatch("cuda", [1, 1, 1, 1], [16, 16, 16, 16]),
        PagedBatch("cuda", [1, 1, 1, 1], [30000, 16, 5, 700]),
        PagedBatch("cuda", [1, 2, 1, 1], [2100, 3000, 2049, 2500], shared=2048),
        PagedBatch("cuda", [1, 290, 0, 9], [9000, 400, 0, 9]),
        PagedBatch("cuda", [1, 1, 1, 1], [17, 1, 16, 33]),
    ]
    held = PagedBatch("cuda", [75] * 4, [30000, 1000, 1000, 1000])

    def load(step):
        pairs = [(held.q, step.q), (held.k, step.k), (held.v, step.v)]
        names = ["cu_seqlens_q", "seqused_k", "page_table"]
        for kept, new in pairs + [(held.options[name], step.options[name]) for name in names]:
            kept[tuple(map(slice, new.shape))] = new

    load(steps[0])
    graph, out = capture(lambda: held.attention(plan=held.plan()))
    for step in steps:
        load(step)
        out.fill_(torch.nan)
        graph.replay()
        step.assert_accurate(out[: len(step.q)])
        assert not out[len(step.q) :].any()


def test_two_streams_run_mixed_batches_at_once():
    batches = [
        PagedBatch("cuda", [1] * 6 + [prompt], [3000 + prompt] * 7, shared=1024)
        for prompt in (300, 500)
    ]
    expected = [batch.attention(plan=batch.plan()) for batch in batches]
    streams = [torch.cuda.Stream() for _ in batches]
    torch.cuda.synchronize()
    for stream in streams:
        with torch.cuda.stream(stream):
            torch.cuda._sleep(50_000_000)  # Both queues fill, so that the calls overlap.
    outs = [[], []]
    for _ in range(20):
        for batch, stream, results in zip(batches, streams, outs, strict=True):
            with torch.cuda.stream(stream):
                results.append(batch.attention(plan=batch.plan()))
    torch.cuda.synchronize()
    for batch, wanted, results in zip(batches, expected, outs, strict=True):
        batch.assert_accurate(wanted)
        assert all(torch.equal(out, wanted) for out in results)


@contextlib.contextmanager
def lone_mapping(size=2**21):
    """bfloat16 memory with nothing mapped on either side, so that any stray access faults."""
    driver = pytest.importorskip("cuda.bindings.driver", reason="PyTorch's CUDA wheels bring it")

    def checked(result):
        assert result[0] == driver.CUresult.CUDA_SUCCESS, result
        return result[-1]

    torch.zeros(1, device="cuda")  # It makes the context current.
    kind, access = driver.CUmemAllocationProp(), driver.CUmemAccessDesc()
    kind.type = driver.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
    kind.location.type = driver.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
    kind.location.id = torch.cuda.current_device()
    access.location = kind.location
    access.flags = driver.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
    reserved = int(checked(driver.cuMemAddressReserve(64 * size, 0, 0, 0)))
    start, memory = reserved + 32 * size, checked(driver.cuMemCreate(size, kind, 0))
    checked(driver.cuMemMap(start, size, 0, memory, 0))
    checked(driver.cuMemSetAccess(start, size, [access], 1))

    class Mapping:
        @property
        def __cuda_array_interface__(self):
            return {"shape": (size // 2,), "typestr": "<i2", "data": (start, False), "version": 2}

    yield torch.as_tensor(Mapping(), device="cuda").view(torch.bfloat16)
    torch.cuda.synchronize()
    checked(driver.cuMemUnmap(start, size))
    checked(driver.cuMemRelease(memory))
    checked(driver.cuMemAddressFree(reserved, 64 * size))


def test_keys_at_the_very_edges_of_a_mapping():
    with lone_mapping() as memory:
        memory.normal_()
        for length, queries in product([0, 5, 200], [192, 1]):
            rows = length or 200  # With no rows at all, K and V would have no place.
            start, end = memory[: rows * 256], memory[-rows * 256 :]
            q, used = qkv("cuda", (1, queries), heads=(4, 4))[0], integers([length], "cuda")
            for edges in ((start, end), (end, start)):
                k, v = (x.view(1, rows, 4, 64) for x in edges)
                check_call(q, k, v, seqused_k=used)
                check_call(q, k[0], v[0], cu_seqlens_k=integers([rows - length, rows], "cuda"))
                pages = (x.view(-1, 5, 4, 64) for x in edges)
                table = integers([range(rows // 5)], "cuda")
                out = onepass.attention(q, *pages, page_table=table, seqused_k=used)
                assert_accurate(out, q, k, v, seqused_k=used)


def test_cache_rows_past_2_to_the_31_elements():
    q, k, v = qkv("cuda", (4, 1), (5, 32), heads=(8, 2), dims=(128, 128))
    buffer = k.new_empty(2**32 + 2**16)
    k_cache, v_cache = (
        buffer.as_strided(k.shape, (2**30, *k.stride()[1:]), at) for at in (0, 2**15)
    )
    k_cache.copy_(k)
    v_cache.copy_(v)
    entries, used = integers([1, 2, 3, 4], "cuda"), integers([32, 9, 20, 31], "cuda")
    for layout in ({"batch_indices": entries}, {"page_table": entries[:, None]}):
        out = onepass.attention(q, k_cache, v_cache, seqused_k=used, **layout)
        assert_accurate(out, q, k[1:], v[1:], seqused_k=used)


def test_offsets_past_2_to_the_31_elements():
    inputs = qkv("cuda", (3, 200), heads=(4, 4))
    buffer = inputs[0].new_empty(2**31 + 2**22)
    shape, strides = inputs[0].shape, (2**30 + 2**10, *inputs[0].stride()[1:])
    q, k, v, out = (buffer.as_strided(shape, strides, index * 2**18) for index in range(4))
    for view, values in zip((q, k, v), inputs, strict=True):
        view.copy_(values)
    onepass.attention(q, k, v, causal=True, out=out)
    assert_accurate(out, *inputs, causal=True)


@pytest.mark.parametrize(("batch", "tokens", "packed"), [(65536, 4, False), (80000, 16, True)])
def test_more_sequences_than_a_grid_has_rows(batch, tokens, packed):
    # Seven distinct sequences repeat, so every row is compared though the reference is small.
    distinct = qkv("cuda", (7, tokens), heads=(2, 1))
    order = torch.arange(batch, device="cuda") % 7
    inputs, options = [x[order] for x in distinct], {}
    if packed:
        inputs = [x.flatten(0, 1) for x in inputs]
        options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], starts([tokens] * batch, "cuda"))
    out = onepass.attention(*inputs, causal=True, **options).view(batch, tokens, 2, 64)
    assert_accurate(out[:7], *distinct, causal=True)
    assert torch.equal(out, out[order])


@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k", "seqused_q", "seqused_k"])
def test_garbage_lengths_stay_inside_the_tensors(name):
    def guarded(x):
        buffer = x.new_full((3, *x.shape), torch.nan)
        buffer[1] = x
        return buffer

    q, k, v = (guarded(x)[1] for x in qkv("cuda", (300,)))
    out = guarded(torch.zeros_like(q))
    options = dict.fromkeys(["cu_seqlens_q", "cu_seqlens_k"], starts([100] * 3, "cuda"))
    for garbage in (
        [2**31 - 1, -(2**31), 2**31 - 1, 5],
        [-7, 500, 100, 301],
        [300, 200, 100, 0],
        [2**62, -(2**62), 2**32 + 5, 2**40],
    ):
        lengths = torch.tensor(garbage[: 4 if name.startswith("cu") else 3], device="cuda")
        onepass.attention(q, k, v, causal=True, out=out[1], **{**options, name: lengths})
        assert out[1].isfinite().all()
        assert out[::2].isnan().all()


@pytest.mark.parametrize("name", ["page_table", "seqused_k", "plan"])
def test_garbage_pages_and_plans_stay_inside_the_tensors(name):
    batch = PagedBatch("cuda", [1, 100, 1], [1100, 1200, 1300], shared=1024)
    guarded = batch.k.new_full((2, 3, *batch.k.shape), torch.nan)
    batch.k, batch.v = guarded[:, 1].normal_()
    out = batch.q.new_full((3, *batch.q.shape), torch.nan)
    arguments = batch.options | {"plan": batch.plan()}
    for bound in (300, 2**31 - 1):
        garbage = torch.randint_like(arguments[name], -bound, bound)
        batch.attention(**arguments | {name: garbage}, out=out[1])
        assert out[::2].isnan().all()
        # A spoilt plan may merge partial results that nothing wrote.
        assert name == "plan" or out[1].isfinite().all()


def test_allocates_only_its_outputs():
    inputs = qkv("cuda", (1, 16384))
    onepass.attention(*inputs)
    before = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    out, lse = onepass.attention(*inputs, causal=True, return_lse=True)
    after = torch.cuda.memory_stats()["requested_bytes.all.allocated"]
    assert after - before == out.nbytes + lse.nbytes


def test_float32_is_refused_by_name():
    with pytest.raises(NotImplementedError, match="float32"):
        onepass.attention(*qkv("cuda", dtype=torch.float32))


@pytest.mark.parametrize("name", ["k", "seqused_k"])
def test_mixed_devices_are_refused(name):
    arguments = dict(zip("qkv", qkv("cuda"), strict=True))
    arguments["seqused_k"] = torch.tensor([3, 4], device="cuda")
    arguments[name] = arguments[name].cpu()
    with pytest.raises(ValueError, match=f"{name} is on cpu but q is on cuda:0"):
        onepass.attention(**arguments)


@pytest.mark.parametrize("writable", [True, False], ids=["cold", "unwritable"])
def test_eight_processes_start_on_one_cache(tmp_path, writable):
    cache = tmp_path / "parent" / "cache"
    if not writable:
        cache.parent.touch()  # Nobody, not even root, can make a folder inside a file.
    # The self-test needs no PyTorch, so these processes start together and quickly.
    code = """
import onepass
(cuda,) = (backend for backend in onepass.backends() if backend.name == "cuda")
results = (onepass.check(case, cuda.devices[0]) for case in onepass.check_cases())
first = next(result for result in results if result.verdict is not onepass.Verdict.skipped)
print(first.verdict.name, first.detail)
"""
    processes = [start_python(code, ONEPASS_CACHE_DIR=str(cache)) for _ in range(8)]
    assert [output_of(process) for process in processes] == ["passed"] * 8
    assert cache.is_dir() == writable
