"""The back end under vLLM's own layers, cache allocator and metadata builders, on the CPU."""

import re

import pytest
import torch
from vllm.config import (
    AttentionConfig,
    CacheConfig,
    DeviceConfig,
    VllmConfig,
    set_current_vllm_config,
)
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.plugins import load_general_plugins
from vllm.utils.torch_utils import set_default_torch_dtype
from vllm.v1.attention.backend import AttentionCGSupport
from vllm.v1.attention.selector import AttentionSelectorConfig
from vllm.v1.core.kv_cache_planning import get_kv_cache_config_from_groups, get_kv_cache_groups
from vllm.v1.worker.gpu import attn_utils

import onepass
from support import ROOT
from vllm_traffic import DIM, HEADS, KV_HEADS, PAGE, PAGES, SCALE, Traffic, layer_options

load_general_plugins()


@pytest.fixture(scope="module")
def backend():
    """The class that the documented option names."""
    (name,) = set(re.findall(r"--attention-backend (\w+)", (ROOT / "docs/vllm.md").read_text()))
    return AttentionConfig(backend=name).backend.get_class()


class Runner:
    """What vLLM's model runner does, less its scheduler."""

    def __init__(self, backend, traffic, layout="LBNHC"):
        self.traffic, device = traffic, torch.device(traffic.device)
        cache_config = CacheConfig(
            block_size=PAGE, cache_dtype="fp8" if traffic.float8 else "bfloat16"
        )
        cache_config.kv_cache_layout = layout
        config = VllmConfig(cache_config=cache_config, device_config=DeviceConfig("cpu"))
        self.config = config
        self.options = layer_options(device)
        with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), device:
            self.layers = [
                self._layer(f"layers.{index}.attn", backend, **options)
                for index, options in enumerate(self.options)
            ]
            groups = get_kv_cache_groups(config, attn_utils.get_kv_cache_layer_configs(config))
            self.caches = get_kv_cache_config_from_groups(config, groups, PAGES)
            self.groups, self.graphs, pages = attn_utils.init_attn_backend(
                self.caches, config, device
            )
            layers = config.compilation_config.static_forward_context
            attn_utils.init_kv_cache(layers, self.caches, device, pages, config)

    def _layer(self, name, backend, sliding_window=None, **options):
        layer = Attention(
            HEADS, DIM, SCALE, KV_HEADS, cache_config=self.config.cache_config, prefix=name,
            per_layer_sliding_window=sliding_window, attn_backend=backend, **options,
        )  # fmt: skip
        layer._k_scale, layer._v_scale = self.traffic.scales("k"), self.traffic.scales("v")
        layer._q_scale = self.traffic.scales("q")
        return layer

    @torch.inference_mode()
    def run(self, batch, causal=True):
        t, count = self.traffic, batch.requests
        slots = [t.slot_mapping[: batch.tokens]]
        bounds = t.query_start_loc[: count + 1]
        metadata = attn_utils.build_attn_metadata(
            self.groups, count, batch.tokens, bounds, bounds.cpu(), batch.longest_query,
            t.seq_lens, int(t.seq_lens.max()), [t.block_table[:count]], slots, self.caches,
            causal=causal,
        )  # fmt: skip
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.caches)
        q, k, v = (x[: batch.tokens].flatten(1) for x in (t.q, t.k, t.v))
        with set_forward_context(metadata, self.config, slot_mapping=by_layer):
            return [layer(q, k, v) for layer in self.layers]


@pytest.mark.parametrize(("float8", "layout"), [(False, "LBNHC"), (True, "BLHNC")])
def test_steps(backend, float8, layout):
    traffic = Traffic("cpu", float8)
    runner = Runner(backend, traffic, layout)
    assert runner.graphs.min_cg_support == AttentionCGSupport.ALWAYS
    for batch in traffic.steps():
        for out, options in zip(runner.run(batch), runner.options, strict=True):
            traffic.assert_right(out, **options)
    with pytest.raises(NotImplementedError, match="causal"):
        runner.run(batch, causal=torch.ones(batch.requests, dtype=torch.int32))


def test_warming_covers_each_kind_of_layer(backend, monkeypatch):
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    runner = Runner(backend, Traffic("cpu", float8=True))
    warmed = []
    monkeypatch.setattr(onepass, "warm", lambda architecture, kinds: warmed.extend(kinds))
    monkeypatch.setattr("onepass.vllm._backend._architecture", lambda device: "sm_90a")
    for (group,) in runner.groups:
        group.create_metadata_builders(runner.config, torch.device("cuda:0"))
    assert sorted((kind.softcap, kind.alibi) for kind in warmed) == [(0, 0), (0, 0), (1, 1)]
    assert all(kind.paged and kind.float8_queries and kind.batch_invariant for kind in warmed)


def test_what_vllm_may_ask_for(backend):
    def objections(**wishes):
        usual = {"head_size": 128, "dtype": torch.bfloat16, "kv_cache_dtype": "auto"}
        asked = AttentionSelectorConfig(block_size=16, **usual | wishes)._asdict()
        return backend.validate_configuration(device_capability=DeviceCapability(9, 0), **asked)

    assert not objections(
        kv_cache_dtype="fp8", has_sink=True, has_sliding_window=True, use_batch_invariant=True,
        use_per_head_quant_scales=True, use_non_causal=True, attn_type="encoder_only",
    )  # fmt: skip
    for wish in ("use_mla", "use_mm_prefix", "use_dcp", "use_pcp", "use_rswa", "use_sparse"):
        assert objections(**{wish: True})
    assert objections(kv_cache_dtype="fp8_e5m2")
    assert objections(head_size=576)
