"""The three classes that vLLM asks of an attention back end."""

from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import VllmConfig, get_layers_from_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.kv_cache_interface import AttentionSpec

import onepass
from onepass.vllm._layer import FLOAT8_CACHES, Layer, Step

_MAX_HEAD_SIZE = 512


class OnepassImpl(Layer, AttentionImpl):  # type: ignore[misc]
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.batch_invariant = envs.VLLM_BATCH_INVARIANT


def _architecture(device: torch.device) -> str:
    (cuda,) = (backend for backend in onepass.backends() if backend.name == "cuda")
    if cuda.unavailable:
        raise RuntimeError(cuda.unavailable)
    return cuda.devices[device.index or 0].architecture


class OnepassBuilder(AttentionMetadataBuilder):  # type: ignore[misc]
    # Every length is read on the GPU, so one graph serves any mix of prefill and decode.
    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(
        self, kv_cache_spec: AttentionSpec, layer_names: list[str], vllm_config: VllmConfig,
        device: torch.device,
    ) -> None:  # fmt: skip
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        if device.type == "cuda":  # vLLM's own warm-up does not reach every kernel.
            layers = get_layers_from_vllm_config(vllm_config, Attention, layer_names).values()
            kinds = [layer.impl.kind(layer.dtype, layer.head_size_v) for layer in layers]
            onepass.warm(_architecture(device), kinds)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata,
        fast_build: bool = False,
    ) -> Step:  # fmt: skip
        """Shared prefixes are found later, by the step's plan."""
        batch = common_attn_metadata
        if isinstance(batch.causal, torch.Tensor):
            raise NotImplementedError("causal must be the same for all requests of a batch")
        return Step(
            query_start_loc=batch.query_start_loc[: batch.num_reqs + 1],
            seq_lens=batch.seq_lens[: batch.num_reqs],
            block_table=batch.block_table_tensor[: batch.num_reqs],
            slot_mapping=batch.slot_mapping,
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=batch.max_query_len,
            causal=batch.causal,
        )

    def update_draft_decode_metadata(self, metadata: Step) -> None:
        metadata.forget_plans()  # The lengths have changed in place.


def _yes(*_: object) -> bool:
    return True


class OnepassBackend(AttentionBackend):  # type: ignore[misc]
    supported_kv_cache_dtypes: ClassVar = ["auto", "float16", "bfloat16", *FLOAT8_CACHES]
    forward_includes_kv_cache_update = False
    supports_kv_cache_update_bypass = True

    supports_attn_type = supports_non_causal = supports_sliding_window = staticmethod(_yes)
    supports_sink = supports_per_head_quant_scales = supports_batch_invariance = staticmethod(_yes)

    @staticmethod
    def get_name() -> str:
        return "CUSTOM"

    @staticmethod
    def get_impl_cls() -> type[OnepassImpl]:
        return OnepassImpl

    @staticmethod
    def get_builder_cls() -> type[OnepassBuilder]:
        return OnepassBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: object = None) -> list[MultipleOf]:
        return [MultipleOf(16)]  # Any size works, but vLLM may pick the least, which is slow.

    @classmethod
    def supports_head_size(cls, head_size: int) -> bool:
        return head_size <= _MAX_HEAD_SIZE

    @classmethod
    def supports_head_size_v(cls, head_size: int, head_size_v: int) -> bool:
        return cls.supports_head_size(head_size_v)

    @classmethod
    def supports_compute_capability(cls, capability: DeviceCapability) -> bool:
        return bool(capability.major >= 8)
