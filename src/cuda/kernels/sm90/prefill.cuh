// The prefill loop of one warpgroup: 64 query rows against a work item's key blocks.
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
class PrefillLoop {
 public:
  using Shared = SharedState<kConfig>;
  using Work = typename Shared::Work;

  PrefillLoop(Shared& shared, const ForwardParams& params, int warpgroup)
      : shared_(shared),
        params_(params),
        warpgroup_(warpgroup),
        turns_(warpgroup),
        queries_(shared.queries(warpgroup)),
        keys_(shared.keys()),
        values_(shared.values()),
        softmax_(params.scores.to_bits) {}

  void run(const Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    const int keys = uniform(slab.keys);
    work_ = &work;
    block_ = uniform(work.blocks) - 1;
    unmasked_ = {uniform(slab.unmasked_blocks.begin), uniform(slab.unmasked_blocks.end)};
    turns_.enable(uniform(work.in_turns) != 0);

    // The last blocks may be hidden from this slab, and all are if it has no rows.
#pragma unroll 1
    for (; block_ >= 0 && block_ * kKeys >= keys; --block_) {
      turns_.take([] {});
      keys_.skip();
      values_.skip();
    }
    if (block_ < 0) return queries_.skip(kConfig.slabs);

    acquire_queries();
    output_ = {};
    PerRow<float> factor;
    if constexpr (kConfig.overlap) {
      factor = attend_overlapped();
    } else {
      factor = attend_in_sequence(keys - block_ * kKeys);
    }
    auto& exchange = shared_.exchanges[thread_index() / kWarpThreads - kWarpgroupWarps];
    store_output<kConfig.dtype>(output_, factor, exchange, params_, work.item, slab);
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepthSteps = kConfig.head_dim / kStepDepth;

  /// Each block's softmax hides under the P·V of the block before.
  PerRow<float> attend_overlapped() {
    Operand<kKeys> probabilities = first_block<kKeys>();
    while (--block_ >= 0) {
      Accumulator<kKeys> scores;
      acquire(keys_);
      turns_.take([&] {
        start_scores(scores);
        accumulate_async(output_, probabilities, acquire(values_));
      });
      wait_for<1>(scores);
      const Correction correction = exponentiate(scores);

      finish_values();  // The tensor cores own `output_` and `probabilities` until here.
      if (correction.needed) output_ *= correction.factor;
      probabilities = narrow<kConfig.dtype>(scores);
    }
    accumulate_async(output_, probabilities, acquire(values_));
    const PerRow<float> factor = close();
    finish_values();
    return factor;
  }

  /// One step after another. The other warpgroups keep the tensor cores busy.
  PerRow<float> attend_in_sequence(int first_width) {
    attend_to_first_block<kKeys>(first_width);
    while (--block_ >= 0) {
      Accumulator<kKeys> scores = multiply_keys<kKeys>();
      const Correction correction = exponentiate(scores);
      if (correction.needed) output_ *= correction.factor;
      multiply_values(narrow<kConfig.dtype>(scores));
    }
    return close();
  }

  /// Takes the narrowest form of the block that holds `width` keys.
  template <int kWidth>
  void attend_to_first_block(int width) {
    constexpr int kNarrower = kWidth - kConfig.width_step();
    if constexpr (kNarrower > 0) {
      if (width <= kNarrower) return attend_to_first_block<kNarrower>(width);
    }
    multiply_values(first_block<kWidth>());
  }

  template <int kWidth>
  Operand<kWidth> first_block() {
    Accumulator<kWidth> scores = multiply_keys<kWidth>();
    release_keys();
    apply_options(scores);
    softmax_.start(scores);
    return narrow<kConfig.dtype>(scores);
  }

  /// Turns a later block's scores into probabilities.
  Correction exponentiate(Accumulator<kKeys>& scores) {
    Correction correction;
    if constexpr (kConfig.invariant) {
      release_keys();
      apply_options(scores);
      return {.factor = softmax_.follow(scores), .needed = true};
    }
    while (true) {
      apply_options(scores);
      if (softmax_.absorb(scores, correction)) [[likely]] {
        break;
      }
      recompute(scores);
    }
    release_keys();
    return correction;
  }

  /// The softmax overflowed and the scores are lost. `wgmma` would need the other three warps to
  /// agree, so this one multiplies its own rows again.
  void recompute(Accumulator<kKeys>& scores) {
    // The compiler must not know this zero, or it prepares for the loop in every block.
    const float zero = from_lane_xor(0, 1);
    scores.for_each([&](float& x, int, int) { x = zero; });
#pragma unroll 1
    for (int step = static_cast<int>(zero); step < kDepthSteps; ++step) {
      accumulate_step<kConfig.dtype>(scores, load_queries(step), keys_.slot(), step);
    }
  }

  template <int kWidth>
  void apply_options(Accumulator<kWidth>& scores) {
    finish_scores<kConfig>(scores, params_, work_->item, work_->slabs[warpgroup_], block_,
                           /*masked=*/!unmasked_.contains(block_));
  }

  PerRow<float> close() {
    return close_softmax(softmax_, params_, work_->item, work_->slabs[warpgroup_]);
  }

  template <typename Cursor>
  static const auto& acquire(const Cursor& tiles) {
    const auto& tile = tiles.acquire();
    if constexpr (kConfig.gather) publish_to_async_units();
    return tile;
  }

  // Q·K.

  void acquire_queries() {
    queries_.acquire();
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>([&](int step) { held_queries_.step[step] = load_queries(step); });
      pin(held_queries_);
    }
  }

  [[nodiscard]] Words<4> load_queries(int step) const {
    const int warp = thread_index() / kWarpThreads % kWarpgroupWarps;
    return load_matrices(queries_.slot().step_address(warp * kWarpRows, step).bytes);
  }

  template <int kWidth>
  void start_scores(Accumulator<kWidth>& scores) {
    if constexpr (kConfig.queries_in_registers) {
      multiply_transposed_async(scores, held_queries_, keys_.slot());
    } else {
      multiply_transposed_async(scores, queries_.slot(), keys_.slot());
    }
  }

  template <int kWidth>
  Accumulator<kWidth> multiply_keys() {
    Accumulator<kWidth> scores;
    acquire(keys_);
    turns_.take([&] { start_scores(scores); });
    wait_for<0>(scores);
    return scores;
  }

  void release_keys() {
    keys_.release();
    if (block_ == 0) queries_.release(kConfig.slabs);
  }

  // P·V.

  template <int kWidth>
  void multiply_values(Operand<kWidth> probabilities) {
    accumulate_async(output_, probabilities, acquire(values_));
    finish_values();
  }

  void finish_values() {
    wait_for<0>(output_);
    values_.release();
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;

  // The item in hand.
  const Work* work_ = nullptr;
  int block_ = 0;
  Range unmasked_;
  Operand<kConfig.head_dim> held_queries_{};  ///< Unused unless `queries_in_registers`.
  Accumulator<kConfig.value_dim> output_{};
  Softmax softmax_;
};

}  // namespace onepass::cuda
