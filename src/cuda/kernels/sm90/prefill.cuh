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

  /// Works through one item, but leaves its last P·V and its output to the next `run` or `drain`.
  /// The assignment is released once the output is written.
  void run(const Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    const int blocks = uniform(slab.blocks);
#pragma unroll 1
    for (int block = uniform(work.blocks); block > blocks; --block) skip_block();
    if (blocks == 0) {
      queries_.skip(kConfig.slabs);
      unfinished_.release();
      return;
    }

    // Blocks in this range need no mask.
    const int first_key = work.item.keys.begin;
    const Range clear{.begin = uniform(ceil_div(slab.unmasked.begin - first_key, kKeys)),
                      .end = uniform((slab.unmasked.end - first_key) / kKeys)};
    acquire_queries();
    first_block(work, blocks - 1, !clear.contains(blocks - 1));
    for (int block = blocks - 2; block >= 0; --block) {
      next_block(work, block, !clear.contains(block));
    }
    if constexpr (!kConfig.queries_in_registers) queries_.release(kConfig.slabs);
  }

  /// Finishes the last item, if that is still to do.
  void drain() {
    if (!pending_) return;
    start_output();
    const PerRow<float> factor = close_last_softmax();
    wait_for<0>(output_);
    write_last_output(factor);
    pending_ = false;
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepthSteps = kConfig.head_dim / kStepDepth;

  void first_block(const Work& work, int block, bool masked) {
    start_scores();
    if (pending_) {
      start_output();
    } else {
      end_product();
    }
    turns_.pass();
    PerRow<float> last_factor;
    if (pending_) last_factor = close_last_softmax();

    wait_for<1>(scores_);
    keys_.release();
    finish_scores<kConfig>(scores_, params_, work.item, work.slabs[warpgroup_], block, masked);
    softmax_.start(scores_);

    wait_for<0>(output_);
    if (pending_) write_last_output(last_factor);
    probabilities_ = narrow<kConfig.dtype>(scores_);
    pending_ = true;
    output_started_ = false;
  }

  void next_block(const Work& work, int block, bool masked) {
    start_scores();
    start_output();
    turns_.pass();

    wait_for<1>(scores_);
    Correction correction;
    while (true) {
      finish_scores<kConfig>(scores_, params_, work.item, work.slabs[warpgroup_], block, masked);
      if (softmax_.absorb(scores_, correction)) [[likely]] break;
      recompute_scores();
    }
    keys_.release();

    wait_for<0>(output_);  // The tensor cores own `output_` and `probabilities_` until here.
    values_.release();
    if (correction.needed) output_ *= correction.factor;
    probabilities_ = narrow<kConfig.dtype>(scores_);
    output_started_ = true;
  }

  void skip_block() {
    turns_.take();
    turns_.pass();
    keys_.skip();
    drain();  // It holds the V slot before this one.
    values_.skip();
  }

  void acquire_queries() {
    const auto& tile = queries_.acquire();
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>(
          [&](int step) { held_queries_.step[step] = tile.load_step(warp_row(), step); });
      pin(held_queries_);
      queries_.release(kConfig.slabs);
    }
  }

  void start_scores() {
    const auto& keys = keys_.acquire();
    turns_.take();
    if constexpr (kConfig.queries_in_registers) {
      multiply_transposed_async(scores_, held_queries_, keys);
    } else {
      multiply_transposed_async(scores_, queries_.slot(), keys);
    }
  }

  void start_output() {
    multiply_async(output_, probabilities_, values_.acquire(), output_started_);
  }

  /// The softmax overflowed and the scores are lost. `wgmma` would need the other three warps to
  /// agree, so this one multiplies its own rows again.
  void recompute_scores() {
    scores_ = {};
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>([&](int step) {
        accumulate_step<kConfig.dtype>(scores_, held_queries_.step[step], keys_.slot(), step);
      });
    } else {
#pragma unroll 1
      for (int step = 0; step < kDepthSteps; ++step) {
        accumulate_step<kConfig.dtype>(scores_, queries_.slot().load_step(warp_row(), step),
                                       keys_.slot(), step);
      }
    }
  }

  PerRow<float> close_last_softmax() {
    const Work& last = unfinished_.slot();
    return close_softmax(softmax_, params_, last.item, last.slabs[warpgroup_]);
  }

  void write_last_output(const PerRow<float>& factor) {
    values_.release();
    const Work& last = unfinished_.slot();
    auto& exchange = shared_.exchanges[thread_index() / kWarpThreads - kWarpgroupWarps];
    store_output<kConfig.dtype>(output_, factor, exchange, params_, last.item,
                                last.slabs[warpgroup_]);
    sync_warp();
    unfinished_.release();
  }

  static int warp_row() { return thread_index() / kWarpThreads % kWarpgroupWarps * kWarpRows; }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::WorkCursor unfinished_;  ///< The oldest assignment that is not written out.
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;

  Operand<kConfig.head_dim> held_queries_;  ///< Unused unless `queries_in_registers`.
  Accumulator<kKeys> scores_;
  Operand<kKeys> probabilities_;
  Accumulator<kConfig.value_dim> output_;
  Softmax softmax_;
  bool pending_ = false;         ///< `probabilities_` has not been multiplied yet.
  bool output_started_ = false;  ///< `output_` holds a sum of the item of `probabilities_`.
};

}  // namespace onepass::cuda
