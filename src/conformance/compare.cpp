// A row of out passes if its error against float64 is within both of these:
// - twice the greatest error of plain attention in the input type, plus a rounding term;
// - the most that float32 scores and weights rounded to the input type can explain. This keeps the
//   test sharp where plain attention is itself far off, as it is for large scores.
// LSE must be as accurate as float32 scores allow. A prompt that is multiplied in eight bits is
// held to the rounding term and to what `EightBitError` explains.
#include "conformance/compare.hpp"

#include <algorithm>
#include <cmath>
#include <optional>
#include <vector>

#include "conformance/eight_bit_error.hpp"
#include "conformance/faults.hpp"
#include "conformance/reference.hpp"

namespace onepass::conformance {
namespace {

/// What one query row was found to hold, and what it is allowed.
struct Finding : Location {
  Deviation out;  ///< The row's worst element.
  Deviation lse;
  double rounding = 0;
  double explicable = 0;
  double underflow = 0;
  double lse_bound = 0;
  std::optional<double> eight_bit_bound;
};

class Comparison {
 public:
  Comparison(const Problem& problem, const Strictness& strictness)
      : problem_(problem),
        strictness_(strictness),
        rows_(entries_of(problem.q) * tokens_of(problem.q) * heads_of(problem.q)) {
    if (rows_.empty()) return;
    for (Index sequence = 0; sequence < sequences_of(problem); ++sequence) {
      for (Index kv_head = 0; kv_head < heads_of(problem.k); ++kv_head) examine(sequence, kv_head);
    }
    examine_padding();
  }

  [[nodiscard]] std::string faults() const {
    Faults out;
    Faults lse;
    for (const Finding& row : rows_) {
      const double bound =
          row.eight_bit_bound.value_or(std::min(2 * plain_error_ + row.rounding, row.explicable));
      const double least = row.sequence < 0 ? 0 : row.underflow;
      out.check(row, row.out, strictness_.exact ? least : bound + least);
      lse.check(row, row.lse, row.lse_bound);
    }
    return out.describe("out", rows_.size()) + lse.describe("lse", rows_.size());
  }

 private:
  using Reference = PlainAttention<Float64>;

  static constexpr Index kDecodeRows = 64;  ///< Queries times the heads that share a KV head.

  struct KeySize {
    double key_norm;
    double largest_value;
  };

  [[nodiscard]] DType precision() const {
    return strictness_.operand_dtype.value_or(problem_.out.dtype);
  }

  void examine(Index sequence, Index kv_head) {
    const Operands operands(problem_, sequence, kv_head);
    Reference reference(operands, {});
    std::optional<EightBitError> eight_bits;
    std::optional<PlainAttention<InputPrecision>> plain;
    if (is_in_eight_bits(operands)) {
      eight_bits.emplace(operands);
    } else {
      plain.emplace(operands, InputPrecision{precision()});
    }
    std::vector<KeySize> keys(operands.keys().length);
    for (Index key = operands.first_seen_key(); key < std::ssize(keys); ++key) {
      const auto [k, v] = operands.key(key);
      keys[key] = {magnitude_of(k).norm, magnitude_of(v).largest};
    }

    const Index group = heads_of(problem_.q) / heads_of(problem_.k);
    for (Index token = 0; token < operands.queries().length; ++token) {
      for (Index head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const Reference::Row& expected = reference.attend(token, head);
        if (plain) note_plain_error(plain->attend(token, head).out, expected.out);
        Finding& row = measure(operands.queries().place(token, head), expected);
        row.sequence = sequence;
        row.token = token;
        allow(row, expected, magnitude_of(operands.query(token, head)).norm, keys, eight_bits);
      }
    }
  }

  /// A sequence that decodes from pages is promised the usual accuracy in every mode.
  [[nodiscard]] bool is_in_eight_bits(const SequenceLayout& sequence) const {
    if (!strictness_.multiplies_in_eight_bits) return false;
    if (problem_.q.dtype != DType::kFloat8 && !problem_.quantize) return false;
    const Index queries = problem_.cu_seqlens_q ? sequence.queries().length : tokens_of(problem_.q);
    const bool is_short = queries * heads_of(problem_.q) <= kDecodeRows * heads_of(problem_.k);
    return !is_short || !problem_.cache.page_table || problem_.batch_invariant ||
           problem_.dropout.rate > 0;
  }

  void note_plain_error(const std::vector<float>& plain, const std::vector<double>& expected) {
    for (std::size_t dim = 0; dim < plain.size(); ++dim) {
      plain_error_ = std::max(plain_error_, std::abs(plain[dim] - expected[dim]));
    }
  }

  void examine_padding() {
    Reference::Row expected{.out = std::vector<double>(dims_of(problem_.v))};
    const Index heads = heads_of(problem_.q);
    const Index tokens = tokens_of(problem_.q);
    for (Index index = 0; index < std::ssize(rows_); ++index) {
      if (rows_[index].sequence >= 0) continue;
      const Place place{index / heads / tokens, index / heads % tokens, index % heads};
      expected.lse = sink_of(problem_, place.head);
      allow(measure(place, expected), expected, 0, {}, {});
    }
  }

  Finding& measure(Place place, const Reference::Row& expected) {
    const Index token = place.entry * tokens_of(problem_.q) + place.token;
    Finding& row = rows_[token * heads_of(problem_.q) + place.head];
    row.place = place;
    for (Index dim = 0; dim < dims_of(problem_.v); ++dim) {
      const Deviation element{element_of(problem_.out, place, dim), expected.out[dim], dim};
      if (element.error() > row.out.error()) row.out = element;
    }
    if (problem_.lse) {
      const Tensor& lse = *problem_.lse;
      const Index offset = lse_offset_of(lse, place);
      row.lse = {.actual = read_float(lse.data, lse.dtype, offset), .expected = expected.lse};
    }
    return row;
  }

  void allow(Finding& row, const Reference::Row& expected, double query_norm,
             const std::vector<KeySize>& keys,
             const std::optional<EightBitError>& eight_bits) const {
    const double scale = std::abs(scale_of(problem_));
    const double product_error =
        kSumError + (strictness_.operand_dtype ? roundoff(precision()) : 0);
    // Each of these is weighted by the keys' probabilities.
    double score_error = 0;
    double term_error = 0;
    double value_size = 0;
    double value_squares = 0;
    for (std::size_t key = 0; key < keys.size(); ++key) {
      const double probability = expected.probabilities[key];
      if (probability == 0) continue;
      double error = product_error * scale * query_norm * keys[key].key_norm;
      if (const double cap = problem_.softcap; cap > 0) {
        const double tanh = std::abs(std::tanh(scale * expected.products[key] / cap));
        error = error * (1 - tanh * tanh) + strictness_.tanh_error * cap * tanh;
      }
      error += kSumError * expected.addends[key];
      score_error += probability * error;
      const double term = expected.weights[key] * keys[key].largest_value;
      term_error += term * error;
      value_size += term;
      value_squares += term * term;
    }

    const double largest_out = magnitude_of(expected.out).largest;
    const double unit = roundoff(precision());
    // Rounding out once, and each weight once with errors that do not conspire. It matters when the
    // problem is so small that plain attention is lucky.
    row.rounding = (unit + kSumError) * (largest_out + std::sqrt(value_squares));
    // A score's error moves its own term, and through the denominator all terms. Under a sink that
    // takes most of the weight, the second is far the smaller.
    row.explicable = (3 * unit + 4 * kSumError + score_error) * value_size + term_error;
    row.underflow = underflow(problem_.out.dtype) * (1 + scaled_weight_underflows(expected));
    if (std::isfinite(expected.lse)) {
      row.lse_bound = score_error + kSumError * (8 + std::abs(expected.lse) / 2);
    }
    if (eight_bits) {
      const EightBitError::Bounds added = eight_bits->of(expected, query_norm);
      row.eight_bit_bound = row.rounding + added.out;
      row.lse_bound += added.lse;
    }
  }

  /// With an integer cache, each weight may be multiplied by its `v_scale` before it is rounded. It
  /// may then underflow, and the integers magnify that. The weights are those against the peak.
  [[nodiscard]] double scaled_weight_underflows(const Reference::Row& expected) const {
    if (!problem_.quantization.v_scale || expected.probabilities.empty()) return 0;
    const auto weights =
        std::ranges::count_if(expected.probabilities, [](double p) { return p > 0; });
    const double largest_integer = problem_.v.dtype == DType::kInt8 ? 128 : 8;
    return largest_integer * std::sqrt(weights) * std::ranges::max(expected.probabilities);
  }

  const Problem& problem_;
  Strictness strictness_;
  std::vector<Finding> rows_;  ///< (entry, token, head)
  double plain_error_ = 0;
};

}  // namespace

std::string compare(const Problem& problem, const Strictness& strictness) {
  return Comparison(problem, strictness).faults();
}

}  // namespace onepass::conformance
