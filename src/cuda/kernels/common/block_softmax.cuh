// The online softmax for probabilities of 8 bits.
//
// Float8 spans few binary orders, so against a row's maximum the many weak keys of a long context
// would all round to zero. Here each block's probabilities are taken against that block's own
// maximum. The output, which is float32, is kept in the unit of the latest block's product with V,
// so that adding that product takes one instruction for each element.
//
// The byte of a float8 is nearly 8 times its binary logarithm, plus a constant. So rounding a
// scaled score to an integer gives its probability with no exponential. The error is 3.1% in the
// root mean square, where rounding a true exponential gives 2.6%. The rows' sums are of those same
// bytes.
#pragma once

#include "cuda/kernels/common/fragments.cuh"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

class BlockSoftmax {
 public:
  static constexpr unsigned kQuarters = 0x28282828;  ///< Four times 0.25, as float8.
  /// A block's largest probability is 256, the largest power of two that float8 has.
  static constexpr float kWeightUnit = 0x1p-8F;

  explicit BlockSoftmax(const ScoreParams& options)
      : to_bits_(options.to_bits), from_bits_(options.from_bits) {}

  /// Whether `absorb` can apply these scales itself, at no cost for each score.
  [[nodiscard]] bool can_apply(const PerRow<RowScale>& scales) const {
    constexpr float kSmallest = 0x1p-100F;
    return !any_lane(!(lesser(scales[0].unit, scales[1].unit) * to_bits_ > kSmallest));
  }

  /// Turns a block of products, whose scores are `product * unit + shift`, into the bytes of their
  /// probabilities, not yet rounded. Returns what the output so far must be multiplied by. A row's
  /// bits depend on no other row.
  template <int kKeys>
  PerRow<float> absorb(Accumulator<kKeys>& products, PerRow<float> largest,
                       const PerRow<RowScale>& scales) {
    PerRow<float> correction;
    PerRow<float> slope;
    PerRow<float> peak_byte;
    PerRow<float> offset;
    unrolled<2>([&](int half) {
      const bool is_blind = largest[half] == -kInfinity;
      const float top = fused(largest[half], scales[half].unit, scales[half].shift);
      highest_[half] = maximum(highest_[half], top);
      const float moved = maximum_or_nan(top, fused(-kDeepestBits, from_bits_, highest_[half]));
      correction[half] = is_blind ? 1 : power_of_two((reference_[half] - moved) * to_bits_);
      reference_[half] = is_blind ? reference_[half] : moved;
      sum_[half] = rounded_product(sum_[half], correction[half]);
      slope[half] = scales[half].unit * to_bits_ * kBytesPerBit;
      peak_byte[half] = is_blind ? 0 : fused(top - moved, to_bits_ * kBytesPerBit, kPeakByte);
      offset[half] = is_blind ? 0 : fused(largest[half], slope[half], -peak_byte[half]);
    });
    if (any_lane(maximum(magnitude(offset[0]), magnitude(offset[1])) > kOffsetLimit)) [[unlikely]] {
      // Those rows subtract first, which is exact.
      unrolled<2>([&](int half) {
        const bool is_huge = magnitude(offset[half]) > kOffsetLimit;
        largest[half] = is_huge ? largest[half] : 0;
        offset[half] = is_huge ? -peak_byte[half] : offset[half];
      });
      products.for_each([&](float& x, int half, int) { x -= largest[half]; });
    }
    products.for_each([&](float& x, int half, int) { x = fused(x, slope[half], -offset[half]); });
    return correction;
  }

  /// The last columns of `product` are those of the block's probabilities with `kQuarters`. Each
  /// lane of a quad gets the same, so together they hold the row's sum.
  template <int kColumns>
  void count(Accumulator<kColumns>& product) {
    unrolled<2>([&](int half) {
      sum_[half] = fused(product.at(half, kColumns / 4 - 1), kWeightUnit, sum_[half]);
    });
  }

  /// As `Softmax`'s.
  [[nodiscard]] const PerRow<float>& partial_sums() const { return sum_; }
  [[nodiscard]] const PerRow<float>& references() const { return reference_; }

 private:
  /// It rounds to the byte of 256. Between powers of two a float8 lies above the exponential, and
  /// the fraction takes the mean of that away.
  static constexpr float kPeakByte = 119.55F;
  static constexpr float kBytesPerBit = 8;
  /// Up to this, rounding an offset moves a byte by under 2^-6, so the peak's stays.
  static constexpr float kOffsetLimit = 0x1p18F;
  /// The reference follows no block further down than this, so that the output cannot overflow.
  static constexpr float kDeepestBits = 40;

  float to_bits_;
  float from_bits_;
  PerRow<float> reference_{{-kInfinity, -kInfinity}};  ///< The latest block's largest score.
  PerRow<float> highest_{{-kInfinity, -kInfinity}};
  PerRow<float> sum_{};
};

/// For an accumulator that holds the bits of int32 sums.
template <int kKeys>
void from_integers(Accumulator<kKeys>& products) {
  products.for_each([](float& x, int, int) { x = static_cast<float>(__builtin_bit_cast(int, x)); });
}

/// Likewise. Hopper takes the largest of three integers in one instruction.
template <int kKeys>
PerRow<float> integer_row_maxima(Accumulator<kKeys>& products) {
  return per_row([&](int half) {
    const auto at = [&](int slot) { return __builtin_bit_cast(int, products.at(half, slot)); };
    int largest[2] = {at(0), at(0)};
    unrolled<kKeys / 8>([&](int pair) {
      asm("{ .reg .s32 a; max.s32 a, %0, %1; max.s32 %0, a, %2; }"
          : "+r"(largest[pair % 2])
          : "r"(at(2 * pair)), "r"(at(2 * pair + 1)));
    });
    return quad_maximum(static_cast<float>(greater(largest[0], largest[1])));
  });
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
Operand<kColumns / 2> round_to_bytes(Accumulator<kColumns>& wide) {
  Operand<kColumns / 2> bytes;
  unrolled<kColumns / 8>([&](int word) {
    const auto at = [&](int index) { return wide.at(word % 2, word / 2 * 4 + index); };
    bytes.step[word / 4].word[word % 4] = round_byte_quad(at(0), at(1), at(2), at(3));
  });
  return bytes;
}

}  // namespace onepass::cuda
