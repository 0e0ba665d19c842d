#include "cuda/dq_pass.hpp"

#include <numbers>

#include "cuda/forward_source.hpp"
#include "cuda/tensor_map.hpp"
#include "cuda/variant.hpp"

namespace onepass::cuda {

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
