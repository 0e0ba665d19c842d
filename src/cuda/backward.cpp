#include "cuda/backward.hpp"

#include <array>
#include <numbers>

#include "core/errors.hpp"
#include "cuda/backward_source.hpp"
#include "cuda/backward_tiling.hpp"
#include "cuda/bias_gradient.hpp"
#include "cuda/dq_pass.hpp"
#include "cuda/forward_source.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/sm80/shapes.cuh"
#include "cuda/mask_tiles.hpp"
#include "cuda/staging.hpp"
#include "cuda/tensor_map.hpp"
#include "cuda/variant.hpp"

namespace onepass::cuda {
namespace {

/// The call with each tensor replaced by its gradient, which has the same shape.
Call gradients_of(const BackwardCall& call) {
  Call gradients = call.forward;
  gradients.q = call.dq;
  gradients.k = call.dk;
  gradients.v = call.dv;
  gradients.out = call.dout;
  return gradients;
}

RowNumbers numbers_of(const Call& call, const Sequences& sequences) {
  const Offset rows = Offset{sequences.entries} * sequences.tokens;
  return {.entry_tokens = sequences.tokens,
          .head_rows = rows,
          .head_counters = rows / RowNumbers::kRowsPerCounter + call.batch.size};
}

/// Where everything lies in the caller's workspace.
class Workspace {
 public:
  static constexpr int kMostKernels = 2;

  Workspace(const BackwardCall& backward, const Architecture& architecture, void* memory) {
    Arena arena(memory);
    const Call& call = backward.forward;
    const Batch& batch = call.batch;
    const std::vector<BackwardConfig> configs =
        choose_configs(call, backward_layer(backward), architecture);
    const BackwardConfig& config = configs.front();
    const bool sums_queries =
        config.sums_dq && batch.keys.tokens > item_keys_of(config, architecture);
    const int summed_kv_heads = parts_of_group(call) > 1 ? batch.kv_heads() : 0;
    const RowNumbers queries = numbers_of(call, batch.queries);
    const RowNumbers keys = numbers_of(call, batch.keys);
    const int summed_heads = sums_queries ? int{batch.heads} : 0;

    inputs = Staging(call, /*cache_in_place=*/false, arena);
    gradients = Staging(gradients_of(backward), /*cache_in_place=*/false, arena);
    tile_memory = arena.take<int>(mask_tile_words(call));
    bias_terms = BiasTerms(backward, arena);
    deltas = arena.take<float>(batch.heads * queries.head_rows);
    query_sums = {queries, arena.take<float>(summed_heads * queries.head_rows * config.head_dim)};
    for (std::size_t index = 0; index < configs.size(); ++index) {
      const Offset floats = summed_kv_heads * keys.head_rows * configs[index].key_sum_columns();
      for_kernel.at(index).key_sums = {keys, arena.take<float>(floats)};
    }

    counters = arena.take<unsigned>(0);
    query_sums.counters = arena.take<unsigned>(summed_heads * queries.head_counters);
    for (auto& [ticket_counter, key_sums] : for_kernel) {
      ticket_counter = arena.take<unsigned>(1);
      key_sums.counters = arena.take<unsigned>(summed_kv_heads * keys.head_counters);
    }
    counter_count = arena.take<unsigned>(0) - counters;
    bytes = arena.bytes();
  }

  struct KernelsOwn {
    unsigned* ticket_counter = nullptr;
    OrderedSums key_sums;
  };

  Staging inputs;
  Staging gradients;
  int* tile_memory = nullptr;
  BiasTerms bias_terms;
  float* deltas = nullptr;
  OrderedSums query_sums;
  std::array<KernelsOwn, kMostKernels> for_kernel;
  unsigned* counters = nullptr;  ///< All of them.
  Offset counter_count = 0;
  std::size_t bytes = 0;
};

GradientScales scales_of(const ScoreOptions& options) {
  const bool capped = options.softcap > 0;
  const float to_nats = capped ? options.softcap : options.scale;
  return {.to_tanh = capped ? options.scale / options.softcap : 0,
          .to_nats = to_nats,
          .to_bits = static_cast<float>(to_nats * std::numbers::log2e),
          .scale = options.scale};
}

/// The launches of one call.
class BackwardPass {
 public:
  BackwardPass(Gpu& gpu, const BackwardCall& call, const Workspace& workspace,
               const Execution& execution)
      : gpu_(gpu),
        call_(call),
        forward_(call.forward),
        workspace_(workspace),
        stream_(static_cast<CUstream>(execution.stream)),
        multiprocessors_(gpu.multiprocessors_less(execution.sm_margin)),
        leaves_margin_(execution.sm_margin > 0),
        inputs_(workspace.inputs),
        gradients_(workspace.gradients),
        layer_(backward_layer(call)) {
    fill_variant(variant_, forward_, workspace.tile_memory);
  }

  void run() const {
    const std::vector<BackwardConfig> configs =
        choose_configs(forward_, layer_, gpu_.architecture());
    // A function that does not compile is refused before anything is written.
    if (layer_.mask_function != nullptr || layer_.score_function != nullptr) {
      static_cast<void>(kernel_of(configs.front()));
    }
    const auto lock = gpu_.hold(stream_);
    for (const auto* input : {&inputs_.q, &inputs_.k, &inputs_.v, &inputs_.out, &gradients_.out}) {
      input->copy_in(gpu_, stream_);
    }
    if (mask_tile_words(forward_) > 0)
      make_mask_tiles(gpu_, forward_, workspace_.tile_memory, stream_);
    workspace_.bias_terms.clear(gpu_, stream_);
    find_deltas();
    for (std::size_t index = 0; index < configs.size(); ++index) {
      sum_gradients(configs[index], workspace_.for_kernel.at(index), /*runs_beside=*/index > 0);
    }
    if (const auto config =
            dq_pass_config(layer_, gpu_.architecture(), forward_.visibility.right == 0)) {
      sum_dq(*config);
    }
    workspace_.bias_terms.sum(gpu_, stream_);
    if (call_.dsinks.data != nullptr) sum_sink_gradients();
    for (const auto* output : {&gradients_.q, &gradients_.k, &gradients_.v}) {
      output->copy_out(gpu_, stream_);
    }
  }

 private:
  [[nodiscard]] CUfunction kernel_of(const BackwardConfig& config) const {
    return variant_kernel(gpu_, key_of(config), layer_,
                          [&] { return source_of(config, gpu_.architecture()); });
  }

  void find_deltas() const {
    const DeltaParams params{.batch = forward_.batch,
                             .visibility = forward_.visibility,
                             .out = inputs_.out.aligned,
                             .dout = gradients_.out.aligned.view,
                             .dlse = call_.dlse,
                             .dq = gradients_.q.aligned,
                             .numbers = workspace_.query_sums.numbers,
                             .head_sets = ceil_div<int>(forward_.batch.heads, kDeltaHeads),
                             .entry_tokens = greater(forward_.batch.queries.tokens, 1),
                             .deltas = workspace_.deltas,
                             .counters = workspace_.counters,
                             .counter_count = workspace_.counter_count,
                             .tiles = variant_.sparsity.tiles};
    const Offset threads = params.numbers.head_rows * params.head_sets * kDeltaLanes;
    const auto blocks =
        static_cast<int>(greater<Offset>(ceil_div<Offset>(threads, kDeltaThreads), 1));
    const DType dtype = forward_.dtype;
    gpu_.launch(gpu_.kernel(deltas_key(dtype), [&] { return deltas_source(dtype); }),
                {.blocks = blocks, .threads = kDeltaThreads, .stream = stream_}, &params);
  }

  void sum_gradients(const BackwardConfig& config, const Workspace::KernelsOwn& own,
                     bool runs_beside) const {
    const Architecture& architecture = gpu_.architecture();
    const bool is_hopper = architecture.is_hopper();
    const KeyPlanner planner = plan_backward(forward_, config, architecture, multiprocessors_);
    const int items = planner.most_items();
    if (items == 0) return;
    const auto map_of = [&](const Staging::Staged& tensor, int tokens) {
      return is_hopper ? encode_tensor_map(tensor.aligned, {.tokens = tokens}) : TensorMap{};
    };
    const BackwardParams params{
        .q = map_of(inputs_.q, config.query_rows),
        .k = map_of(inputs_.k, kItemKeys),
        .v = map_of(inputs_.v, kItemKeys),
        .dout = map_of(gradients_.out, config.query_rows),
        .rows = {.q = rows_of(inputs_.q.aligned),
                 .k = rows_of(inputs_.k.aligned),
                 .v = rows_of(inputs_.v.aligned),
                 .dout = rows_of(gradients_.out.aligned)},
        .lse = forward_.lse,
        .deltas = workspace_.deltas,
        .dq = gradients_.q.aligned,
        .dk = gradients_.k.aligned,
        .dv = gradients_.v.aligned,
        .query_sums = workspace_.query_sums,
        .key_sums = own.key_sums,
        .planner = planner,
        .scales = scales_of(forward_.scores),
        .alibi_slopes = forward_.scores.alibi_slopes,
        .most_items = items,
        .ticket_counter = own.ticket_counter,
        .runs_beside = runs_beside,
        .variant = variant_,
        .bias = config.bias_stages > 0 ? encode_bias_map(forward_, config.query_rows) : TensorMap{},
        .bias_terms = workspace_.bias_terms.table()};
    const Launch launch{
        .blocks = lesser(items, multiprocessors_),
        .threads = is_hopper ? kBackwardThreads : GradientShape::kThreads,
        .shared_bytes = is_hopper ? kSharedBytes : GradientShape{config}.shared_bytes(),
        .stream = stream_,
        .leaves_margin = leaves_margin_};
    gpu_.launch(kernel_of(config), launch, &params);
  }

  void sum_dq(const ForwardConfig& config) const {
    const RowNumbers& numbers = workspace_.query_sums.numbers;
    const Sequences& keys = forward_.batch.keys;
    const DqPass pass{.config = config,
                      .call = forward_,
                      .inputs = inputs_,
                      .gradients = gradients_,
                      .deltas = {workspace_.deltas, numbers.entry_tokens, 1, numbers.head_rows},
                      .beside_main_kernel = keys.entries > 0 && keys.tokens > 0};
    pass.run(gpu_, layer_, variant_,
             {.blocks = multiprocessors_, .stream = stream_, .leaves_margin = leaves_margin_});
  }

  void sum_sink_gradients() const {
    const SinkParams params{.sinks = forward_.scores.sinks,
                            .lse = forward_.lse,
                            .deltas = workspace_.deltas,
                            .head_rows = static_cast<int>(workspace_.query_sums.numbers.head_rows),
                            .entry_tokens = greater(forward_.batch.queries.tokens, 1),
                            .dsinks = call_.dsinks};
    gpu_.launch(gpu_.kernel({"sinks"}, sinks_source),
                {.blocks = forward_.batch.heads, .threads = kSinkThreads, .stream = stream_},
                &params);
  }

  Gpu& gpu_;
  const BackwardCall& call_;
  const Call& forward_;
  const Workspace& workspace_;
  CUstream stream_;
  int multiprocessors_;
  bool leaves_margin_;
  const Staging& inputs_;
  const Staging& gradients_;
  LayerKind layer_;
  VariantParams variant_;
};

}  // namespace

std::size_t backward_workspace_bytes(const Gpu& gpu, const BackwardCall& call) {
  return Workspace(call, gpu.architecture(), nullptr).bytes;
}

void backward(Gpu& gpu, const BackwardCall& call, const Execution& execution) {
  const Workspace workspace(call, gpu.architecture(), execution.workspace.data());
  require(execution.workspace.size() >= workspace.bytes, "workspace has ",
          execution.workspace.size(), " bytes but needs ", workspace.bytes,
          ", as backward_workspace_bytes() says");
  BackwardPass(gpu, call, workspace, execution).run();
}

std::vector<KernelSource> backward_kernels(const LayerKind& layer,
                                           const Architecture& architecture) {
  const bool only_serves = layer.paged || layer.latent || layer.cache_dtype || layer.quantize;
  if (only_serves || greater(layer.head_dim, layer.value_dim) > kMaxBackwardHeadDim) return {};
  std::vector<KernelSource> kernels{deltas_source(layer.dtype), sinks_source()};
  for (const BackwardConfig& config : backward_configs(layer, architecture)) {
    kernels.push_back(with_variant(source_of(config, architecture), layer));
  }
  if (const auto config = dq_pass_config(layer, architecture, /*is_causal=*/false)) {
    kernels.push_back(with_variant(source_of(*config, architecture), layer));
  }
  if (layer.bias_gradient && layer.bias_dtype)
    kernels.push_back(BiasTerms::source(*layer.bias_dtype));
  return kernels;
}

}  // namespace onepass::cuda
