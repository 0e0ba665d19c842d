#include "cuda/tiling.hpp"

#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "cuda/decode_tiling.hpp"
#include "cuda/kernels/heads_tensor.cuh"
#include "cuda/quantize.hpp"
#include "cuda/variant.hpp"
#include "cuda/warp_tiling.hpp"
#include "cuda/workload.hpp"

namespace onepass::cuda {
namespace {

/// More slabs share each load of K and V and hide each other's latencies, but have fewer registers
/// each, and make coarser work items. So a layer has up to three kernels, and a call picks one.
constexpr std::array kSlabCounts{4, 3, 2, 1};

constexpr int kStatisticsBytes = 2 * sizeof(float);

/// Registers that a consumer needs besides its matrices.
int spare_registers(const ForwardConfig& config) {
  return (config.slabs == 2 ? 40 : 32) + (config.alibi ? 8 : 0);
}

bool fits(const ForwardConfig& config) {
  return config.tile_registers() + spare_registers(config) <= config.consumer_registers() &&
         config.shared_bytes(config.store_words()) <= kSharedBytes;
}

/// Sets a field of `config`, unless it would then not fit.
template <typename T>
void raise(const ForwardConfig& config, T& field, T value) {
  const T before = std::exchange(field, value);
  if (!fits(config)) field = before;
}

ForwardConfig deepened(ForwardConfig config) {
  raise(config, config.query_stages, 2);
  raise(config, config.key_stages, 3);
  raise(config, config.key_stages, 4);
  raise(config, config.query_stages, 3);
  return config;
}

/// Blocks of bytes have one size: 128 keys fill a row of the transposed V.
std::optional<ForwardConfig> fit_bytes(const LayerKind& layer, int slabs) {
  const ForwardConfig config{
      .dtype = layer.dtype,
      .key_dtype = layer.quantize ? DType::kInt8 : DType::kFloat8,
      .head_dim = layer.quantize ? rotated_head_dim(layer.head_dim) : round_up(layer.head_dim, 32),
      .value_dim = round_up(layer.value_dim, 8),
      .softcap = layer.softcap,
      .alibi = layer.alibi,
      .gather = !layer.quantize && (layer.paged || layer.batch_invariant),
      .invariant = layer.batch_invariant,
      .slabs = slabs,
      .key_rows = kByteBlockKeys,
      .overlap = false};
  return fits(config) ? std::optional(deepened(config)) : std::nullopt;
}

/// The largest blocks that `slabs` warpgroups have room for, and then the deepest rings.
std::optional<ForwardConfig> fit(const LayerKind& layer, int slabs,
                                 const Architecture& architecture) {
  // A variant needs the registers of two, and a mask's bands and tiles are made for two.
  const bool is_plain = variant_config(layer).is_plain();
  if (!is_plain && slabs != kBandRows) return std::nullopt;
  ForwardConfig config{.dtype = layer.dtype,
                       .key_dtype = layer.dtype,
                       .head_dim = round_up(layer.head_dim, 16),
                       .value_dim = round_up(layer.value_dim, 8),
                       .softcap = layer.softcap,
                       .alibi = layer.alibi,
                       .gather = layer.paged || layer.batch_invariant,
                       .invariant = layer.batch_invariant,
                       .slabs = slabs,
                       .bias_stages = has_bias_tiles(layer) ? 2 : 0,
                       .overlap = slabs < 4};
  if (!architecture.is_hopper()) return fit_warps(config, layer, architecture);
  if (slabs == 1) return std::nullopt;
  if (layer.float8_queries || layer.quantize) return fit_bytes(layer, slabs);
  while (!fits(config)) {
    config.key_rows -= slabs == 2 ? 64 : 16;
    if (config.key_rows < 64) return std::nullopt;
  }
  if (slabs == 2 && config.value_dim <= 128 && is_plain) {
    raise(config, config.queries_in_registers, true);
  }
  return deepened(config);
}

/// How many query heads share a tile. A count that does not divide a slab leaves rows spare, so it
/// is taken only where the queries are too few to fill the slabs anyway, or to fill a tile.
int heads_in_tile(const Batch& batch) {
  const int even_heads = std::gcd(int{batch.group}, kSlabRows);
  if (even_heads == batch.group || batch.group > kSlabRows) return even_heads;
  const auto in_column = [&](int heads) {
    return ceil_div(typical_tokens(batch, batch.queries), kSlabRows / heads);
  };
  const double spare_allowed = in_column(even_heads) < kSlabCounts.front() ? 1.25 : 1;
  const double even_slabs = 1.0 * in_column(even_heads) * batch.group / even_heads;
  return in_column(batch.group) < spare_allowed * even_slabs ? int{batch.group} : even_heads;
}

/// It has the finest tiles, which also suit a sequence that turns out too short to be split.
ForwardConfig splitting_config(const LayerKind& layer, const Architecture& architecture) {
  std::optional<ForwardConfig> config;
  for (int slabs = 1; !config; ++slabs) config = fit(layer, slabs, architecture);
  config->splits = true;
  return *config;
}

ForwardConfig fastest_config(const Workload& workload, const LayerKind& layer,
                             const Architecture& architecture) {
  ForwardConfig best;
  double best_time = HUGE_VAL;
  for (const int slabs : kSlabCounts) {
    const std::optional<ForwardConfig> config = fit(layer, slabs, architecture);
    if (!config || workload.time_with(*config) >= best_time) continue;
    best = *config;
    best_time = workload.time_with(best);
    if (layer.batch_invariant) break;
  }
  return best;
}

}  // namespace

bool may_split_keys(const LayerKind& layer) {
  return !layer.batch_invariant && !layer.dropout && !variant_config(layer).sparse;
}

PartStore Tiling::take_parts(Arena& arena) const {
  if (planner.parts == 1) return {};
  const Batch& batch = planner.batch;
  const auto take = [&](Offset columns, int element_bytes) {
    return HeadsView{.data = arena.take(batch.query_rows() * columns * element_bytes),
                     .batch_stride = batch.queries.tokens * (batch.heads * columns),
                     .token_stride = batch.heads * columns,
                     .head_stride = columns};
  };
  return {.outs = take(Offset{planner.parts} * config.value_dim, kElementBytes),
          .statistics = take(planner.parts, kStatisticsBytes)};
}

Tiling choose_tiling(const Call& call, const LayerKind& layer, int decode_tokens,
                     const Architecture& architecture, int multiprocessors, int most_parts) {
  // Beside the decode kernel, most sequences and about half of the multiprocessors are that one's.
  Batch batch = call.batch;
  if (decode_tokens > 0) {
    batch.queries.tokens = likely_longest_query(call);
    batch.size = 1;
  }
  // Under a variant, each head may have tiles of its own.
  const int heads = call.is_variant() ? 1 : heads_in_tile(batch);
  const bool shares_gpu = decode_tokens > 0 && architecture.is_hopper();
  const Workload workload(batch, call.visibility, heads, architecture,
                          multiprocessors / (shares_gpu ? 2 : 1));
  ForwardConfig best = fastest_config(workload, layer, architecture);
  // The parts take a workspace for every row of q, also for those that decode.
  const Offset affordable =
      Offset{multiprocessors} * 1024 / greater<Offset>(call.batch.query_rows(), 1);
  KeySplit split;
  if (affordable > 1 && may_split_keys(layer)) {
    const ForwardConfig splitting = splitting_config(layer, architecture);
    split =
        workload.best_split(splitting, static_cast<int>(lesser<Offset>(affordable, most_parts)));
    if (split.parts > 1) best = splitting;
  }
  Tiling tiling{.config = best, .threads = best.threads(), .shared_bytes = kSharedBytes};
  if (!architecture.is_hopper()) {
    const PrefillShape shape{best};
    tiling.threads = shape.threads();
    tiling.shared_bytes = shape.shared_bytes();
  }
  const int blocks = best.resident_blocks * multiprocessors;
  // Only items of unequal cost gain from being sorted over many heads.
  tiling.planner = {.batch = call.batch,
                    .visibility = call.visibility,
                    .tile = {.heads = heads, .slab_tokens = kSlabRows / heads, .slabs = best.slabs},
                    .section_items = workload.skewed() || call.sparsity ? 2 * blocks : blocks / 2,
                    .min_tokens = decode_tokens + 1,
                    .parts = split.parts,
                    .min_split_keys = split.min_keys};
  return tiling;
}

std::vector<ForwardConfig> forward_configs(const LayerKind& layer,
                                           const Architecture& architecture) {
  std::vector<ForwardConfig> configs;
  for (const int slabs : kSlabCounts) {
    if (const auto config = fit(layer, slabs, architecture)) configs.push_back(*config);
    if (layer.batch_invariant && !configs.empty()) break;
  }
  if (may_split_keys(layer)) configs.push_back(splitting_config(layer, architecture));
  return configs;
}

}  // namespace onepass::cuda
