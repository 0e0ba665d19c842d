// The prefill loop of one warpgroup: 64 query rows against a stream of key blocks.
//
// Each turn at the tensor cores starts Q·K for one block and P·V for the block before, and the
// softmax runs under that P·V and the other warpgroups' turns. The block before may belong to the
// item before, so the pipeline stays full however short the items are.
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
        unfinished_(shared.assignments()),
        queries_(shared.queries(warpgroup)),
        keys_(shared.keys()),
        values_(shared.values()),
        softmax_(params.scores.to_bits) {}

  /// Finishes the item before, and works through this one but for its last P·V and its output. An
  /// assignment without blocks only finishes the item before. Assignments are released here.
  void run(const Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    const int blocks = uniform(slab.blocks);

    // The last blocks may be hidden from this slab, and all are if it has no rows.
    int block = uniform(work.blocks) - 1;
    while (true) {
      const bool visible = block >= 0 && block < blocks;
      change_items(visible);
      if (visible) break;
      if (block < 0) return;
      keys_.skip();
      values_.skip();
      if (--block < 0) {
        queries_.skip(kConfig.slabs);
        unfinished_.release();
        return;
      }
    }

    const int first_key = work.item.keys.begin;
    const Range unmasked{.begin = uniform(ceil_div(slab.unmasked.begin - first_key, kKeys)),
                         .end = uniform((slab.unmasked.end - first_key) / kKeys)};
    first_block(work, block, !unmasked.contains(block));
    while (--block >= 0) next_block(work, block, !unmasked.contains(block));
    queries_.release(kConfig.slabs);
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepthSteps = kConfig.head_dim / kStepDepth;

  /// One turn: the last item's last P·V if it is pending, and the new item's first Q·K if `begin`.
  void change_items(bool begin) {
    if (begin) {
      acquire_queries();
      keys_.acquire();
    }
    turns_.take();
    // ptxas serialises all products if two paths meet while one is running. So each path waits for
    // itself, and after a P·V the Q·K runs whether it is wanted or not.
    if (pending_) {
      start_output();
      start_scores();
      turns_.pass();
      write_output();
      wait_for<0>(scores_);
    } else if (begin) {
      start_scores();
      turns_.pass();
      wait_for<0>(scores_);
    } else {
      turns_.pass();
    }
    pending_ = false;
  }

  void first_block(const Work& work, int block, bool masked) {
    keys_.release();
    finish_scores<kConfig>(scores_, params_, work.item, work.slabs[warpgroup_], block, masked);
    softmax_.start(scores_);
    probabilities_ = narrow<kConfig.dtype>(scores_);
    pending_ = true;
    output_started_ = false;
  }

  void next_block(const Work& work, int block, bool masked) {
    keys_.acquire();
    turns_.take();
    start_scores();
    start_output();
    turns_.pass();

    wait_for<1>(scores_);
    Correction correction;
    while (true) {
      finish_scores<kConfig>(scores_, params_, work.item, work.slabs[warpgroup_], block, masked);
      if (softmax_.absorb(scores_, correction)) [[likely]]
        break;
      recompute_scores();
    }
    keys_.release();

    wait_for<0>(output_);  // The tensor cores own `output_` and `probabilities_` until here.
    values_.release();
    if (correction.needed) output_ *= correction.factor;
    probabilities_ = narrow<kConfig.dtype>(scores_);
    output_started_ = true;
  }

  void acquire_queries() {
    queries_.acquire();
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>([&](int step) { held_queries_.step[step] = load_queries(step); });
      pin(held_queries_);
    }
  }

  void start_scores() {
    if constexpr (kConfig.queries_in_registers) {
      multiply_transposed_async(scores_, held_queries_, keys_.slot());
    } else {
      multiply_transposed_async(scores_, queries_.slot(), keys_.slot());
    }
  }

  void start_output() {
    multiply_async(output_, probabilities_, values_.acquire(), output_started_);
  }

  /// The softmax overflowed and the scores are lost. `wgmma` would need the other three warps to
  /// agree, so this one multiplies its own rows again.
  void recompute_scores() {
    // The compiler must not know this zero, or it prepares for the loop in every block.
    const float zero = from_lane_xor(0, 1);
    scores_.for_each([&](float& x, int, int) { x = zero; });
#pragma unroll 1
    for (int step = static_cast<int>(zero); step < kDepthSteps; ++step) {
      accumulate_step<kConfig.dtype>(scores_, load_queries(step), keys_.slot(), step);
    }
  }

  [[nodiscard]] Words<4> load_queries(int step) const {
    const int warp = thread_index() / kWarpThreads % kWarpgroupWarps;
    return load_matrices(queries_.slot().step_address(warp * kWarpRows, step));
  }

  /// Runs under the Q·K that follows the item's last P·V.
  void write_output() {
    const Work& work = unfinished_.slot();
    const Slab& slab = work.slabs[warpgroup_];
    const PerRow<float> factor = close_softmax(softmax_, params_, work.item, slab);
    wait_for<1>(output_);
    values_.release();
    auto& exchange = shared_.exchanges[thread_index() / kWarpThreads - kWarpgroupWarps];
    store_output<kConfig.dtype>(output_, factor, exchange, params_, work.item, slab);
    sync_warp();
    unfinished_.release();
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::WorkCursor unfinished_;  ///< The oldest assignment that is not written out.
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;

  Operand<kConfig.head_dim> held_queries_{};  ///< Unused unless `queries_in_registers`.
  Accumulator<kKeys> scores_{};
  Operand<kKeys> probabilities_{};
  Accumulator<kConfig.value_dim> output_{};
  Softmax softmax_;
  bool pending_ = false;         ///< `probabilities_` has not been multiplied yet.
  bool output_started_ = false;  ///< `output_` holds a sum of the item of `probabilities_`.
};

}  // namespace onepass::cuda
