// The online softmax of one warp's rows.
//
// Probabilities are taken against a reference score for each row. The usual reference is the
// running maximum, but finding it puts a serial pass before the exponentials of every block. Any
// score that the row has seen does as well, provided that nothing much larger follows. So after the
// first block the old reference is trusted, and the row sums, which are needed anyway, show when
// that was a mistake.
#pragma once

#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

/// What the output summed so far must be multiplied by.
struct Correction {
  PerRow<float> factor;
  bool needed = false;  ///< The same in all lanes.
};

/// A row's probabilities against `reference` sum to `sum`.
struct alignas(8) Statistics {
  float reference = -kInfinity;
  float sum = 0;
};

/// What a result against `reference` must be multiplied by to be one against `raised`.
inline float weight_of(float reference, float raised, float to_bits) {
  // NaN scores leave the reference at -inf, and reach the result through the sum.
  return reference == -kInfinity ? 0 : power_of_two((reference - raised) * to_bits);
}

class Softmax {
 public:
  /// `to_bits` takes a score to a binary exponent, and is positive.
  explicit Softmax(float to_bits) : to_bits_(to_bits) {}

  /// Turns a work item's first block of scores into probabilities.
  template <int kKeys>
  void start(Accumulator<kKeys>& scores) {
    reference_ = {{-kInfinity, -kInfinity}};
    careful_blocks_ = 0;
    next_penalty_ = 0;
    PerRow<float> unused;
    sum_ = exponentiate(scores, follow_maxima(scores, unused));
  }

  /// Turns a later block of scores into probabilities. Returns false if they overflowed: nothing is
  /// counted then, and the same scores must be given again. The second attempt cannot fail.
  template <int kKeys>
  [[nodiscard]] bool absorb(Accumulator<kKeys>& scores, Correction& correction) {
    correction.needed = careful_blocks_ > 0;
    const bool trusting = !correction.needed;
    PerRow<float> added =
        exponentiate(scores, trusting ? offsets() : follow_maxima(scores, correction.factor));

    const float largest_sum = maximum(added[0], added[1]);
    if (any_lane(largest_sum > kSumLimit)) [[unlikely]] {
      // Scores that keep rising are cheaper to follow than to repair, so back off for longer each
      // time.
      careful_blocks_ = next_penalty_;
      next_penalty_ = 2 * next_penalty_ + 4;
      if (any_lane(largest_sum > kRepairLimit)) {
        ++careful_blocks_;
        return false;
      }
      correction = {.factor = repair(scores), .needed = true};
      unrolled<2>([&](int half) { added[half] *= correction.factor[half]; });
    }
    unrolled<2>([&](int half) {
      sum_[half] = sum_[half] * (correction.needed ? correction.factor[half] : 1.0F) + added[half];
    });
    return true;
  }

  /// Turns any block into probabilities against references that it checks first, and returns what
  /// the output summed so far must be multiplied by. A row's bits then depend on no other row.
  template <int kKeys>
  [[nodiscard]] PerRow<float> follow(Accumulator<kKeys>& scores) {
    PerRow<float> factor;
    const PerRow<float> added = exponentiate(scores, follow_maxima(scores, factor, kSlackBits));
    unrolled<2>([&](int half) { sum_[half] = fused(sum_[half], factor[half], added[half]); });
    return factor;
  }

  // `follow` in three parts, for a loop that wants no branch between the exponentials and P·V.

  /// Whether the references of this thread's rows hold for its scores.
  template <int kKeys>
  [[nodiscard]] bool holds_for(Accumulator<kKeys>& scores) const {
    const PerRow<float> maxima = scores.partial_row_maxima();
    const auto holds = per_row([&](int half) {
      return is_near(maxima[half], half, kSlackBits) && magnitude(offsets()[half]) <= kOffsetLimit;
    });
    return holds[0] && holds[1];
  }

  /// The warp calls this unless they hold in all lanes. Returns what replaces `offsets()`.
  template <int kKeys, int kColumns>
  [[nodiscard]] PerRow<float> raise(Accumulator<kKeys>& scores, Accumulator<kColumns>& output) {
    PerRow<float> factor;
    const PerRow<float> offset = follow_maxima(scores, factor, kSlackBits);
    unrolled<2>([&](int half) { sum_[half] = rounded_product(sum_[half], factor[half]); });
    output *= factor;
    return offset;
  }

  /// Turns the 16 scores of one step of P·V into probabilities.
  template <int kKeys>
  void count(Accumulator<kKeys>& scores, const PerRow<float>& offset, int step) {
    unrolled<8>([&](int index) {
      const int half = index / 2 % 2;
      float& x = scores.value[8 * step + index];
      x = power_of_two(x * to_bits_ - offset[half]);
      sum_[half] += x;
    });
  }

  [[nodiscard]] PerRow<float> offsets() const {
    return per_row([&](int half) { return rounded_product(reference_[half], to_bits_); });
  }

  [[nodiscard]] float row_sum(int half) const { return quad_sum(sum_[half]); }

  /// A row's denominator is the sum of these over its quad, times `2^(reference * to_bits)`.
  [[nodiscard]] const PerRow<float>& partial_sums() const { return sum_; }
  [[nodiscard]] const PerRow<float>& references() const { return reference_; }

 private:
  /// A thread's sum over one block stays under this. It keeps probabilities inside float16's range,
  /// and gives a key that rules its row the probability 1, which narrowing does not round.
  static constexpr float kSumLimit = 256;
  /// A reference that lags by no more than this is left, so that the output is seldom corrected.
  static constexpr float kSlackBits = 5;
  /// Up to this sum, probabilities are accurate enough to be scaled back.
  static constexpr float kRepairLimit = 0x1p64F;
  /// Up to this exponent, rounding `reference * to_bits` moves a probability by under 2^-14.
  static constexpr float kOffsetLimit = 1024;

  [[nodiscard]] bool is_near(float score, int half, float slack_bits) const {
    return (score - reference_[half]) * to_bits_ <= slack_bits;
  }

  template <int kKeys>
  PerRow<float> exponentiate(Accumulator<kKeys>& scores, const PerRow<float>& offset) const {
    scores.for_each(
        [&](float& x, int half, int) { x = power_of_two(x * to_bits_ - offset[half]); });
    return scores.partial_row_sums();
  }

  /// Raises each reference that is more than `slack_bits` under its row's maximum, and returns the
  /// offsets to exponentiate with.
  template <int kKeys>
  PerRow<float> follow_maxima(Accumulator<kKeys>& scores, PerRow<float>& factor,
                              float slack_bits = 0) {
    const PerRow<float> maxima = scores.row_maxima();
    PerRow<float> base;
    PerRow<float> offset;
    bool blind = false;  // A row has seen no key yet.
    bool huge = false;
    unrolled<2>([&](int half) {
      const bool stays = slack_bits > 0 && is_near(maxima[half], half, slack_bits);
      const float raised = stays ? reference_[half] : maximum(reference_[half], maxima[half]);
      blind |= raised == -kInfinity;
      base[half] = raised == -kInfinity ? 0 : raised;
      factor[half] = power_of_two((reference_[half] - base[half]) * to_bits_);
      reference_[half] = raised;
      offset[half] = rounded_product(base[half], to_bits_);
      huge |= magnitude(offset[half]) > kOffsetLimit;
    });
    careful_blocks_ = greater(careful_blocks_ - 1, any_lane(blind || huge) ? 1 : 0);
    if (any_lane(huge)) [[unlikely]] {
      // Those rows subtract first, which is exact.
      unrolled<2>([&](int half) {
        const bool is_huge = magnitude(offset[half]) > kOffsetLimit;
        base[half] = is_huge ? base[half] : 0;
        offset[half] = is_huge ? 0 : offset[half];
      });
      scores.for_each([&](float& x, int half, int) { x -= base[half]; });
    }
    return offset;
  }

  /// Moves the references so that no probability passes 1, and returns the factor applied.
  template <int kKeys>
  PerRow<float> repair(Accumulator<kKeys>& probabilities) {
    const PerRow<float> maxima = probabilities.row_maxima();
    const PerRow<float> before = offsets();
    unrolled<2>([&](int half) {
      if (maxima[half] > 1) reference_[half] += binary_log(maxima[half]) * reciprocal(to_bits_);
    });
    const PerRow<float> after = offsets();
    const auto factor = per_row([&](int half) { return power_of_two(before[half] - after[half]); });
    probabilities *= factor;
    return factor;
  }

  float to_bits_;
  PerRow<float> reference_{{-kInfinity, -kInfinity}};
  PerRow<float> sum_{};     ///< Of this thread's probabilities.
  int careful_blocks_ = 0;  ///< Blocks still to be taken against true maxima.
  int next_penalty_ = 0;
};

}  // namespace onepass::cuda
