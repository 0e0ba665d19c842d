// Finds a prefill block's work items and loads their tiles. Every warp takes part, between its
// products, because a warp that only loaded would hold as many registers as one that multiplies.
#pragma once

#include "cuda/kernels/common/assignment.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/common/sparse_blocks.cuh"
#include "cuda/kernels/sm80/block_loader.cuh"

namespace onepass::cuda {

/// The whole block calls each function that is not const. `later` is how many of the item's blocks
/// come after the one in hand.
template <ForwardConfig kConfig>
class PrefillFeed {
 public:
  static constexpr int kWarpSlabs = PrefillShape{kConfig}.warp_slabs();

  struct Work : Assignment<kConfig.slabs> {
    SparseBand<kConfig.key_rows> band;  ///< Under a sparse mask.
  };

  struct Shared {
    SharedTile<kConfig.slabs * kSlabRows, kConfig.head_dim> queries;
    SharedTile<kConfig.key_rows, kConfig.head_dim> keys;
    SharedTile<kConfig.key_rows, kConfig.value_dim> values;
    /// The item in hand, the next, and the last, which slower warps may still be storing.
    Work works[3];
    RunWindow runs[kWarpThreads];
  };

  PrefillFeed(Shared& shared, const ForwardParams& params)
      : shared_(shared), params_(params), schedule_(params, shared.runs) {}

  /// The warp's first row in the tile of queries. Its next slab's rows are 64 further on.
  static int first_row() { return thread_index() / kWarpThreads * kWarpRows; }

  /// Of the item in hand. 0 if none is left.
  [[nodiscard]] int blocks() const { return uniform(work().blocks); }
  [[nodiscard]] const WorkItem& item() const { return work().item; }
  [[nodiscard]] const Slab& slab(int index) const { return slab_of(work(), index); }

  /// From the start of block 0.
  [[nodiscard]] int keys() const {
    return uniform(item().keys.end - first_key_of<kConfig>(item(), 0));
  }

  /// Of all the warp's slabs.
  [[nodiscard]] Range unmasked_blocks() const {
    const Range& first = slab(0).unmasked_blocks;
    const Range& last = slab(kWarpSlabs - 1).unmasked_blocks;
    return {uniform(greater(first.begin, last.begin)), uniform(lesser(first.end, last.end))};
  }

  void start() {
    if (is_finder()) {
      schedule_.start();
      find_next();
    }
    sync_block();
    load_next_item();
    advance();
  }

  void advance() { slot_ = next_slot(); }

  /// Waits for the next block's K, and starts to load its V.
  BlockNote await_keys(int later) {
    if (later <= kDrawAheadBlocks && is_finder()) {
      if (later == kDrawAheadBlocks) schedule_.draw();
      if (later == lesser(blocks(), kDrawAheadBlocks) - 1) find_next();
    }
    const BlockNote note = coming(later);
    if (later > 0) look_ahead(work(), later - 1);
    finish_copies();
    sync_block();
    loader_.load_values(shared_.values, params_, item(), note.block, coming(later - 1).block);
    return note;
  }

  /// Waits for the block's V, and starts to load the next K, which may be the next item's.
  void await_values(int later) {
    finish_copies();
    sync_block();
    if (later > 0) {
      loader_.load_keys(shared_.keys, params_, item(), coming(later - 1).block);
    } else {
      load_next_item();
    }
  }

 private:
  static bool is_finder() { return any_lane(thread_index() == 0); }

  static const Slab& slab_of(const Work& work, int index) {
    return work.slabs[kWarpSlabs < kConfig.slabs ? first_row() / kSlabRows : index];
  }

  [[nodiscard]] const Work& work() const { return shared_.works[slot_]; }
  [[nodiscard]] int next_slot() const { return slot_ == 2 ? 0 : slot_ + 1; }

  /// Under a sparse mask, every warp walks through the band's tiles, one block ahead.
  void look_ahead(const Work& work, int later) {
    if constexpr (kVariant.sparse) {
      const BlockNote note = work.band.next(cursor_, later);
      coming_ = {uniform(note.block), uniform(note.coverages)};
    }
  }

  [[nodiscard]] BlockNote coming(int later) const {
    return kVariant.sparse ? coming_ : BlockNote{.block = later};
  }

  /// For one warp.
  void find_next() {
    Work& next = shared_.works[next_slot()];
    if (!schedule_.seek()) {
      next.blocks = 0;
      schedule_.finish();
      return;
    }
    WorkItem item = schedule_.item();
    const auto blocks = blocks_of<kConfig>(item, params_);
    next.item = item;
    next.blocks = blocks.count();
    if constexpr (kVariant.sparse) next.band = blocks;
    if (any_lane(blocks.count() <= kDrawAheadBlocks)) schedule_.draw();
    sync_warp();
    unsigned first_slab = 0;
    divide_among_slabs<kConfig>(next, params_.planner, first_slab);
  }

  void load_next_item() {
    const Work& next = shared_.works[next_slot()];
    const int later = uniform(next.blocks) - 1;
    if (later < 0) return;
    look_ahead(next, later);
    loader_ = {params_, next.item, coming(later).block};
    load_queries(next);
    loader_.load_keys(shared_.keys, params_, next.item, coming(later).block);
  }

  /// Each warp loads its own rows. Spare ones take part in its votes, so they must be zeros.
  void load_queries(const Work& work) {
    const Span& span = work.item.sequence.queries;
    const Slab& slab = slab_of(work, lane_index() / kWarpRows % kWarpSlabs);
    const Row row =
        row_at(params_, work.item, slab, first_row() % kSlabRows + lane_index() % kWarpRows);
    const char* own_row =
        row.query < lesser(slab.queries.end, span.length)
            ? params_.query_rows.bytes.row<char>(span.batch, span.first_row + row.query, row.head)
            : nullptr;
    unrolled<kWarpSlabs>([&](int index) {
      gather_rows<true>(shared_.queries, first_row() + index * kSlabRows, own_row,
                        index * kWarpRows, params_.query_rows);
    });
  }

  Shared& shared_;
  const ForwardParams& params_;
  Schedule<ForwardParams, RunWindow&> schedule_;  ///< Only the first warp's is used.
  BlockLoader<kConfig> loader_;
  int slot_ = 0;
  BandCursor cursor_;
  BlockNote coming_{};
};

}  // namespace onepass::cuda
