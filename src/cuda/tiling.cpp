#include "cuda/tiling.hpp"

#include <numeric>

namespace onepass::cuda {
namespace {

/// Shared memory that is not tiles: barriers, assignments and the smallest output exchange.
constexpr int kBookkeepingBytes = 3 * 1024;

ForwardConfig config_for(const LayerKind& layer) {
  ForwardConfig config{.dtype = layer.dtype,
                       .head_dim = round_up(layer.head_dim, 16),
                       .value_dim = round_up(layer.value_dim, 8),
                       .softcap = layer.softcap,
                       .alibi = layer.alibi};
  config.slabs = config.value_dim <= 64 && config.head_dim <= 64 ? 3 : 2;
  const auto fits = [&] {
    return config.tile_shared_bytes() + kBookkeepingBytes <= kSharedBytes &&
           config.tile_registers() + 32 <= config.consumer_registers();
  };
  while (!fits()) config.key_rows -= 16;
  config.queries_in_registers = true;
  if (!fits()) config.queries_in_registers = false;
  if (config.slabs == 3) {
    config.key_stages = 4;
    config.query_stages = 3;
  }
  return config;
}

/// How many query heads share a tile. A count that does not divide a slab leaves rows spare, so it
/// is taken only where the queries are too few to fill the slabs anyway.
int heads_in_tile(const Batch& batch) {
  const int group = batch.group();
  const int even_heads = std::gcd(group, kSlabRows);
  if (group > kSlabRows) return even_heads;
  const int tokens = batch.queries.starts ? ceil_div(batch.queries.tokens, greater(batch.size, 1))
                                          : batch.queries.tokens;
  const auto slabs = [&](int heads) {
    return Offset{ceil_div(tokens, kSlabRows / heads)} * (group / heads);
  };
  return slabs(group) < slabs(even_heads) ? group : even_heads;
}

}  // namespace

ForwardConfig choose_config(const Call& call, int /*multiprocessors*/) {
  // The softmax needs a positive scale. ALiBi's kernel applies the scale first, so it takes any.
  return config_for({.dtype = call.dtype,
                     .head_dim = call.head_dim,
                     .value_dim = call.value_dim,
                     .softcap = call.scores.softcap > 0,
                     .alibi = call.scores.alibi_slopes || call.scores.scale <= 0});
}

std::vector<ForwardConfig> forward_configs(const LayerKind& layer) { return {config_for(layer)}; }

Planner make_planner(const Call& call, int slabs, int multiprocessors) {
  const int heads = heads_in_tile(call.batch);
  const Visibility& mask = call.visibility;
  const bool skewed =
      (mask.left == Visibility::kUnbounded) != (mask.right == Visibility::kUnbounded);
  return {.batch = call.batch,
          .visibility = mask,
          .tile = {.heads = heads, .slab_tokens = kSlabRows / heads, .slabs = slabs},
          .section_items = skewed ? 2 * multiprocessors : multiprocessors / 2};
}

}  // namespace onepass::cuda
