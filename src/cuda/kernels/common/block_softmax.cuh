// The online softmax for probabilities of 8 bits.
//
// Float8 spans only 17 binary orders, so against a row's maximum the many weak keys of a long
// context would all round to zero. Here each block's probabilities are taken against that block's
// own maximum. The output, which is float32, is kept in the unit of the latest block's product with
// V, so that adding that product takes one instruction for each element.
#pragma once

#include "cuda/kernels/byte_scales.cuh"
#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

class BlockSoftmax {
 public:
  /// `to_bits` takes a score to a binary exponent, and is positive.
  explicit BlockSoftmax(float to_bits) : to_bits_(to_bits) {}

  /// Whether `absorb` can apply these scales itself, at no cost for each score.
  [[nodiscard]] bool can_apply(const PerRow<RowScale>& scales) const {
    constexpr float kSmallest = 0x1p-100F;
    return !any_lane(!(lesser(scales[0].unit, scales[1].unit) * to_bits_ > kSmallest));
  }

  /// Turns a block of products, whose scores are `product * unit + shift`, into probabilities, and
  /// returns what the output so far must be multiplied by. A row's bits depend on no other row.
  template <int kKeys>
  PerRow<float> absorb(Accumulator<kKeys>& products, const PerRow<RowScale>& scales,
                       float value_scale) {
    PerRow<float> largest = products.row_maxima();
    PerRow<float> correction;
    PerRow<float> weight;
    PerRow<float> slope;
    PerRow<float> offset;
    unrolled<2>([&](int half) {
      const bool is_blind = largest[half] == -kInfinity;
      const float top = fused(largest[half], scales[half].unit, scales[half].shift);
      const float rise = is_blind ? -kInfinity : (top - reference_[half]) * to_bits_;
      const float share = power_of_two(-magnitude(rise));
      const float kept = rise > 0 ? share : 1;
      weight[half] = (rise > 0 ? 1 : share) * (1 / kPeak);
      reference_[half] = maximum(reference_[half], top);
      sum_[half] = rounded_product(sum_[half], kept);
      correction[half] = is_blind ? 1 : units_[half].change(kept, weight[half] * value_scale);
      slope[half] = scales[half].unit * to_bits_;
      offset[half] = is_blind ? 0 : fused(largest[half], slope[half], -kPeakBits);
    });
    if (any_lane(maximum(magnitude(offset[0]), magnitude(offset[1])) > kOffsetLimit)) [[unlikely]] {
      // Those rows subtract first, which is exact.
      unrolled<2>([&](int half) {
        const bool is_huge = magnitude(offset[half]) > kOffsetLimit;
        largest[half] = is_huge ? largest[half] : 0;
        offset[half] = is_huge ? -kPeakBits : offset[half];
      });
      products.for_each([&](float& x, int half, int) { x -= largest[half]; });
    }
    products.for_each(
        [&](float& x, int half, int) { x = power_of_two(fused(x, slope[half], -offset[half])); });
    const PerRow<float> sums = products.partial_row_sums();
    unrolled<2>([&](int half) { sum_[half] = fused(sums[half], weight[half], sum_[half]); });
    return correction;
  }

  /// What takes the output to the unit of the sums.
  [[nodiscard]] float output_unit(int half) const { return units_[half].latest; }

  /// As `Softmax`'s.
  [[nodiscard]] const PerRow<float>& partial_sums() const { return sum_; }
  [[nodiscard]] const PerRow<float>& references() const { return reference_; }

 private:
  /// A block's largest probability: the largest power of two that float8 has.
  static constexpr float kPeakBits = 8;
  static constexpr float kPeak = 256;
  /// Up to this exponent, rounding an offset moves a probability by under 2^-14.
  static constexpr float kOffsetLimit = 1024;

  struct Unit {
    float latest = 0;
    float greatest = 0;

    /// Moves to `wanted`, after the reference has moved by `kept`. A block that is too light to
    /// matter counts a little more than it should, so that the output cannot overflow.
    float change(float kept, float wanted) {
      constexpr float kLightest = 0x1p-60F;
      constexpr float kSmallest = 0x1p-126F;
      const float before = latest * kept;
      greatest = maximum(greatest * kept, wanted);
      latest = maximum(wanted, maximum(greatest * kLightest, kSmallest));
      return before * reciprocal(latest);
    }
  };

  float to_bits_;
  PerRow<Unit> units_;
  PerRow<float> reference_{{-kInfinity, -kInfinity}};
  PerRow<float> sum_{};  ///< Of this thread's probabilities.
};

/// For an accumulator that holds the bits of int32 sums.
template <int kKeys>
void from_integers(Accumulator<kKeys>& products) {
  products.for_each([](float& x, int, int) { x = static_cast<float>(__builtin_bit_cast(int, x)); });
}

/// Turns products into scores, which leaves nothing for `scales` to do.
template <int kKeys>
void apply_scales(Accumulator<kKeys>& products, PerRow<RowScale>& scales) {
  products.for_each(
      [&](float& x, int half, int) { x = fused(x, scales[half].unit, scales[half].shift); });
  scales = {};
}

/// The left operand of an 8-bit product. Of each 16 columns, it holds the thread's four as if they
/// were neighbours, so the right operand's rows must be in the same order: see `transpose_bytes`.
template <int kColumns>
Operand<kColumns / 2> narrow_to_float8(Accumulator<kColumns>& wide) {
  Operand<kColumns / 2> bytes;
  unrolled<kColumns / 8>([&](int word) {
    const auto at = [&](int index) { return wide.at(word % 2, word / 2 * 4 + index); };
    bytes.step[word / 4].word[word % 4] = narrow_float8_quad(at(0), at(1), at(2), at(3));
  });
  return bytes;
}

}  // namespace onepass::cuda
