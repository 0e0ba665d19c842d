#include "cuda/forward.hpp"

#include <numbers>
#include <optional>

#include "core/errors.hpp"
#include "cuda/decode_tiling.hpp"
#include "cuda/forward_source.hpp"
#include "cuda/gpu.hpp"
#include "cuda/mask_tiles.hpp"
#include "cuda/quantize.hpp"
#include "cuda/route.hpp"
#include "cuda/staging.hpp"
#include "cuda/tensor_map.hpp"
#include "cuda/tiling.hpp"
#include "cuda/variant.hpp"

namespace onepass::cuda {
namespace {

ScoreParams score_params(const ScoreOptions& options, const LayerKind& layer) {
  const float raw_to_nats = layer.softcap ? options.softcap : options.scale;
  const float to_nats = layer.alibi || variant_config(layer).in_nats() ? 1 : raw_to_nats;
  return {.tanh_scale = layer.softcap ? options.scale / options.softcap : 0,
          .bias_scale = raw_to_nats,
          .to_nats = to_nats,
          .to_bits = static_cast<float>(to_nats * std::numbers::log2e),
          .from_bits = std::numbers::ln2_v<float> / to_nats,
          .alibi_slopes = options.alibi_slopes,
          .sinks = options.sinks};
}

CacheSource paged_source(const HeadsTensor& tensor, bool may_have_map) {
  const bool has_map = may_have_map && tensor.elements() > 0 && tensor.tokens >= kPageGroupRows;
  return {.map = has_map ? encode_page_map(tensor) : TensorMap{},
          .rows = rows_of(tensor),
          .has_map = has_map};
}

/// One call: its kernels, and its workspace, which holds staged tensors, a mask's tiles, quantised
/// tensors and partial results.
/// The route is the whole GPU's, so that a margin never needs more workspace.
class Forward {
 public:
  Forward(Gpu& gpu, const Call& call, const Execution& execution)
      : gpu_(gpu),
        call_(call),
        multiprocessors_(gpu.multiprocessors_less(execution.sm_margin)),
        leaves_margin_(execution.sm_margin > 0),
        route_(choose_route(call, gpu.architecture(), gpu.multiprocessors())),
        arena_(execution.workspace.data()),
        tensors_(call, route_.cache_in_place, arena_),
        tile_memory_(arena_.take<int>(mask_tile_words(call))) {
    if (route_.prefills && call.quantize) quantized_.emplace(call, route_.layer, arena_);
    if (route_.decodes) {
      decode_.emplace(call, decode_config(route_.layer, route_.cache_aligned, gpu.architecture()),
                      route_.decode_tokens, multiprocessors_, arena_);
    }
    if (route_.prefills) {
      const auto tiling_for = [&](int multiprocessors, int most_parts) {
        return choose_tiling(call, route_.layer, route_.decode_tokens, gpu.architecture(),
                             multiprocessors, most_parts);
      };
      prefill_ = tiling_for(gpu.multiprocessors(), kMostParts);
      if (leaves_margin_) prefill_ = tiling_for(multiprocessors_, prefill_->planner.parts);
      parts_ = prefill_->take_parts(arena_);
    }
  }

  [[nodiscard]] std::size_t workspace_bytes() const { return arena_.bytes(); }

  void run(CUstream stream) const {
    CUfunction decode_kernel = decode_ ? kernel_of(decode_->config) : nullptr;
    CUfunction prefill_kernel =
        prefill_ ? kernel_of(prefill_->config, gpu_.architecture()) : nullptr;

    // The prefill kernel counts on the kernel before it being this call's decode kernel.
    const auto lock = gpu_.hold(stream);
    tensors_.copy_inputs(gpu_, stream);
    if (mask_tile_words(call_) > 0) {
      make_mask_tiles(gpu_, call_, tile_memory_, stream,
                      prefill_ ? TilesWanted::kAll : TilesWanted::kBitsOnly);
    }
    if (quantized_) quantized_->fill(gpu_, tensors_, route_.decode_tokens + 1, stream);
    if (decode_) launch_decode(decode_kernel, *decode_, stream);
    if (prefill_) launch_prefill(prefill_kernel, *prefill_, stream);
    tensors_.copy_output(gpu_, stream);
  }

  void plan(CUstream stream) const {
    static_assert(sizeof(ReadyShares) <= sizeof(int) * kScheduleWords);
    PlanParams params{.planner = {.batch = call_.batch},
                      .may_share_prefixes = call_.may_share_prefixes && call_.batch.size > 1,
                      .prefix_plan = call_.prefix_plan(),
                      .ready = reinterpret_cast<ReadyShares*>(call_.plan)};
    const bool shares_keys = decode_ && is_plannable(*decode_);
    if (shares_keys) {
      params.planner = decode_->planner;
      params.prefill_cost = decode_->prefill_cost;
      params.signature = decode_->signature();
    }
    CUfunction kernel = gpu_.kernel({"plan"}, plan_source);
    const auto run_step = [&](PlanStep step, int blocks) {
      params.step = step;
      gpu_.launch(kernel,
                  {.blocks = blocks,
                   .threads = kPlanThreads,
                   .shared_bytes = kPlanSharedBytes,
                   .stream = stream},
                  &params);
    };
    if (params.may_share_prefixes) run_step(PlanStep::kChoose, call_.batch.size);
    run_step(PlanStep::kJoin, params.may_share_prefixes ? call_.batch.size : 1);
    if (shares_keys) run_step(PlanStep::kShare, decode_->blocks);
  }

 private:
  static bool is_plannable(const DecodeTiling& tiling) {
    return tiling.blocks <= ReadyShares::kMaxBlocks;
  }

  [[nodiscard]] CUfunction kernel_of(const auto& config, const auto&... more) const {
    return variant_kernel(gpu_, key_of(config), route_.layer,
                          [&] { return source_of(config, more...); });
  }

  void launch_decode(CUfunction kernel, const DecodeTiling& tiling, CUstream stream) const {
    const bool may_have_maps = route_.cache_aligned && tiling.config.hopper;
    DecodeParams params{.k = paged_source(tensors_.k.aligned, may_have_maps),
                        .v = paged_source(tensors_.v.aligned, may_have_maps),
                        .planner = tiling.planner,
                        .q = tensors_.q.aligned.view,
                        .qv = tensors_.qv.aligned.view,
                        .out = tensors_.out.aligned.view,
                        .lse = call_.lse,
                        .head_dim = tensors_.q.aligned.dim,
                        .value_dim = tensors_.out.aligned.dim,
                        .scores = score_params(call_.scores, route_.layer),
                        .scales = call_.scales,
                        .partials = tiling.partials,
                        .prefill_cost = tiling.prefill_cost,
                        .has_many_tasks = tiling.has_many_tasks};
    fill_variant(params.variant, call_, tile_memory_);
    if (tiling.may_split()) params.partials.arrivals = gpu_.counters(stream) + kFirstArrivalCounter;
    if (call_.plan != nullptr && is_plannable(tiling)) {
      params.ready = reinterpret_cast<const ReadyShares*>(call_.plan);
      params.signature = tiling.signature();
    }
    gpu_.launch(kernel,
                {tiling.blocks, tiling.config.threads(), tiling.config.shared_bytes(), stream,
                 leaves_margin_},
                &params);
    if (tiling.partials.left_pieces != nullptr)
      launch_merge(tiling.config, 2 * tiling.blocks, stream, &params);
  }

  void launch_merge(const auto& config, int blocks, CUstream stream, const void* params) const {
    gpu_.launch(gpu_.kernel(merge_key(config), [&] { return merge_source(config); }),
                {.blocks = blocks, .threads = kMergeThreads, .stream = stream}, params);
  }

  void launch_prefill(CUfunction kernel, const Tiling& tiling, CUstream stream) const {
    const ForwardConfig& config = tiling.config;
    const Planner& planner = tiling.planner;
    const int items = planner.most_items();
    const int blocks = lesser(items, config.resident_blocks * multiprocessors_);
    const bool is_hopper = gpu_.architecture().is_hopper();
    const bool runs_beside = route_.decodes && is_hopper;
    const BoxShape query_box{.tokens = planner.tile.slab_tokens, .heads = planner.tile.heads};
    const auto source = [&](const HeadsTensor& tensor) -> CacheSource {
      if (config.gather || !is_hopper) return paged_source(tensor, /*may_have_map=*/is_hopper);
      return {.map = encode_tensor_map(tensor, {.tokens = config.key_rows}), .has_map = true};
    };
    const HeadsTensor& q = quantized_ ? quantized_->q : tensors_.q.aligned;
    ForwardParams params{
        .q = is_hopper ? encode_tensor_map(q, query_box) : TensorMap{},
        .query_rows = rows_of(q),
        .k = source(quantized_ ? quantized_->k : tensors_.k.aligned),
        .v = quantized_ ? CacheSource{} : source(tensors_.v.aligned),
        .out = tensors_.out.aligned.view,
        .lse = call_.lse,
        .parts = parts_,
        .planner = planner,
        .scores = score_params(call_.scores, route_.layer),
        .most_items = items,
        .ticket_counter = items > blocks || runs_beside ? gpu_.counters(stream) : nullptr,
        .runs_beside = runs_beside,
        .descales = call_.scales};
    if (quantized_) {
      params.planner.batch = quantized_->batch;
      params.quantized = quantized_->scales;
    }
    fill_variant(params.variant, call_, tile_memory_);
    params.variant.dropout.scale /= config.kept_weight();
    if (config.bias_stages > 0) params.bias = encode_bias_map(call_, kSlabRows);
    gpu_.launch(kernel, {blocks, tiling.threads, tiling.shared_bytes, stream, leaves_margin_},
                &params);
    if (planner.parts == 1) return;
    const Offset threads = call_.batch.query_rows() * config.value_dim / 8;
    launch_merge(config, static_cast<int>(ceil_div<Offset>(threads, kMergeThreads)), stream,
                 &params);
  }

  Gpu& gpu_;
  const Call& call_;
  int multiprocessors_;
  bool leaves_margin_;
  Route route_;
  Arena arena_;
  Staging tensors_;
  int* tile_memory_;
  std::optional<Quantized> quantized_;
  std::optional<DecodeTiling> decode_;
  std::optional<Tiling> prefill_;
  PartStore parts_;
};

}  // namespace

std::size_t forward_workspace_bytes(Gpu& gpu, const Call& call) {
  return Forward(gpu, call, {}).workspace_bytes();
}

void forward(Gpu& gpu, const Call& call, const Execution& execution) {
  const Forward pass(gpu, call, execution);
  require(execution.workspace.size() >= pass.workspace_bytes(), "workspace has ",
          execution.workspace.size(), " bytes but needs ", pass.workspace_bytes(),
          ", as workspace_bytes() says");
  pass.run(static_cast<CUstream>(execution.stream));
}

void make_plan(Gpu& gpu, const Call& call, const Execution& execution) {
  Forward(gpu, call, execution).plan(static_cast<CUstream>(execution.stream));
}

std::vector<KernelSource> forward_kernels(const LayerKind& layer,
                                          const Architecture& architecture) {
  require_served(layer, architecture);
  std::vector<KernelSource> kernels = mask_tile_kernels(layer);
  const auto add = [&](const auto& config, const auto&... more) {
    kernels.push_back(with_variant(source_of(config, more...), layer));
  };
  kernels.push_back(Staging::copy_source());
  if (layer.paged) kernels.push_back(plan_source());
  const bool may_decode = !layer.batch_invariant && !layer.dropout;
  if (only_decodes(layer, architecture) || may_decode) {
    const DecodeConfig config = decode_config(layer, /*aligned=*/true, architecture);
    add(config);
    if (!layer.batch_invariant) kernels.push_back(merge_source(config));
  }
  const int chunk = 8 * values_per_unit(layer.cache_dtype.value_or(layer.dtype));
  const bool is_odd = layer.head_dim % chunk != 0 || layer.value_dim % chunk != 0;
  // Batch indices, which a layer does not declare, also keep a cache in place.
  if (is_odd && (layer.paged || layer.cache_dtype || may_decode)) {
    add(decode_config(layer, /*aligned=*/false, architecture));
  }
  if (only_decodes(layer, architecture)) return kernels;
  if (layer.quantize) kernels.push_back(Quantized::source(layer));
  const std::vector<ForwardConfig> configs = forward_configs(layer, architecture);
  for (const ForwardConfig& config : configs) {
    add(config, architecture);
  }
  if (configs.back().splits) kernels.push_back(merge_source(configs.back()));
  return kernels;
}

}  // namespace onepass::cuda
