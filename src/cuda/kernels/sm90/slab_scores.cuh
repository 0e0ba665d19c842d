// One warpgroup's way through a work item's key blocks: from the rings of Q and K to scores that
// the softmax can take. The prefill loops add the softmax and P·V.
//
// Blocks are visited last to first. The last holds the diagonal, whose scores are usually the
// largest and so make the best reference, and it is the only one that may be narrow.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/sm90/shared_state.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
class SlabScores {
 public:
  using Shared = SharedState<kConfig>;
  using Work = typename Shared::Work;

  SlabScores(Shared& shared, const ForwardParams& params, int warpgroup)
      : shared_(shared),
        params_(params),
        warpgroup_(warpgroup),
        turns_(warpgroup),
        queries_(shared.queries(warpgroup)),
        keys_(shared.keys()),
        values_(shared.values()),
        notes_(shared.notes()),
        biases_(shared.biases()),
        dropout_(first_dropout_stream(params.variant)) {}

  /// Moves to the first block that the slab sees. Without one, it is done with the item.
  bool begin(const Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    seen_keys_ = uniform(slab.keys);
    work_ = &work;
    later_ = uniform(work.blocks) - 1;
    unmasked_ = {uniform(slab.unmasked_blocks.begin), uniform(slab.unmasked_blocks.end)};
    if constexpr (!kVariant.is_plain()) {
      item_ = work.item;
      slab_.queries = {uniform(slab.queries.begin), slab.queries.end};
    }
    turns_.enable(!kConfig.in_bytes() && uniform(work.in_turns) != 0);

    // The last blocks may be hidden from this slab, and all are if it has no rows.
#pragma unroll 1
    for (; later_ >= 0 && (kVariant.sparse ? 0 : later_ * kKeys) >= seen_keys_; --later_) {
      turns_.take([] {});
      Shared::take_note(notes_, later_);
      keys_.skip();
      release_bias();
      values_.skip();
    }
    if (later_ < 0) {
      queries_.skip(kConfig.slabs);
      return false;
    }
    acquire_queries();
    return true;
  }

  /// The keys of that block that the slab may see.
  [[nodiscard]] int first_width() const { return seen_keys_ - later_ * kKeys; }

  void store(Accumulator<kConfig.value_dim>& output, const PerRow<float>& factor) {
    store_output<kConfig>(output, factor, shared_.exchange(), params_, item(), slab());
  }

  /// Moves to the next block, and returns how many come after it: -1 past the end.
  int advance() { return --later_; }

  [[nodiscard]] const WorkItem& item() const { return work_->item; }
  [[nodiscard]] const Slab& slab() const { return work_->slabs[warpgroup_]; }
  [[nodiscard]] int first_key() const { return first_key_of<kConfig>(item(), note_.block); }
  [[nodiscard]] bool is_masked() const { return !unmasked_.contains(note_.block); }

  template <typename Body>
  void in_turn(Body start_products) const {
    turns_.take(start_products);
  }

  void acquire_keys() {
    note_ = Shared::take_note(notes_, later_);
    if constexpr (kVariant.sparse) seen_ = seen_in<kConfig, kKeys>(params_, block_in_hand());
    acquire(keys_);
  }

  /// Starts Q·K for the block's first `kWidth` keys.
  template <int kWidth>
  void start(Accumulator<kWidth>& scores) {
    if constexpr (kConfig.queries_in_registers) {
      multiply_transposed_async(scores, held_queries_, keys_.slot());
    } else {
      multiply_transposed_async(scores, queries_.slot(), keys_.slot());
    }
  }

  /// Makes the block's Q·K again. `wgmma` would need the other three warps to agree, so this one
  /// multiplies its own rows.
  void recompute(Accumulator<kConfig.key_rows>& scores) {
    // The compiler must not know this zero, or it prepares for the loop in every block.
    const float zero = from_lane_xor(0, 1);
    scores.for_each([&](float& x, int, int) { x = zero; });
#pragma unroll 1
    for (int step = static_cast<int>(zero); step < kDepthSteps; ++step) {
      accumulate_step<kConfig.dtype>(scores, load_queries(step), keys_.slot(), step);
    }
  }

  void release_keys() {
    keys_.release();
    if (later_ == 0) queries_.release(kConfig.slabs);
  }

  template <int kWidth>
  void apply_options(Accumulator<kWidth>& scores) {
    if constexpr (Shared::kHasBiasTiles) {
      const auto bias = BiasFragments<kKeys>::of_queries(biases_.acquire()[warpgroup_],
                                                         params_.variant.bias, warps_row());
      finish_scores<kConfig>(scores, params_, block_in_hand(), bias, seen_);
    } else {
      finish_scores<kConfig>(scores, params_, block_in_hand(), BiasElements{params_.variant.bias},
                             seen_);
    }
  }

  /// The probabilities are summed, and will not be made again.
  template <int kWidth>
  void end_block(Accumulator<kWidth>& probabilities) {
    release_bias();
    if constexpr (kVariant.dropout) {
      draws_for<kConfig, kWidth>(params_, dropout_, block_in_hand())
          .drop_from(probabilities, kConfig.kept_weight());
    }
  }

  [[nodiscard]] typename Shared::ValueCursor& values() { return values_; }
  [[nodiscard]] const auto& acquire_values() const { return acquire(values_); }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepthSteps = kConfig.key_units() / kStepDepth;

  /// The warp's first row in the slab.
  static int warps_row() { return thread_index() / kWarpThreads % kWarpgroupWarps * kWarpRows; }

  template <typename Cursor>
  static const auto& acquire(const Cursor& tiles) {
    const auto& tile = tiles.acquire();
    if constexpr (kConfig.gather) publish_to_async_units();
    return tile;
  }

  void acquire_queries() {
    queries_.acquire();
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>([&](int step) { held_queries_.step[step] = load_queries(step); });
      pin(held_queries_);
    }
  }

  [[nodiscard]] Words<4> load_queries(int step) const {
    return load_matrices(queries_.slot().step_address(warps_row(), step).bytes);
  }

  void release_bias() {
    if constexpr (Shared::kHasBiasTiles) biases_.skip();
  }

  [[nodiscard]] SlabBlock block_in_hand() const {
    // Variants look at the item in each block, and shared memory is slow while products run.
    return {.item = kVariant.is_plain() ? item() : item_,
            .slab = kVariant.is_plain() ? slab() : slab_,
            .block = note_.block,
            .masked = is_masked(),
            .coverage = note_.coverage_at(slab_.queries.begin)};
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;
  typename Shared::Notes::Cursor notes_;
  typename Shared::Biases::Cursor biases_;
  DropoutStream dropout_;

  // The item in hand.
  const Work* work_ = nullptr;
  WorkItem item_;
  Slab slab_;
  int seen_keys_ = 0;
  Range unmasked_;
  Operand<kConfig.key_units()> held_queries_{};  ///< Unused unless `queries_in_registers`.

  // The block in hand.
  int later_ = 0;  ///< How many come after it.
  BlockNote note_{};
  SeenKeys<kKeys> seen_;
};

}  // namespace onepass::cuda
