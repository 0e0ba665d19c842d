"""What a layer does in each of vLLM's steps. It imports no vLLM, but has its names and layouts."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

import onepass
from onepass import DType, LayerKind

FLOAT8_CACHES = ("fp8", "fp8_e4m3")
_WITHOUT_CACHE = ("encoder", "encoder_only")


@dataclass
class Step:
    """vLLM's attention metadata: one batch, for the layers that share a block table."""

    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor
    num_actual_tokens: int
    max_query_len: int
    causal: bool = True
    _plans: dict[object, Tensor] = field(default_factory=dict)  # By the layers' window.
    _served: set["Layer"] = field(default_factory=set)

    def forget_plans(self) -> None:
        self._plans.clear()
        self._served.clear()

    def plans_for(self, layer: "Layer") -> dict[object, Tensor]:
        """The plans made so far in this pass through the model.

        The first layer to need a plan makes it, so a CUDA graph makes it anew in each replay. A
        layer that comes again has begun another pass, such as the capture after a warm-up.
        """
        if layer in self._served:
            self.forget_plans()
        self._served.add(layer)
        return self._plans


class Layer:
    """vLLM's `AttentionImpl`. Its methods' `layer` is the module that holds the float8 scales."""

    batch_invariant = False

    def __init__(
        self, num_heads: int, head_size: int, scale: float, num_kv_heads: int,
        alibi_slopes: list[float] | None = None, sliding_window: int | None = None,
        kv_cache_dtype: str = "auto", logits_soft_cap: float | None = None,
        attn_type: str = "decoder", kv_sharing_target_layer_name: str | None = None,
        sinks: Tensor | None = None,
    ) -> None:  # fmt: skip
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.softcap, self.sinks = float(scale), logits_soft_cap or None, sinks
        self.alibi_slopes = (
            None if alibi_slopes is None else torch.as_tensor(alibi_slopes, dtype=torch.float32)
        )
        self.window = None if sliding_window is None else (sliding_window - 1, sliding_window - 1)
        self.kv_cache_dtype = kv_cache_dtype
        self.has_cache = attn_type not in _WITHOUT_CACHE
        self.is_float8 = self.has_cache and kv_cache_dtype in FLOAT8_CACHES
        self.supports_quant_query_input = self.is_float8  # vLLM then rounds the queries too.

    def kind(self, dtype: torch.dtype, value_dim: int) -> LayerKind:
        return LayerKind(
            DType[str(dtype).removeprefix("torch.")], self.head_size, value_dim,
            softcap=self.softcap is not None, alibi=self.alibi_slopes is not None,
            cache_dtype=DType.float8_e4m3fn if self.is_float8 else None,
            float8_queries=self.is_float8, paged=self.has_cache,
            batch_invariant=self.batch_invariant,
        )  # fmt: skip

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if not self.has_cache:
            return
        k_cache, v_cache = self._halves(kv_cache)
        scales = (layer._k_scale, layer._v_scale) if self.is_float8 else (None, None)
        onepass.write_cache(
            key, value, k_cache, v_cache, slot_mapping, k_descale=scales[0], v_descale=scales[1]
        )

    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: Step | None, output: Tensor, output_scale: Tensor | None = None,
        output_block_scale: Tensor | None = None,
    ) -> Tensor:  # fmt: skip
        """Rows that only pad the batch to a graph's size get zeros."""
        if output_scale is not None or output_block_scale is not None:
            raise NotImplementedError("output_scale: onepass does not quantise its result")
        if (step := attn_metadata) is None:  # vLLM is only measuring memory.
            return output.zero_()
        options: dict[str, Any] = {
            "causal": step.causal and self.has_cache,
            "window": self.window,
            "scale": self.scale,
            "softcap": self.softcap,
            "alibi_slopes": self.alibi_slopes,
            "sinks": self.sinks,
            "cu_seqlens_q": step.query_start_loc,
            "max_seqlen_q": step.max_query_len,
            "batch_invariant": self.batch_invariant,
        }
        if not self.has_cache:
            options["cu_seqlens_k"] = step.query_start_loc
        else:
            key, value = self._halves(kv_cache)
            options["seqused_k"], options["page_table"] = step.seq_lens, step.block_table
            if self.is_float8:
                options |= self._descales(layer, query, len(step.seq_lens))
            plans = step.plans_for(self)
            if self.window not in plans:
                plans[self.window] = onepass.plan(query, key, value, **options)
            options["plan"] = plans[self.window]
        onepass.attention(query, key, value, out=output, **options)
        return output

    def _halves(self, kv_cache: Any) -> tuple[Tensor, Tensor]:
        """k and v, from (pages, heads, page size, k's dim + v's dim) with any strides.

        Making the views takes as long as a call. They are kept on the cache itself, detached from
        it, so that its memory is freed as soon as vLLM drops it.
        """
        halves: tuple[Tensor, Tensor] | None = getattr(kv_cache, "_onepass_halves", None)
        if halves is None:
            rows = kv_cache.detach().transpose(1, 2)
            rows = rows.view(torch.float8_e4m3fn) if self.is_float8 else rows
            halves = rows[..., : self.head_size], rows[..., self.head_size :]
            kv_cache._onepass_halves = halves
        return halves

    def _descales(self, layer: Any, query: Tensor, batch: int) -> dict[str, Tensor]:
        """Each scale is one number, or one for each KV head."""
        names = "qkv" if query.element_size() == 1 else "kv"
        return {
            f"{name}_descale": getattr(layer, f"_{name}_scale").expand(batch, self.num_kv_heads)
            for name in names
        }
