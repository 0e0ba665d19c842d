#include "cuda/tiling.hpp"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <optional>
#include <utility>

#include "cuda/decode_tiling.hpp"
#include "cuda/quantize.hpp"
#include "cuda/variant.hpp"
#include "cuda/warp_tiling.hpp"

namespace onepass::cuda {
namespace {

/// More slabs share each load of K and V and hide each other's latencies, but have fewer registers
/// each, and make coarser work items. So a layer has up to three kernels, and a call picks one.
constexpr std::array kSlabCounts{4, 3, 2, 1};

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
/// is taken only where the queries are too few to fill the slabs anyway.
int heads_in_tile(const Batch& batch) {
  const int even_heads = std::gcd(int{batch.group}, kSlabRows);
  if (even_heads == batch.group || batch.group > kSlabRows) return even_heads;
  const auto slabs = [&](int heads) {
    return Offset{ceil_div(typical_tokens(batch, batch.queries), kSlabRows / heads)} *
           (batch.group / heads);
  };
  return slabs(batch.group) < slabs(even_heads) ? int{batch.group} : even_heads;
}

/// What the host can tell of a call's work without reading a length.
class Workload {
 public:
  Workload(const Batch& batch, const Visibility& mask, int heads, int multiprocessors)
      : multiprocessors_(multiprocessors),
        heads_(heads),
        packed_(batch.queries.starts && batch.size > 1) {
    const int queries = greater(typical_tokens(batch, batch.queries), 1);
    const int keys = lesser(typical_tokens(batch, batch.keys), kMaxTokens / mask.world_size);
    const Sequence typical{.queries = {.length = queries},
                           .keys = {.length = keys},
                           .offset = keys * mask.world_size - queries};
    keys_ = mask.keys_of(typical, queries / 2).size();
    skewed_ = 2 * mask.keys_of(typical, 0).size() < mask.keys_of(typical, queries - 1).size();
    slabs_in_column_ = ceil_div(queries, kSlabRows / heads_);
    columns_ = 1.0 * batch.size * batch.heads / heads_;
  }

  [[nodiscard]] int heads() const { return heads_; }

  /// The last items cost more than twice the first, as under a causal mask.
  [[nodiscard]] bool skewed() const { return skewed_; }

  /// The time to run with `config`, in units of one slab times one key.
  [[nodiscard]] double time_with(const ForwardConfig& config,
                                 const Architecture& architecture) const {
    const double share = columns_ * slabs_in_column_ / multiprocessors_;
    const double waves = columns_ * ceil_div(slabs_in_column_, config.slabs) / multiprocessors_;
    const int tile = lesser(config.slabs, slabs_in_column_);
    const double busiest = skewed_ ? std::max(share, 2.0 * tile) + tile / 4.0
                                   : share + (std::ceil(waves) - waves) * tile;
    if (!architecture.is_hopper()) {
      // A block's spare rows cost as much as the others, and one slab waits for shared memory.
      const double spare = packed_ ? (config.slabs - 1) / 2.0 : slabs_in_column_ % config.slabs;
      return busiest * (1 + spare / slabs_in_column_) * (config.slabs == 1 ? 1.15 : 1);
    }
    // As measured: an item's start and end cost as much as some keys, and two warpgroups cannot
    // hide the exponentials of a small head.
    if (config.slabs == 4) return busiest * (keys_ + 60) * 1.02;
    if (config.slabs == 3) return busiest * (keys_ + 110);
    return busiest * (keys_ + 110) * (config.value_dim <= 96 ? 1.2 : 1.04);
  }

 private:
  int multiprocessors_;
  int heads_;
  bool packed_;
  int keys_ = 0;  ///< That a typical query sees.
  bool skewed_ = false;
  int slabs_in_column_ = 0;
  double columns_ = 0;
};

}  // namespace

int typical_tokens(const Batch& batch, const Sequences& sequences) {
  return sequences.starts ? ceil_div(sequences.tokens, greater(batch.size, 1)) : sequences.tokens;
}

Tiling choose_tiling(const Call& call, const LayerKind& layer, int decode_tokens,
                     const Architecture& architecture, int multiprocessors) {
  // Beside the decode kernel, most sequences and about half of the multiprocessors are that one's.
  Batch batch = call.batch;
  if (decode_tokens > 0) {
    batch.queries.tokens = likely_longest_query(call);
    batch.size = 1;
  }
  // Under a variant, each head may have tiles of its own.
  const int heads = call.is_variant() ? 1 : heads_in_tile(batch);
  const bool shares_gpu = decode_tokens > 0 && architecture.is_hopper();
  const Workload workload(batch, call.visibility, heads, multiprocessors / (shares_gpu ? 2 : 1));
  ForwardConfig best;
  double best_time = HUGE_VAL;
  for (const int slabs : kSlabCounts) {
    const std::optional<ForwardConfig> config = fit(layer, slabs, architecture);
    if (!config || workload.time_with(*config, architecture) >= best_time) continue;
    best = *config;
    best_time = workload.time_with(best, architecture);
    if (layer.batch_invariant) break;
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
                    .tile = {.heads = workload.heads(),
                             .slab_tokens = kSlabRows / workload.heads(),
                             .slabs = best.slabs},
                    .section_items = workload.skewed() || call.sparsity ? 2 * blocks : blocks / 2,
                    .min_tokens = decode_tokens + 1};
  return tiling;
}

std::vector<ForwardConfig> forward_configs(const LayerKind& layer,
                                           const Architecture& architecture) {
  std::vector<ForwardConfig> configs;
  for (const int slabs : kSlabCounts) {
    if (const auto config = fit(layer, slabs, architecture)) configs.push_back(*config);
    if (layer.batch_invariant && !configs.empty()) break;
  }
  return configs;
}

}  // namespace onepass::cuda
