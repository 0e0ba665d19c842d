// Finds a prefill block's work items and loads their tiles. Every warp takes part, between its
// products, because a warp that only loaded would hold as many registers as one that multiplies.
#pragma once

#include "cuda/kernels/common/assignment.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/common/sparse_blocks.cuh"
#include "cuda/kernels/sm80/rows.cuh"
#include "cuda/kernels/sm80/shapes.cuh"

namespace onepass::cuda {

/// The whole block calls each function that is not const. `later` is how many of the item's blocks
/// come after the one in hand.
template <ForwardConfig kConfig>
class PrefillFeed {
 public:
  static constexpr int kWarpSlabs = PrefillShape{kConfig}.warp_slabs();

  struct Work : Assignment<kConfig.slabs> {
    DenseRows keys;  ///< From the start of block 0.
    DenseRows values;
    int next_slot;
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

  PrefillFeed(Shared& shared, const ForwardParams& params) : shared_(shared), params_(params) {}

  /// The warp's first row in the tile of queries. Its next slab's rows are 64 further on.
  static int first_row() { return thread_index() / kWarpThreads * kWarpRows; }

  [[nodiscard]] const WorkItem& item() const { return work().item; }
  [[nodiscard]] const Slab& slab(int index) const { return slab_of(work(), index); }

  /// Whether a block has more than `count` keys.
  [[nodiscard]] bool has_over(int count, int block) const {
    return any_lane(work().keys.count - block * kConfig.key_rows > count);
  }

  /// Whether `Visibility` hides any of a block from one of the warp's slabs.
  [[nodiscard]] bool is_masked(int block) const {
    const Range first = slab(0).unmasked_blocks;
    const Range last = slab(kWarpSlabs - 1).unmasked_blocks;
    const Range unmasked{greater(first.begin, last.begin), lesser(first.end, last.end)};
    return any_lane(!unmasked.contains(block));
  }

  /// Of the item in hand. 0 if none is left.
  [[nodiscard]] int blocks() const { return uniform(work().blocks); }

  void start() {
    if (is_finder()) find(0, /*is_first=*/true);
    sync_block();
    load_item(work());
  }

  void advance() { slot_ = next_slot(); }

  /// A short item finds the next one at once, while its own first tiles are on their way.
  void begin_item() {
    if (is_finder() && blocks() <= kShortBlocks) find(next_slot(), /*is_first=*/false);
  }

  /// After a long item, one that was drawn sooner could wait while other multiprocessors run dry.
  void near_end(int later) {
    if (later == 1 && is_finder() && blocks() > kShortBlocks) find(next_slot(), /*is_first=*/false);
  }

  /// Waits for the next block's K, and starts to load its V.
  BlockNote await_keys(int later) {
    const BlockNote note = coming(later);
    const auto copy = coming_copy(params_.v.rows, work().values, item(), later);
    finish_copies();
    sync_block();
    copy.start(shared_.values);
    if (later > 0) look_ahead(work(), later - 1);
    return note;
  }

  /// Waits for the block's V, and starts to load the next K.
  void await_values(int later) {
    if constexpr (kConfig.gather || kConfig.value_dim <= 96) {
      finish_copies();
      sync_block();
      if (later > 0)
        coming_copy(params_.k.rows, work().keys, item(), later - 1).start(shared_.keys);
    } else {
      // After the last block this writes zeros. A branch here makes ptxas move a large output
      // between registers.
      const DenseRows rows{work().keys.first, later > 0 ? work().keys.count : -kMaxTokens};
      const auto copy = coming_copy(params_.k.rows, rows, item(), later - 1);
      finish_copies();
      sync_block();
      copy.start(shared_.keys);
    }
  }

  /// Starts to load the next item's Q and first K, once the last block's V has been waited for.
  void load_next_item() {
    finish_copies();  // Or those zeros could land on the new K.
    load_item(shared_.works[next_slot()]);
  }

 private:
  static constexpr int kThreads = PrefillShape{kConfig}.threads();
  static constexpr int kWarpKeys = kConfig.key_rows * kWarpThreads / kThreads;
  static constexpr int kShortBlocks = 4;
  using Gathered = GatheredCopy<kWarpKeys>;

  static bool is_finder() { return any_lane(thread_index() == 0); }

  static const Slab& slab_of(const Work& work, int index) {
    return work.slabs[kWarpSlabs < kConfig.slabs ? first_row() / kSlabRows : index];
  }

  [[nodiscard]] const Work& work() const { return shared_.works[slot_]; }
  [[nodiscard]] int next_slot() const { return uniform(work().next_slot); }

  /// Every warp reads a sparse mask's tiles, and the page table, one block ahead.
  void look_ahead(const Work& work, int later) {
    if constexpr (kVariant.sparse) {
      const BlockNote note = work.band.next(cursor_, later);
      coming_ = {uniform(note.block), uniform(note.coverages)};
    }
    if constexpr (kConfig.gather) {
      const int row = Gathered::first_row() + lane_index() % kWarpKeys;
      coming_key_ = {params_.planner.batch.pages, work.item.sequence.keys, work.item.keys,
                     first_key_of<kConfig>(work.item, coming(later).block) + row};
    }
  }

  [[nodiscard]] BlockNote coming(int later) const {
    return kVariant.sparse ? coming_ : BlockNote{.block = later};
  }

  [[nodiscard]] auto coming_copy(const CacheRows& source, const DenseRows& rows,
                                 const WorkItem& item, int later) const {
    if constexpr (kConfig.gather) {
      return Gathered{source, coming_key_.row_in<char>(params_.planner.batch.pages, source.bytes,
                                                       item.kv_head)};
    } else {
      return DenseCopy<kThreads>(source, rows, coming(later).block * kConfig.key_rows);
    }
  }

  /// For one warp.
  void find(int slot, bool is_first) {
    const ForwardParams& params = afresh(params_);
    Schedule<ForwardParams, RunWindow&> schedule(params, shared_.runs);
    is_first ? schedule.start() : schedule.draw();
    Work& next = shared_.works[slot];
    next.next_slot = slot == 2 ? 0 : slot + 1;
    if (!schedule.seek()) {
      next.blocks = 0;
      schedule.finish();
      return;
    }
    WorkItem item = schedule.item();
    const auto blocks = blocks_of<kConfig>(item, params);
    const Range tokens{.begin = first_key_of<kConfig>(item, 0), .end = item.keys.end};
    next.keys = DenseRows::of(params.k.rows, item.sequence.keys, item.kv_head, tokens);
    next.values = DenseRows::of(params.v.rows, item.sequence.keys, item.kv_head, tokens);
    next.item = item;
    next.blocks = blocks.count();
    if constexpr (kVariant.sparse) next.band = blocks;
    sync_warp();
    unsigned first_slab = 0;
    divide_among_slabs<kConfig>(next, params.planner, first_slab);
  }

  void load_item(const Work& next) {
    const int later = uniform(next.blocks) - 1;
    if (later < 0) return;
    look_ahead(next, later);
    load_queries(next);
    coming_copy(params_.k.rows, next.keys, next.item, later).start(shared_.keys);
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
  int slot_ = 0;
  BandCursor cursor_;
  BlockNote coming_{};
  KeyPlace coming_key_;  ///< This lane's, if the rows are gathered.
};

}  // namespace onepass::cuda
