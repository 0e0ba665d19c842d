// The forward kernel's shared memory: four rings between the producer warps and the consumers.
#pragma once

#include "cuda/kernels/common/rows.cuh"
#include "cuda/kernels/common/shared_tile.cuh"
#include "cuda/kernels/sm90/quad_exchange.cuh"
#include "cuda/kernels/sm90/sync.cuh"

namespace onepass::cuda {

/// A work item, with all that the other warps would otherwise each work out from it.
template <int kSlabs>
struct alignas(16) Assignment {
  Slab slabs[kSlabs];
  WorkItem item;
  /// The item's key blocks, which are visited last to first. An item
  /// without keys has one empty block. 0 means that no item is left.
  int blocks;
  int in_turns;  ///< Nonzero if the warpgroups take `Turns`.
};

template <ForwardConfig kConfig>
struct SharedState {
  static constexpr int kSlabs = kConfig.slabs;
  static constexpr int kConsumerWarps = kSlabs * kWarpgroupWarps;
  static constexpr int kLoaderWarps = 3;
  static constexpr int kQuerySlots = kConfig.query_stages * kSlabs;
  static constexpr int kKeySlots = kConfig.key_stages;
  /// One being worked on, one for each block in flight, and one being looked up.
  static constexpr int kAssignmentSlots = kKeySlots + 2;

  using Work = Assignment<kSlabs>;
  using QueryTile = SharedTile<kSlabRows, kConfig.head_dim>;
  using KeyTile = SharedTile<kConfig.key_rows, kConfig.head_dim>;
  using ValueTile = SharedTile<kConfig.key_rows, kConfig.value_dim>;
  using WorkCursor = RingCursor<Work, kAssignmentSlots>;
  using QueryCursor = RingCursor<QueryTile, kQuerySlots>;
  using KeyCursor = RingCursor<KeyTile, kKeySlots>;
  using ValueCursor = RingCursor<ValueTile, kKeySlots>;

  QueryTile query_tiles[kQuerySlots];  ///< The slabs of an item take neighbouring slots.
  KeyTile key_tiles[kKeySlots];
  ValueTile value_tiles[kKeySlots];
  QuadExchange<kConfig.store_words()> exchanges[kConsumerWarps];
  Work assignment_slots[kAssignmentSlots];

  RingBarriers<kQuerySlots> query_barriers;
  RingBarriers<kKeySlots> key_barriers;
  RingBarriers<kKeySlots> value_barriers;
  RingBarriers<kAssignmentSlots> assignment_barriers;
  Barrier item_wanted;  ///< The key loader is about to run out of work.

  WorkCursor assignments() { return {assignment_slots, assignment_barriers}; }
  QueryCursor queries(int slab = 0) { return {query_tiles, query_barriers, slab}; }
  KeyCursor keys() { return {key_tiles, key_barriers}; }
  ValueCursor values() { return {value_tiles, value_barriers}; }

  /// The whole block calls this. The copy engine fills `loaded_rows` rows of a query tile,
  /// which is always more than half of it.
  void init(int loaded_rows) {
    const int thread = thread_index();
    if (thread < kWarpThreads && elected()) {
      assignment_barriers.init(kConsumerWarps + kLoaderWarps);
      query_barriers.init(kWarpgroupWarps);
      key_barriers.init(kConsumerWarps, kConfig.gather ? kWarpThreads : 1);
      value_barriers.init(kConsumerWarps, kConfig.gather ? kWarpThreads : 1);
      item_wanted.init(1);
    }

    // Spare rows take part in their warp's votes, so old memory there could change its bits.
    if (const int row = loaded_rows + thread / 8; row < kSlabRows) {
      for (QueryTile& tile : query_tiles) {
        for (auto& panel : tile.chunks) panel[row][thread % 8] = {};
      }
    }
    publish_to_async_units();
    sync_block();
  }
};

}  // namespace onepass::cuda
