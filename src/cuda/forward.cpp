#include "cuda/forward.hpp"

#include <numbers>

#include "cuda/forward_source.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernels/forward_params.cuh"
#include "cuda/staging.hpp"
#include "cuda/tensor_map.hpp"
#include "cuda/tiling.hpp"

namespace onepass::cuda {
namespace {

ScoreParams score_params(const ScoreOptions& options, const ForwardConfig& config) {
  const float raw_to_nats = config.softcap ? options.softcap : options.scale;
  const float to_nats = config.alibi ? 1 : raw_to_nats;
  return {.tanh_scale = config.softcap ? options.scale / options.softcap : 0,
          .bias_scale = raw_to_nats,
          .to_nats = to_nats,
          .to_bits = static_cast<float>(to_nats * std::numbers::log2e),
          .alibi_slopes = options.alibi_slopes,
          .sinks = options.sinks};
}

}  // namespace

std::size_t forward_workspace_bytes(const Call& call) { return Staging::workspace_bytes(call); }

void forward(Gpu& gpu, const Call& call, const Execution& execution) {
  auto* const stream = static_cast<CUstream>(execution.stream);
  const Staging tensors(call, execution.workspace);
  const Tiling tiling = choose_tiling(call, gpu.multiprocessors());
  const ForwardConfig& config = tiling.config;
  const Planner& planner = tiling.planner;
  CUfunction kernel = gpu.kernel(key_of(config), [&] { return source_of(config); });

  const int items = planner.most_items();
  const Launch launch{.blocks = lesser(items, gpu.multiprocessors()),
                      .threads = config.threads(),
                      .shared_bytes = kSharedBytes,
                      .stream = stream};
  const BoxShape query_box{.tokens = planner.tile.slab_tokens, .heads = planner.tile.heads};
  const BoxShape key_box{.tokens = config.key_rows};
  const ForwardParams params{
      .q = encode_tensor_map(tensors.q.aligned, query_box),
      .k = encode_tensor_map(tensors.k.aligned, key_box),
      .v = encode_tensor_map(tensors.v.aligned, key_box),
      .out = tensors.out.aligned.view,
      .lse = call.lse,
      .planner = planner,
      .scores = score_params(call.scores, config),
      .most_items = items,
      .ticket_counter = items > launch.blocks ? gpu.counters(stream) : nullptr};

  tensors.copy_inputs(gpu, stream);
  gpu.launch(kernel, launch, &params);
  tensors.copy_output(gpu, stream);
}

std::vector<KernelSource> forward_kernels(const LayerKind& layer) {
  std::vector<KernelSource> kernels{Staging::copy_source()};
  for (const ForwardConfig& config : forward_configs(layer)) kernels.push_back(source_of(config));
  return kernels;
}

}  // namespace onepass::cuda
