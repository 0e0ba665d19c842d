// Attention as it is defined. It reads a `Problem` in host memory, and on purpose shares no logic
// with validation, visibility, the planner or any kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <vector>

#include "conformance/operands.hpp"
#include "conformance/row_rules.hpp"
#include "core/elements.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

/// The reference: float64 throughout.
struct Float64 {
  using Real = double;

  [[nodiscard]] static double round(double value) { return value; }
};

/// What a framework's plain operators do: sums in float32, and each result rounded to the input
/// type. Only the digits are rounded, so that a score too large for float16 still has an answer.
struct InputPrecision {
  using Real = float;
  DType dtype;

  [[nodiscard]] float round(float value) const {
    if (dtype == DType::kFloat32) return value;
    const int dropped = dtype == DType::kBFloat16 ? 16 : 13;
    const float rounded =
        float_from_bits(round_off(std::bit_cast<std::uint32_t>(value), dropped) << dropped);
    return std::isinf(rounded) ? value : rounded;
  }
};

/// Attention over one sequence's keys in one KV head, a query row at a time.
template <typename Precision>
class PlainAttention {
 public:
  using Real = typename Precision::Real;

  struct Row {
    std::vector<Real> products;       ///< q · k + qv · v, for each key.
    std::vector<Real> addends;        ///< The sizes of what is added to each key's score.
    std::vector<Real> probabilities;  ///< For each key.
    std::vector<Real> weights;        ///< The same after dropout.
    std::vector<Real> out;
    Real lse = 0;
  };

  PlainAttention(const Operands& operands, Precision precision)
      : operands_(operands),
        problem_(operands.problem()),
        precision_(precision),
        keys_(operands.keys().length),
        k_(keys_ * operands.product_dims()),
        v_(keys_ * operands.value_dims()) {
    for (Index key = operands.first_seen_key(); key < keys_; ++key) {
      const auto [k, v] = operands.key(key);
      for (Index dim = 0; dim < std::ssize(k); ++dim) {
        k_[dim * keys_ + key] = static_cast<Real>(k[dim]);
      }
      std::ranges::copy(v, v_.begin() + key * std::ssize(v));
    }
  }

  /// The result lasts until the next call.
  const Row& attend(Index query, Index head) {
    row_.products.assign(keys_, 0);
    for (Index dim = 0; const double element : operands_.query(query, head)) {
      add_multiple(row_.products, static_cast<Real>(element), k_, dim++);
    }
    const RowRules rules(operands_, query, head);
    score(query, head, rules);
    softmax(static_cast<Real>(sink_of(problem_, head)));
    row_.out.assign(operands_.value_dims(), 0);
    row_.weights = row_.probabilities;
    for (Index key = 0; key < keys_; ++key) {
      Real& weight = row_.weights[key];
      if (weight == 0) continue;
      weight = precision_.round(weight * static_cast<Real>(rules.kept(key)));
      add_multiple(row_.out, weight, v_, key);
    }
    for (Real& element : row_.out) element = precision_.round(element);
    return row_;
  }

 private:
  static constexpr Real kHidden = -std::numeric_limits<Real>::infinity();

  /// sums += factor * matrix[row]
  static void add_multiple(std::vector<Real>& sums, Real factor, const std::vector<Real>& matrix,
                           Index row) {
    if (factor == 0) return;
    const Real* terms = matrix.data() + row * sums.size();
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
  }

  void score(Index query, Index head, const RowRules& rules) {
    const Index position = operands_.query_position(query);
    const auto scale = static_cast<Real>(scale_of(problem_));
    const Real cap = problem_.softcap;
    const Real slope =
        problem_.alibi_slopes ? per_head(*problem_.alibi_slopes, operands_.index(), head) : 0;
    scores_.assign(keys_, kHidden);
    row_.addends.assign(keys_, 0);
    for (Index key = 0; key < keys_; ++key) {
      if (!rules.sees(key)) continue;
      Real score = precision_.round(scale * precision_.round(row_.products[key]));
      if (cap > 0) score = precision_.round(cap * precision_.round(std::tanh(score / cap)));
      const Real changed = precision_.round(static_cast<Real>(rules.changed(score, key)));
      const Real alibi =
          -slope * static_cast<Real>(std::abs(position - operands_.key_position(key)));
      const auto bias = static_cast<Real>(rules.bias(key));
      row_.addends[key] = std::abs(changed - score) + std::abs(alibi) + std::abs(bias);
      scores_[key] = precision_.round(changed + alibi + bias);
    }
  }

  void softmax(Real sink) {
    row_.probabilities.assign(keys_, 0);
    row_.lse = kHidden;
    Real peak = sink;
    for (const Real score : scores_) peak = std::max(peak, score);
    if (peak == kHidden) return;

    double sum = std::exp(sink - peak);
    for (Index key = 0; key < keys_; ++key) {
      // Weights below e^-60 change nothing that float32 can show, and would be slow subnormals.
      if (scores_[key] - peak < -60) continue;
      sum += row_.probabilities[key] = std::exp(scores_[key] - peak);
    }
    for (Real& weight : row_.probabilities)
      weight = precision_.round(static_cast<Real>(weight / sum));
    row_.lse = static_cast<Real>(peak + std::log(sum));
  }

  const Operands& operands_;
  const Problem& problem_;
  Precision precision_;
  Index keys_;
  std::vector<Real> k_;  ///< (dim, key)
  std::vector<Real> v_;  ///< (key, dim)
  std::vector<Real> scores_;
  Row row_;
};

}  // namespace onepass::conformance
