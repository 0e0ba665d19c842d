#include "cuda/backward_tiling.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "cuda/variant.hpp"
#include "cuda/warp_tiling.hpp"
#include "cuda/workload.hpp"

namespace onepass::cuda {
namespace {

bool fits(const BackwardConfig& config) {
  constexpr int kSpareRegisters = 32;
  return config.tile_registers() + kSpareRegisters <= config.key_registers() &&
         config.shared_bytes() <= kSharedBytes;
}

/// Spends what room is left on deeper rings, the most useful first.
BackwardConfig grown(BackwardConfig config, const LayerKind& layer) {
  const auto raise = [&](int& field, int value) {
    const int before = std::exchange(field, value);
    if (!fits(config)) field = before;
  };
  raise(config.query_stages, 2);
  raise(config.dout_stages, 2);
  if (has_bias_tiles(layer)) {
    raise(config.bias_stages, 1);
    raise(config.bias_stages, 2);
  }
  if (config.sums_dq) raise(config.dscore_stages, 2);
  raise(config.key_stages, 2);
  raise(config.query_stages, 3);
  if (config.sums_dk) raise(config.value_stages, 2);
  if (config.sums_dq) raise(config.dscore_stages, 3);
  raise(config.dout_stages, 3);
  return config;
}

/// A sequence of the mean lengths, as far as the host knows them.
class TypicalSequence {
 public:
  explicit TypicalSequence(const Call& call) {
    const auto mean_length = [&](const Sequences& rows) {
      return greater(typical_tokens(call.batch, rows), 1);
    };
    const Batch batch{.size = 1,
                      .queries = {.tokens = mean_length(call.batch.queries)},
                      .keys = {.tokens = mean_length(call.batch.keys)}};
    // Past its prefix, such a mask is causal.
    Visibility visibility = call.visibility;
    if (call.sparsity && call.sparsity->pattern.kind == PatternKind::kPrefix) visibility.right = 0;
    const auto tiles_of = [&](int key) {
      return ceil_div(visibility.queries_of(batch[0], key).size() + kItemKeys / 2, kSlabRows);
    };
    all_tiles = ceil_div(batch.queries.tokens, kSlabRows);
    blocks = ceil_div(batch.keys.tokens, kItemKeys);
    const int first = tiles_of(0);
    const int middle = tiles_of(batch.keys.tokens / 2);
    mean_tiles = middle;
    most_tiles = std::max(first, middle);
  }

  /// The first blocks cost much more than the others, as under a causal mask.
  [[nodiscard]] bool skewed() const { return 2 * most_tiles > 3 * mean_tiles; }

  /// Each block is seen by a small share of the queries, as under a window.
  [[nodiscard]] bool banded() const { return 2 * most_tiles < all_tiles; }

  int blocks = 0;
  int all_tiles = 0;
  double mean_tiles = 0;  ///< Of 64 queries, that see a block.
  double most_tiles = 0;
};

/// Keeps a column's items far enough apart not to wait, and near enough to find each other's tiles
/// in the cache. The time between two tickets grows with an item's heads.
KeyOrder order_for(const Call& call, int part_heads, const Architecture& architecture,
                   int multiprocessors) {
  const TypicalSequence typical(call);
  if (typical.banded()) return {};
  // The cache holds less than two steps of every multiprocessor's tiles, if they are this wide.
  // Elsewhere than on Hopper such items have half the keys, and would wait if they came nearer.
  if (architecture.is_hopper() && call.head_dim + call.value_dim > 384) {
    return {.final_items = typical.skewed() ? multiprocessors : 0,
            .section_items = ceil_div(multiprocessors, 2 * part_heads)};
  }
  if (!typical.skewed()) return {.section_items = ceil_div(multiprocessors, part_heads)};
  // With several heads, the items of a rising column would drift apart.
  return {.final_items = 2 * multiprocessors,
          .section_items = part_heads == 1 ? 0 : ceil_div(2 * multiprocessors, part_heads)};
}

BackwardConfig smallest_for(const LayerKind& layer) {
  return {.dtype = layer.dtype,
          .head_dim = round_up(layer.head_dim, 16),
          .value_dim = round_up(layer.value_dim, 16),
          .softcap = layer.softcap,
          .alibi = layer.alibi,
          .score_function = layer.score_function != nullptr,
          .bias_gradient = layer.bias_gradient};
}

/// Steps of twice the queries share each step's fixed costs, which matters most to small heads.
std::optional<BackwardConfig> with_long_steps(const LayerKind& layer,
                                              const Architecture& architecture) {
  BackwardConfig config = smallest_for(layer);
  config.query_rows *= 2;
  const bool is_small = greater(config.head_dim, config.value_dim) <= kPanelColumns;
  if (!is_small || adjusts_scores(layer) || !variant_config(layer).is_plain()) {
    return std::nullopt;
  }
  return architecture.is_hopper() ? grown(config, layer) : fit_warps(config, layer, architecture);
}

std::vector<BackwardConfig> with_short_steps(const LayerKind& layer,
                                             const Architecture& architecture,
                                             bool sums_dq = true) {
  BackwardConfig whole = smallest_for(layer);
  whole.sums_dq = sums_dq;
  if (!architecture.is_hopper()) return {fit_warps(whole, layer, architecture)};
  if (fits(whole)) return {grown(whole, layer)};
  BackwardConfig values = whole;
  BackwardConfig others = whole;
  values.sums_dq = values.sums_dk = false;
  others.sums_dv = false;
  return {grown(others, layer), grown(values, layer)};  // The shorter fills the longer's tail.
}

/// Whether blocks of keys may reach a tile of queries at uneven times, or all at once, and so wait
/// for their turns. Under a causal mask, documents come as evenly as one sequence does.
bool may_wait_for_turns(const LayerKind& layer, bool is_causal) {
  const bool has_runs = layer.mask == MaskKind::kDocuments || layer.mask == MaskKind::kIntervals;
  return layer.mask == MaskKind::kBlocks || layer.mask_function != nullptr ||
         (has_runs && !is_causal);
}

}  // namespace

std::optional<ForwardConfig> dq_pass_config(const LayerKind& layer,
                                            const Architecture& architecture, bool is_causal) {
  const bool only_masks = !adjusts_scores(layer) && !layer.dropout;
  const int widest = greater(layer.head_dim, layer.value_dim);
  if (!architecture.is_hopper() || !only_masks || widest > kWidestProduct ||
      !may_wait_for_turns(layer, is_causal)) {
    return std::nullopt;
  }
  return ForwardConfig{.dtype = layer.dtype,
                       .key_dtype = layer.dtype,
                       .head_dim = round_up(layer.head_dim, 16),
                       .value_dim = round_up(layer.value_dim, 16),
                       .sums_dq = true,
                       .slabs = kBandRows,
                       .key_rows = kTileKeys,
                       .key_stages = widest <= kPanelColumns ? 3 : 2,
                       .query_stages = widest <= kPanelColumns ? 2 : 1};
}

std::vector<BackwardConfig> backward_configs(const LayerKind& layer,
                                             const Architecture& architecture) {
  std::vector<BackwardConfig> configs;
  if (!dq_pass_config(layer, architecture, /*is_causal=*/true)) {
    configs = with_short_steps(layer, architecture);
  }
  if (dq_pass_config(layer, architecture, /*is_causal=*/false)) {
    configs.push_back(with_short_steps(layer, architecture, /*sums_dq=*/false).front());
  }
  if (const auto config = with_long_steps(layer, architecture)) configs.push_back(*config);
  return configs;
}

LayerKind backward_layer(const BackwardCall& call) {
  LayerKind layer = common_layer(call.forward);
  layer.bias_gradient = static_cast<bool>(call.dbias);
  return layer;
}

std::vector<BackwardConfig> choose_configs(const Call& call, const LayerKind& layer,
                                           const Architecture& architecture) {
  // Where few queries see a block, long steps would be half empty.
  constexpr int kFewestTiles = 8;
  const auto config = with_long_steps(layer, architecture);
  if (config && TypicalSequence(call).most_tiles >= kFewestTiles) return {*config};
  const bool has_dq_pass =
      dq_pass_config(layer, architecture, call.visibility.right == 0).has_value();
  return with_short_steps(layer, architecture, !has_dq_pass);
}

int item_keys_of(const BackwardConfig& config, const Architecture& architecture) {
  return architecture.is_hopper() ? kItemKeys : GradientShape{config}.item_keys();
}

int parts_of_group(const Call& call) {
  constexpr double kMultiprocessors = 132;
  // In steps: an item's start and end, and one term of the sums for dK and dV.
  constexpr double kItemCost = 2;
  constexpr double kTermCost = 1.5;
  const Batch& batch = call.batch;
  const TypicalSequence typical(call);

  // Items of one head can rise, which long ones gain more from than their sums cost. Most of a
  // packed batch's work is in sequences far longer than the mean.
  constexpr int kLongItemTiles = 32;
  if (typical.skewed() && typical.mean_tiles * (batch.keys.starts ? 3 : 1) >= kLongItemTiles) {
    return batch.group;
  }

  const auto time_with = [&](int parts) {
    const auto item_time = [&](double tiles) {
      return tiles * batch.group / parts + kItemCost + (parts > 1 ? kTermCost : 0);
    };
    const double waves =
        1.0 * batch.size * batch.kv_heads() * typical.blocks * parts / kMultiprocessors;
    const double spread =
        (typical.skewed() ? waves : std::ceil(waves)) * item_time(typical.mean_tiles);
    return std::max(spread, item_time(typical.most_tiles)) + (parts - 1) * kTermCost;
  };
  constexpr int kMostParts = 64;
  int best = 1;
  for (int parts = 2; parts <= lesser<int>(batch.group, kMostParts); ++parts) {
    if (batch.group % parts == 0 && time_with(parts) < 0.95 * time_with(best)) best = parts;
  }
  return best;
}

KeyPlanner plan_backward(const Call& call, const BackwardConfig& config,
                         const Architecture& architecture, int multiprocessors) {
  const int parts = parts_of_group(call);
  // Without dQ no item waits, so those of one column go together, the first and longest first.
  const bool is_unordered = config.sums_dk && !config.sums_dq;
  const KeyOrder order =
      is_unordered ? KeyOrder{.section_items = 1}
                   : order_for(call, call.batch.group / parts, architecture, multiprocessors);
  return {call.batch, call.visibility, config.query_rows,
          parts,      order,           item_keys_of(config, architecture)};
}

}  // namespace onepass::cuda
