// The error that multiplying in eight bits adds to a row, derived from the size of each rounding.
//
// Different keys round independently, so their errors add as squares. A worst case would be larger
// than the result itself, and would hide any fault. Cases must therefore not repeat one inexact
// weight or value over many keys.
#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <vector>

#include "conformance/faults.hpp"
#include "conformance/operands.hpp"
#include "conformance/reference.hpp"

namespace onepass::conformance {

/// For one sequence's keys in one KV head. Weights are always rounded to float8. The fast mode also
/// rounds q and k to int8, and v to float8.
class EightBitError {
 public:
  struct Bounds {
    double out;
    double lse;
  };

  explicit EightBitError(const Operands& operands)
      : quantizes_(operands.problem().quantize),
        scale_(std::abs(scale_of(operands.problem()))),
        keys_(operands.keys().length) {
    const Index first = operands.first_seen_key();
    const auto count = static_cast<double>(std::ssize(keys_) - first);
    Operands::Row mean(operands.product_dims());
    for (Index key = first; key < std::ssize(keys_); ++key) {
      auto [k, v] = operands.key(key);
      for (Index dim = 0; dim < std::ssize(k); ++dim) mean[dim] += k[dim] / count;
      keys_[key] = {kFloat8ProductError * magnitude_of(k).norm, magnitude_of(v).largest, v};
      largest_value_ = std::max(largest_value_, keys_[key].largest_value);
    }
    if (!quantizes_) return;
    const double error = int8_product_error(operands, first, mean);
    for (Key& key : keys_) key.product_error = error;
  }

  [[nodiscard]] Bounds of(const PlainAttention<Float64>::Row& row, double query_norm) const {
    const auto peak = std::ranges::max_element(row.probabilities);
    std::vector<double> rounding_squares(row.out.size());
    std::vector<double> score_squares(row.out.size());
    double worst_rounding = 0;
    double worst_sum = 0;
    double sum_squares = 0;
    double mean_score_error = 0;
    for (Index index = 0; index < std::ssize(keys_); ++index) {
      const double probability = row.probabilities[index];
      if (probability == 0) continue;
      const Key& key = keys_[index];
      const double weight = row.weights[index];
      // The peak is scaled to a power of two, and so is exact.
      const double of_weight = index == peak - row.probabilities.begin()
                                   ? 0
                                   : std::max(kWeightRoundoff * weight, kWeightUnderflow * *peak);
      const double of_value = quantizes_ ? kFloat8Roundoff * weight : 0;
      // The denominator is the sum of the rounded weights, before dropout.
      const double of_sum =
          of_weight == 0 ? 0 : std::max(kWeightRoundoff * probability, kWeightUnderflow * *peak);
      worst_sum += of_sum;
      sum_squares += of_sum * of_sum / kWeightCrestSquared;
      worst_rounding += (of_weight + of_value) * key.largest_value;
      const double variance = of_weight * of_weight / kWeightCrestSquared + of_value * of_value / 3;
      const double score_error = scale_ * query_norm * key.product_error;
      mean_score_error += probability * score_error;
      for (std::size_t dim = 0; dim < row.out.size(); ++dim) {
        const double value = key.value[dim];
        const double shift = score_error * (weight * value - probability * row.out[dim]);
        rounding_squares[dim] += variance * value * value;
        score_squares[dim] += shift * shift;
      }
    }
    const double by_scores = kDeviations * std::sqrt(std::ranges::max(score_squares));
    const double by_rounding = kDeviations * std::sqrt(std::ranges::max(rounding_squares));
    const double likely = std::min(std::hypot(by_scores, by_rounding), by_scores + worst_rounding);
    const double underflow = quantizes_ ? kFloat8Underflow * largest_value_ : 0;
    const double of_sum =
        std::min(worst_sum, kDeviations * std::sqrt(sum_squares)) + kFloat8SumBias;
    return {.out = likely + underflow + of_sum * magnitude_of(row.out).largest,
            .lse = kDeviations * mean_score_error + of_sum + std::min(worst_sum, kWeightBias)};
  }

 private:
  /// Each standard deviation here is that of the least favourable numbers, so five are seldom near.
  static constexpr double kDeviations = 5;
  static constexpr double kFloat8Roundoff = 0x1p-4;
  /// A weight's byte is its logarithm, rounded to an eighth of a bit. With the mantissa's straight
  /// line, it is off by at most this, and by 3.1% in the root mean square.
  static constexpr double kWeightRoundoff = 0.083;
  static constexpr double kWeightCrestSquared = 7;
  /// The line's mean is taken away, but weights that all lie near their block's peak keep some.
  static constexpr double kWeightBias = 0.03;
  /// Beside the block's peak, smaller weights have the byte 0.
  static constexpr double kWeightUnderflow = 0x1p-15;
  /// Half of the smallest float8, beside a largest number that is scaled to at least 256.
  static constexpr double kFloat8Underflow = 0x1p-18;
  /// Float8 tensor cores cut each term of a sum to 13 bits below the largest. This is the standard
  /// deviation of a product over |q| |k|, whose terms have both signs.
  static constexpr double kFloat8ProductError = 0x1p-12;
  /// The same cuts over a block of 128 keys whose terms have one sign: 2^-14 each, on average.
  static constexpr double kFloat8SumBias = 0x1p-7;

  struct Key {
    double product_error = 0;  ///< The standard deviation of q · k, over |q|.
    double largest_value = 0;
    Operands::Row value;
  };

  /// Only what is left of k after centring is rounded, in steps that the largest key may decide.
  static double int8_product_error(const Operands& operands, Index first,
                                   const Operands::Row& mean) {
    constexpr double kCrest = 4;  // A rotated row's largest element over its typical one.
    double spread = 0;
    for (Index key = first; key < operands.keys().length; ++key) {
      Operands::Row k = operands.key(key).k;
      for (Index dim = 0; dim < std::ssize(k); ++dim) k[dim] -= mean[dim];
      spread = std::max(spread, magnitude_of(k).norm);
    }
    const double step = kCrest * spread / std::sqrt(mean.size()) / 127;
    return std::numbers::sqrt2 * step / std::sqrt(12);  // q and k add as much as each other.
  }

  bool quantizes_;
  double scale_;
  std::vector<Key> keys_;
  double largest_value_ = 0;
};

}  // namespace onepass::conformance
