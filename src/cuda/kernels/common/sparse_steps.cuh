// The steps that a backward work item takes. Under a sparse mask, each lies in one tile of the map.
#pragma once

#include "core/portable/key_planner.hpp"
#include "cuda/kernels/common/variant.cuh"

namespace onepass::cuda {

inline unsigned block_of(const KeyItem& item) {
  static_assert(kTileKeys == kItemKeys);
  return static_cast<unsigned>(item.keys.begin) / kTileKeys;
}

/// Goes through the steps of an item that the mask does not hide. One whole warp does this, in
/// windows of 32 of the planner's steps, of which each lane has one.
class StepWalk {
 public:
  /// Moves to the next step, which must exist. Returns whether that is in a new window.
  bool advance(const KeyPlanner& planner, const TileMap& map, const KeyItem& item) {
    if constexpr (!kVariant.sparse) return ++index_ % kWarpThreads == 0;
    left_ &= left_ - 1;
    const bool is_new = left_ == 0;
    while (left_ == 0) {
      index_ = (index_ | (kWarpThreads - 1)) + 1;
      sync_warp();  // The item is read again, so that it is not held in registers.
      Coverage coverage = Coverage::kHidden;
      if (lanes_index() < planner.steps_in(item)) {
        const KeyStep step = planner.step(item, lanes_index());
        coverage = map.row_at(item.sequence, step.head, step.queries.begin)[block_of(item)];
      }
      left_ = lanes_where(coverage != Coverage::kHidden);
      partial_ = lanes_where(coverage == Coverage::kPartial);
    }
    index_ = (index_ & -kWarpThreads) + highest_bit(left_ & -left_);
    return is_new;
  }

  /// As the planner numbers the steps.
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int lanes_index() const { return (index_ & -kWarpThreads) + lane_index(); }
  [[nodiscard]] bool is_partial() const { return (partial_ & left_ & -left_) != 0; }

  /// Negative if the lane's step is past or hidden.
  [[nodiscard]] int steps_to_lanes_own() const {
    if constexpr (!kVariant.sparse) return lanes_index() - index_;
    return (left_ >> lane_index() & 1) == 0 ? -1 : count_bits(left_ & low_bits(lane_index()));
  }

 private:
  int index_ = -1;
  unsigned left_ = 0;  ///< The window's steps from this one on.
  unsigned partial_ = 0;
};

/// Drops the tiles at either end of `item` that none of its heads visits, and returns how many
/// steps it takes. One whole warp calls this.
inline int trim_to_visited(KeyItem& item, const KeyPlanner& planner, const TileMap& map) {
  int count = 0;
  Range kept{.begin = item.tiles.end, .end = item.tiles.begin};
  const int heads = planner.part_heads();
#pragma unroll 1
  for (int head = item.first_head; head < item.first_head + heads; ++head) {
    const TileSheet sheet = map.sheet(item.sequence, head);
#pragma unroll 2
    for (int tile = item.tiles.begin + lane_index(); tile < item.tiles.end; tile += kWarpThreads) {
      if (sheet.row(kIsHopper ? tile
                              : tile * planner.tile_queries() / kTileQueries)[block_of(item)] ==
          Coverage::kHidden)
        continue;
      ++count;
      kept = {lesser(kept.begin, tile), greater(kept.end, tile + 1)};
    }
  }
  sync_warp();
  item.tiles = {least_of_lanes(kept.begin), -least_of_lanes(-kept.end)};
  sync_warp();
  return sum_of_lanes(count);
}

/// Where the planner would put the item in the sum for a step's dQ, less the hidden tiles.
inline TermPlace place_among_visited(const KeyPlanner& planner, const TileMap& map,
                                     const KeyItem& item, const KeyStep& step) {
  if constexpr (!kVariant.sparse) return planner.place_in_queries(item, step);
  const TileRow row = map.row_at(item.sequence, step.head, step.queries.begin);
  return planner.place_in_queries(item, step, [&](Range blocks) {
    if (kIsHopper || planner.item_keys() == kTileKeys) return row.count_visited(blocks);
    // A tile has an even block and an odd one.
    return row.count_visited({(blocks.begin + 1) / 2, (blocks.end + 1) / 2}) +
           row.count_visited({blocks.begin / 2, blocks.end / 2});
  });
}

}  // namespace onepass::cuda
