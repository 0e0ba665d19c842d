#include "cuda/workload.hpp"

#include <algorithm>
#include <cmath>

namespace onepass::cuda {

int typical_tokens(const Batch& batch, const Sequences& sequences) {
  return sequences.starts ? ceil_div(sequences.tokens, greater(batch.size, 1)) : sequences.tokens;
}

Workload::Workload(const Batch& batch, const Visibility& mask, int heads,
                   const Architecture& architecture, int multiprocessors)
    : multiprocessors_(multiprocessors),
      is_hopper_(architecture.is_hopper()),
      packed_(batch.queries.starts && batch.size > 1) {
  const int queries = greater(typical_tokens(batch, batch.queries), 1);
  const int keys = lesser(typical_tokens(batch, batch.keys), kMaxTokens / mask.world_size);
  const Sequence typical{.queries = {.length = queries},
                         .keys = {.length = keys},
                         .offset = keys * mask.world_size - queries};
  keys_ = mask.keys_of(typical, queries / 2).size();
  most_keys_ = mask.keys_of(typical, queries - 1).size();
  skewed_ = 2 * mask.keys_of(typical, 0).size() < most_keys_;
  slabs_in_column_ = ceil_div(queries, kSlabRows / heads);
  columns_ = 1.0 * batch.size * batch.heads / heads;
}

KeySplit Workload::best_split(const ForwardConfig& config, int most_parts) const {
  constexpr int kLeastKeys = 1024;  // With fewer, the gain is within the error of the estimate.
  const double waves = tiles(config) / (multiprocessors_ * config.resident_blocks);
  if (waves == 0 || waves >= 1 || keys_ < kLeastKeys) return {};

  const auto gain = [&](int keys, int parts) {
    return time_for(keys, config, 1) - time_for(keys, config, parts);
  };
  int best = 1;
  for (const int filled_waves : {1, 2, 3}) {
    const int parts =
        std::min({static_cast<int>(filled_waves / waves), keys_ / config.key_rows, most_parts});
    if (gain(keys_, parts) > gain(keys_, best)) best = parts;
  }
  if (best == 1) return {};
  // `keys_` may be only a cache's capacity. The gain is linear in the keys, and starts as a loss.
  const double break_even = keys_ * gain(0, best) / (gain(0, best) - gain(keys_, best));
  return {.parts = best, .min_keys = greater(static_cast<int>(break_even), kLeastKeys)};
}

double Workload::tiles(const ForwardConfig& config) const {
  return columns_ * ceil_div(slabs_in_column_, config.slabs);
}

double Workload::slowdown(const ForwardConfig& config) const {
  if (!is_hopper_) {
    // A block's spare rows cost as much as the others, and one slab waits for shared memory.
    const double spare = packed_ ? (config.slabs - 1) / 2.0 : slabs_in_column_ % config.slabs;
    return (1 + spare / slabs_in_column_) * (config.slabs == 1 ? 1.15 : 1);
  }
  // As measured: two warpgroups cannot hide the exponentials of a small head.
  if (config.slabs == 2) return config.value_dim <= 96 ? 1.2 : 1.04;
  // Items of two slabs run side by side only where each has one block, and four warpgroups.
  const bool idles =
      !packed_ && slabs_in_column_ == 2 && (config.slabs == 3 || most_keys_ > config.key_rows);
  return (config.slabs == 4 ? 1.02 : 1) * (idles ? 2 : 1);
}

double Workload::time_for(int keys, const ForwardConfig& config, int parts) const {
  // The slabs of the mean multiprocessor, and of the one that has the most.
  const double share = columns_ * parts * slabs_in_column_ / multiprocessors_;
  const double waves = tiles(config) * parts / multiprocessors_;
  const int tile = lesser(config.slabs, slabs_in_column_);
  const double busiest = skewed_ ? std::max(share, 2.0 * tile) + tile / 4.0
                                 : share + (std::ceil(waves) - waves) * tile;

  // As measured: an item's start and end cost as much as some keys, and so does a merge.
  // Parts balance worse than whole tiles.
  const int overhead = config.slabs == 4 ? 60 : 110;
  if (parts == 1) return busiest * (keys + overhead) * slowdown(config);
  const double part_keys = 1.0 * keys / parts + config.key_rows / 2.0;
  const double merge = 170e3 / (config.head_dim + config.value_dim) + 250 * share;
  return busiest * (part_keys + overhead) * slowdown(config) * 1.15 + merge;
}

}  // namespace onepass::cuda
