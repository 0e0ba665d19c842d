// The prefill loop of one warpgroup in 16 bits: 64 query rows against a work item's key blocks.
#pragma once

#include "cuda/kernels/common/softmax.cuh"
#include "cuda/kernels/sm90/slab_scores.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
class PrefillLoop {
 public:
  using Shared = SharedState<kConfig>;

  PrefillLoop(Shared& shared, const ForwardParams& params, int warpgroup)
      : params_(params), blocks_(shared, params, warpgroup), softmax_(params.scores.to_bits) {}

  void run(const typename Shared::Work& work) {
    if (!blocks_.begin(work)) return;
    output_ = {};
    if constexpr (kConfig.overlap) {
      blocks_.store(output_, attend_overlapped());
    } else {
      blocks_.store(output_, attend_in_sequence());
    }
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;

  /// Each block's softmax hides under the P·V of the block before.
  PerRow<float> attend_overlapped() {
    Operand<kKeys> probabilities = first_block<kKeys>();
    while (blocks_.advance() >= 0) {
      Accumulator<kKeys> scores;
      blocks_.acquire_keys();
      blocks_.in_turn([&] {
        blocks_.start(scores);
        accumulate_async(output_, probabilities, blocks_.acquire_values());
      });
      wait_for<1>(scores);
      const Correction correction = exponentiate(scores);

      finish_values();  // The tensor cores own `output_` and `probabilities` until here.
      if (correction.needed) output_ *= correction.factor;
      probabilities = narrow<kConfig.dtype>(scores);
    }
    accumulate_async(output_, probabilities, blocks_.acquire_values());
    const PerRow<float> factor = close();
    finish_values();
    return factor;
  }

  /// One step after another. The other warpgroups keep the tensor cores busy.
  PerRow<float> attend_in_sequence() {
    attend_to_first_block<kKeys>(blocks_.first_width());
    while (blocks_.advance() >= 0) {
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
    blocks_.release_keys();
    blocks_.apply_options(scores);
    softmax_.start(scores);
    blocks_.end_block(scores);
    return narrow<kConfig.dtype>(scores);
  }

  /// Turns a later block's scores into probabilities.
  Correction exponentiate(Accumulator<kKeys>& scores) {
    Correction correction;
    if constexpr (kConfig.invariant) {
      blocks_.release_keys();
      blocks_.apply_options(scores);
      correction = {.factor = softmax_.follow(scores), .needed = true};
      blocks_.end_block(scores);
      return correction;
    }
    while (true) {
      blocks_.apply_options(scores);
      if (softmax_.absorb(scores, correction)) [[likely]] {
        break;
      }
      blocks_.recompute(scores);  // The softmax overflowed, and the scores are lost.
    }
    blocks_.release_keys();
    blocks_.end_block(scores);
    return correction;
  }

  template <int kWidth>
  Accumulator<kWidth> multiply_keys() {
    Accumulator<kWidth> scores;
    blocks_.acquire_keys();
    blocks_.in_turn([&] { blocks_.start(scores); });
    wait_for<0>(scores);
    return scores;
  }

  template <int kWidth>
  void multiply_values(Operand<kWidth> probabilities) {
    accumulate_async(output_, probabilities, blocks_.acquire_values());
    finish_values();
  }

  void finish_values() {
    wait_for<0>(output_);
    blocks_.values().release();
  }

  PerRow<float> close() {
    return close_softmax<kConfig>(softmax_, params_, blocks_.item(), blocks_.slab());
  }

  const ForwardParams& params_;
  SlabScores<kConfig> blocks_;
  Accumulator<kConfig.value_dim> output_{};
  Softmax softmax_;
};

}  // namespace onepass::cuda
