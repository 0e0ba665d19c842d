// The forward kernel's shared memory: the rings between the producer warps and the consumers.
#pragma once

#include "cuda/kernels/common/assignment.cuh"
#include "cuda/kernels/common/shared_tile.cuh"
#include "cuda/kernels/common/sparse_blocks.cuh"
#include "cuda/kernels/sm90/bias_ring.cuh"
#include "cuda/kernels/sm90/quad_exchange.cuh"
#include "cuda/kernels/sm90/sync.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
struct SharedState
    : BiasRing<SharedTile<kSlabRows, kConfig.key_rows>[kConfig.slabs], kConfig.bias_stages> {
  static constexpr bool kHasBiasTiles = kConfig.bias_stages > 0;
  static constexpr int kNoteSlots = kVariant.sparse ? 8 : 1;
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
  using NoteCursor = RingCursor<BlockNote, kNoteSlots>;
  using QueryCursor = RingCursor<QueryTile, kQuerySlots>;
  using KeyCursor = RingCursor<KeyTile, kKeySlots>;
  using ValueCursor = RingCursor<ValueTile, kKeySlots>;

  QueryTile query_tiles[kQuerySlots];  ///< The slabs of an item take neighbouring slots.
  KeyTile key_tiles[kKeySlots];
  ValueTile value_tiles[kKeySlots];
  QuadExchange<kConfig.store_words()> exchanges[kConsumerWarps];
  Work assignment_slots[kAssignmentSlots];
  BlockNote note_slots[kNoteSlots];  ///< Under a sparse mask: which block comes next.

  RingBarriers<kQuerySlots> query_barriers;
  RingBarriers<kKeySlots> key_barriers;
  RingBarriers<kKeySlots> value_barriers;
  RingBarriers<kAssignmentSlots> assignment_barriers;
  RingBarriers<kNoteSlots> note_barriers;
  RingBarriers<greater(kConfig.bias_stages, 1)> bias_barriers;
  Barrier item_wanted;  ///< The key loader is about to run out of work.

  WorkCursor assignments() { return {assignment_slots, assignment_barriers}; }
  QueryCursor queries(int slab = 0) { return {query_tiles, query_barriers, slab}; }
  KeyCursor keys() { return {key_tiles, key_barriers}; }
  ValueCursor values() { return {value_tiles, value_barriers}; }
  NoteCursor notes() { return {note_slots, note_barriers}; }
  auto biases() { return this->bias_cursor(bias_barriers); }

  /// The next block of an item that has `later_blocks` after it.
  static BlockNote take_note(NoteCursor& notes, int later_blocks) {
    if constexpr (!kVariant.sparse) return {.block = later_blocks};
    const BlockNote written = notes.acquire();
    const BlockNote note{uniform(written.block), uniform(written.coverages)};
    notes.release();
    return note;
  }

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
      if constexpr (kVariant.sparse) note_barriers.init(kConsumerWarps + (kHasBiasTiles ? 3 : 2));
      if constexpr (kHasBiasTiles) bias_barriers.init(kConsumerWarps, kSlabs);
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
