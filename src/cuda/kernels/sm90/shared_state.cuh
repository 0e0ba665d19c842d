// The forward kernel's shared memory: the rings between the producer warps and the consumers.
#pragma once

#include "cuda/kernels/common/assignment.cuh"
#include "cuda/kernels/common/block_softmax.cuh"
#include "cuda/kernels/common/shared_tile.cuh"
#include "cuda/kernels/common/sparse_blocks.cuh"
#include "cuda/kernels/sm90/optional_ring.cuh"
#include "cuda/kernels/sm90/quad_exchange.cuh"
#include "cuda/kernels/sm90/sync.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
struct SharedState {
  static constexpr bool kHasBiasTiles = kConfig.bias_stages > 0;
  /// Whether the warp that loads Q is free to gather small pages too.
  static constexpr bool kMayHelp = kConfig.gather && !kConfig.in_bytes() && kVariant.is_plain();
  static constexpr int kSlabs = kConfig.slabs;
  static constexpr int kConsumerWarps = kSlabs * kWarpgroupWarps;
  static constexpr int kLoaderWarps = 3;
  static constexpr int kTransposingWarps = 2;  ///< With float8, two of the loaders do that.
  static constexpr int kQuerySlots = kConfig.query_stages * kSlabs;
  static constexpr int kKeySlots = kConfig.key_stages;
  /// One being worked on, one for each block in flight, and one being looked up.
  static constexpr int kAssignmentSlots = kKeySlots + 2;

  using Work = Assignment<kSlabs>;
  using QueryTile = SharedTile<kSlabRows, kConfig.query_units()>;
  using KeyTile = SharedTile<kConfig.key_rows, kConfig.key_units()>;
  using LoadedValues = SharedTile<kConfig.key_rows, kConfig.value_units()>;
  /// In bytes, its rows are the columns of V, and then 8 that sum the probabilities.
  using ValueTile = SharedTile<kConfig.in_bytes() ? kConfig.product_columns() : kConfig.key_rows,
                               kConfig.in_bytes() ? kConfig.key_rows / 2 : kConfig.value_dim>;
  using RawValues = OptionalRing<LoadedValues, kConfig.raw_stages()>;
  using Biases = OptionalRing<SharedTile<kSlabRows, kConfig.key_rows>[kSlabs], kConfig.bias_stages>;
  /// Under a sparse mask: which block comes next.
  using Notes = OptionalRing<BlockNote, kVariant.sparse ? 8 : 0>;
  using WorkCursor = RingCursor<Work, kAssignmentSlots>;
  using QueryCursor = RingCursor<QueryTile, kQuerySlots>;
  using KeyCursor = RingCursor<KeyTile, kKeySlots>;
  using ValueCursor = RingCursor<ValueTile, kKeySlots>;

  QueryTile query_tiles[kQuerySlots];  ///< The slabs of an item take neighbouring slots.
  KeyTile key_tiles[kKeySlots];
  ValueTile value_tiles[kKeySlots];
  [[no_unique_address]] RawValues raw_value_tiles;
  [[no_unique_address]] Biases bias_tiles;
  QuadExchange<kConfig.store_words()> exchanges[kConsumerWarps];
  PerRow<RowScale> row_scale_slots[greater(kConfig.scaled_threads(), 1)];
  Work assignment_slots[kAssignmentSlots];
  Notes note_slots;

  RingBarriers<kQuerySlots> query_barriers;
  RingBarriers<kKeySlots> key_barriers;
  RingBarriers<kKeySlots> value_barriers;
  RingBarriers<kAssignmentSlots> assignment_barriers;
  typename RawValues::Barriers raw_value_barriers;
  typename Biases::Barriers bias_barriers;
  Notes::Barriers note_barriers;
  Barrier item_wanted;  ///< The key loader is about to run out of work.

  WorkCursor assignments() { return {assignment_slots, assignment_barriers}; }
  QueryCursor queries(int slab = 0) { return {query_tiles, query_barriers, slab}; }
  KeyCursor keys() { return {key_tiles, key_barriers}; }
  ValueCursor values() { return {value_tiles, value_barriers}; }
  typename RawValues::Cursor raw_values() { return raw_value_tiles.cursor(raw_value_barriers); }
  typename Biases::Cursor biases() { return bias_tiles.cursor(bias_barriers); }
  Notes::Cursor notes() { return note_slots.cursor(note_barriers); }

  static auto& q_in(QueryTile& tile) { return tile.template columns<kConfig.key_units()>(0); }
  static auto& dout_in(QueryTile& tile) {
    return tile.template columns<kConfig.value_dim>(kConfig.dout_column());
  }

  /// The calling thread's own, in bytes.
  PerRow<RowScale>& row_scales() { return row_scale_slots[thread_index() - kWarpgroupThreads]; }

  /// The calling warp's own.
  auto& exchange() { return exchanges[thread_index() / kWarpThreads - kWarpgroupWarps]; }

  /// The next block of an item that has `later_blocks` after it.
  template <typename Cursor>
  static BlockNote take_note(Cursor& notes, int later_blocks) {
    if constexpr (kVariant.sparse) {
      const BlockNote written = notes.acquire();
      const BlockNote note{uniform(written.block), uniform(written.coverages)};
      notes.release();
      return note;
    } else {
      return {.block = later_blocks};
    }
  }

  /// The whole block calls this.
  void init(const ForwardParams& params) {
    const int thread = thread_index();
    if (thread < kWarpThreads && elected())
      init_barriers(kMayHelp && params.has_small_pages() ? 2 : 1);

    // The copy engine fills more than half of a query tile. Spare rows take part in their warp's
    // votes, so old memory there could change its bits.
    const int loaded_rows = params.planner.tile.slab_tokens * params.planner.tile.heads;
    if (const int row = loaded_rows + thread / 8; row < kSlabRows) {
      for (QueryTile& tile : query_tiles) {
        for (auto& panel : tile.chunks) panel[row][thread % 8] = {};
      }
    }
    if constexpr (kConfig.in_bytes()) {
      const int row = 2 * kConfig.value_units() + thread / 8;
      for (ValueTile& tile : value_tiles) {
        if (row >= kConfig.product_columns()) break;
        for (unsigned& word : tile.chunks[0][row][thread % 8].word) word = BlockSoftmax::kQuarters;
      }
    }
    publish_to_async_units();
    sync_block();
  }

 private:
  void init_barriers(int gathering_warps) {
    assignment_barriers.init(kConsumerWarps + kLoaderWarps);
    query_barriers.init(kWarpgroupWarps, kConfig.sums_dq ? 2 : 1);
    const int load_arrivals = kConfig.gather ? gathering_warps * kWarpThreads : 1;
    key_barriers.init(kConsumerWarps, load_arrivals);
    value_barriers.init(kConsumerWarps, kConfig.transposes() ? kTransposingWarps : load_arrivals);
    raw_value_barriers.init(kTransposingWarps, load_arrivals);
    bias_barriers.init(kConsumerWarps, kSlabs);
    note_barriers.init(kConsumerWarps + (kConfig.transposes() ? 1 : 2) + (kHasBiasTiles ? 1 : 0));
    item_wanted.init(1);
  }
};

}  // namespace onepass::cuda
