"""vLLM's pattern of calls without vLLM, and then vllm_cases.py, which has vLLM's own classes."""

from importlib.util import find_spec
from types import SimpleNamespace

import pytest
import torch

import onepass
import onepass.vllm
from onepass.vllm._layer import Layer, Step
from support import assert_accurate, output_of, pass_in_new_process, qkv, start_python, starts
from vllm_traffic import (
    DIM,
    HEADS,
    KV_HEADS,
    PAGE,
    PAGES,
    REQUESTS,
    SCALE,
    TOKENS,
    Batch,
    Traffic,
    layer_options,
)

PADDED = Batch(REQUESTS, TOKENS, TOKENS // REQUESTS)


class Model:
    def __init__(self, traffic, token_major=True, batch_invariant=False):
        self.traffic, self.options = traffic, layer_options(traffic.device)
        cache_dtype = "fp8" if traffic.float8 else "auto"
        with torch.device(traffic.device):
            self.layers = [
                Layer(HEADS, DIM, SCALE, KV_HEADS, kv_cache_dtype=cache_dtype, **options)
                for options in self.options
            ]
            # All ones are NaN in either type. The layers' pages alternate in one allocation.
            axes = (PAGE, KV_HEADS) if token_major else (KV_HEADS, PAGE)
            dtype = torch.uint8 if traffic.float8 else torch.bfloat16
            shape = (PAGES, len(self.layers), *axes, 2 * DIM * dtype.itemsize)
            memory = torch.full(shape, 255, dtype=torch.uint8).view(dtype)
        self.caches = (memory.transpose(2, 3) if token_major else memory).unbind(1)
        self.module = SimpleNamespace(**{f"_{name}_scale": traffic.scales(name) for name in "qkv"})
        self.q = traffic.q.to(torch.float8_e4m3fn) if traffic.float8 else traffic.q
        self.outs = [torch.empty_like(traffic.q) for _ in self.layers]
        for layer in self.layers:
            layer.batch_invariant = batch_invariant

    def steps(self):
        for batch in self.traffic.steps():
            if self.traffic.float8:
                self.q.copy_(self.traffic.rounded("q", self.traffic.q)[0])
            yield batch

    def step_of(self, batch):
        t, count = self.traffic, batch.requests
        return Step(
            t.query_start_loc[: count + 1], t.seq_lens[:count], t.block_table[:count],
            t.slot_mapping[: batch.tokens], batch.tokens, batch.longest_query,
        )  # fmt: skip

    @torch.inference_mode()
    def run(self, step):
        k, v = self.traffic.k, self.traffic.v
        for layer, cache, out in zip(self.layers, self.caches, self.outs, strict=True):
            layer.do_kv_cache_update(self.module, k, v, cache, step.slot_mapping)
            layer.forward(self.module, self.q, k, v, cache, step, out)

    def assert_right(self, batch):
        for out, options in zip(self.outs, self.options, strict=True):
            self.traffic.assert_right(out, **options)
            assert not out[batch.tokens :].any()


@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("token_major", [False, True])
def test_eager_steps(device, float8, token_major):
    model = Model(Traffic(device, float8), token_major)
    for batch in model.steps():
        model.run(model.step_of(batch))
        model.assert_right(batch)


@pytest.mark.cuda
@pytest.mark.parametrize("float8", [False, True])
@pytest.mark.parametrize("longest_query", [1, PADDED.longest_query])
def test_one_graph_serves_every_step(float8, longest_query):
    model = Model(Traffic("cuda", float8))
    step = model.step_of(Batch(REQUESTS, TOKENS, longest_query))
    model.run(step)  # As vLLM warms up, with the metadata that it then captures.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model.run(step)
    for batch in model.steps():
        graph.replay()
        model.assert_right(batch)


@pytest.mark.cuda
def test_nothing_compiles_after_warming(tmp_path):
    process = start_python(
        f"""
import os, torch, onepass
from test_vllm import Model, Traffic
(cuda,) = (backend for backend in onepass.backends() if backend.name == "cuda")
models = [Model(Traffic("cuda", float8)) for float8 in (False, True)]
kinds = [layer.kind(torch.bfloat16, {DIM}) for model in models for layer in model.layers]
onepass.warm(cuda.devices[0].architecture, kinds)
warmed = set(os.listdir({str(tmp_path)!r}))
for model in models:
    for batch in model.steps():
        model.run(model.step_of(batch))
print(len(set(os.listdir({str(tmp_path)!r})) - warmed))
""",
        ONEPASS_CACHE_DIR=str(tmp_path),
    )
    assert output_of(process) == "0"


def test_a_pass_makes_one_plan_for_each_window(monkeypatch):
    windows, plan = [], onepass.plan

    def recording(*tensors, **options):
        windows.append(options["window"])
        return plan(*tensors, **options)

    monkeypatch.setattr(onepass, "plan", recording)
    model = Model(Traffic("cpu", float8=False))
    step = model.step_of(PADDED)
    model.run(step)
    model.run(step)
    assert windows == [None, (99, 99)] * 2


@pytest.mark.parametrize("float8", [False, True])
def test_batch_invariance(device, float8):
    model = Model(Traffic(device, float8), batch_invariant=True)
    for batch in model.steps():
        model.run(model.step_of(PADDED))
        model.assert_right(batch)
        first = int(model.traffic.query_start_loc[1])
        together = [out[:first].clone() for out in model.outs]
        model.run(model.step_of(Batch(1, first, first)))
        assert all(map(torch.equal, together, (out[:first] for out in model.outs)))


def test_an_encoder_and_a_profiling_run(device):
    q, k, v = qkv(device, (50,))
    layer = Layer(4, 64, SCALE, 2, sliding_window=8, kv_cache_dtype="fp8", attn_type="encoder_only")
    bounds, nothing, out = starts([20, 30], device), q.new_empty(0), torch.ones_like(q)
    assert not layer.forward(None, q, k, v, nothing, None, out).any()
    layer.do_kv_cache_update(None, k, v, nothing, nothing)
    layer.forward(None, q, k, v, nothing, Step(bounds, nothing, nothing, nothing, 50, 30), out)
    lengths = {"cu_seqlens_q": bounds, "cu_seqlens_k": bounds}
    assert_accurate(out, q, k, v, scale=SCALE, window=(7, 7), **lengths)
    with pytest.raises(NotImplementedError, match="output_scale"):
        layer.forward(None, q, k, v, nothing, None, out, output_scale=nothing)


def test_another_release_of_vllm_still_starts(monkeypatch, caplog):
    monkeypatch.setattr(onepass.vllm, "version", lambda name: "0.11.0")
    onepass.vllm.register()
    assert "not 0.11.0" in caplog.text


@pytest.mark.skipif(not find_spec("vllm"), reason="vLLM is not installed")
def test_with_vllms_classes():
    """Importing vLLM changes the environment and PyTorch's settings."""
    pass_in_new_process("vllm_cases.py", TORCHDYNAMO_DISABLE="1")
