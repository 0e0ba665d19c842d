#include "cuda/dq_pass.hpp"

#include <numbers>

#include "cuda/forward_source.hpp"
#include "cuda/tensor_map.hpp"
#include "cuda/variant.hpp"

namespace onepass::cuda {

std::optional<ForwardConfig> dq_pass_config(const LayerKind& layer,
                                            const Architecture& architecture) {
  const VariantConfig variant = variant_config(layer);
  const bool only_masks = !variant.in_nats() && !variant.dropout && !layer.softcap && !layer.alibi;
  if (!architecture.is_hopper() || !variant.sparse || !only_masks ||
      greater(layer.head_dim, layer.value_dim) > 128) {
    return std::nullopt;
  }
  const bool is_small = greater(layer.head_dim, layer.value_dim) <= kPanelColumns;
  return ForwardConfig{.dtype = layer.dtype,
                       .key_dtype = layer.dtype,
                       .head_dim = round_up(layer.head_dim, 16),
                       .value_dim = round_up(layer.value_dim, 16),
                       .sums_dq = true,
                       .slabs = kBandRows,
                       .key_rows = kTileKeys,
                       .key_stages = is_small ? 3 : 2,
                       .query_stages = is_small ? 2 : 1};
}

void DqPass::run(Gpu& gpu, const LayerKind& layer, const VariantParams& variant,
                 Launch launch) const {
  const Planner planner{.batch = call.batch,
                        .visibility = call.visibility,
                        .tile = {.slab_tokens = kSlabRows, .slabs = config.slabs},
                        .section_items = 2 * launch.blocks};
  const int items = planner.most_items();
  if (items == 0) return;
  const auto map_of = [](const Staging::Staged& tensor, int tokens) {
    return encode_tensor_map(tensor.aligned, {.tokens = tokens});
  };
  const float scale = call.scores.scale;
  const ForwardParams params{
      .q = map_of(inputs.q, kSlabRows),
      .k = {.map = map_of(inputs.k, config.key_rows), .has_map = true},
      .v = {.map = map_of(inputs.v, config.key_rows), .has_map = true},
      .out = gradients.q.aligned.view,
      .lse = call.lse,
      .planner = planner,
      .scores = {.to_nats = scale, .to_bits = static_cast<float>(scale * std::numbers::log2e)},
      .most_items = items,
      .ticket_counter = gpu.counters(launch.stream),
      .runs_beside = beside_main_kernel,
      .variant = variant,
      .dq_pass = {.dout = map_of(gradients.out, kSlabRows),
                  .deltas = deltas,
                  .columns = gradients.q.aligned.dim}};
  launch.blocks = lesser(launch.blocks, items);
  launch.threads = config.threads();
  launch.shared_bytes = kSharedBytes;
  const auto source = [&] { return source_of(config, gpu.architecture()); };
  gpu.launch(variant_kernel(gpu, key_of(config), layer, source), launch, &params);
}

}  // namespace onepass::cuda
