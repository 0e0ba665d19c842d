// Attention as it is defined. It reads a `Problem` in host memory, and on purpose shares no logic
// with validation, visibility, the planner or any kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <vector>

#include "core/elements.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

using Index = std::int64_t;

/// One row of q, k, v or out. A packed tensor has a single batch entry.
struct Place {
  Index entry = 0;
  Index token = 0;
  Index head = 0;
};

inline Index heads_of(const Tensor& rows) { return rows.shape[rows.rank - 2]; }
inline Index tokens_of(const Tensor& rows) { return rows.shape[rows.rank - 3]; }
inline Index dims_of(const Tensor& rows) { return rows.shape[rows.rank - 1]; }
inline Index entries_of(const Tensor& rows) { return rows.rank == 4 ? rows.shape[0] : 1; }

inline Index offset_of(const Tensor& rows, Place place, Index dim) {
  const Index* strides = rows.strides.data() + rows.rank - 3;
  return place.entry * rows.strides[0] + place.token * strides[0] + place.head * strides[1] +
         dim * strides[2];
}

inline float element_of(const Tensor& rows, Place place, Index dim) {
  return read_float(rows.data, rows.dtype, offset_of(rows, place, dim));
}

inline Index integer_of(const Tensor& vector, Index index) {
  const Index offset = index * vector.strides[0];
  return vector.dtype == DType::kInt64 ? static_cast<const std::int64_t*>(vector.data)[offset]
                                       : static_cast<const std::int32_t*>(vector.data)[offset];
}

inline float per_head(const Tensor& numbers, Index sequence, Index head) {
  const Index first = numbers.rank == 2 ? sequence * numbers.strides[0] : 0;
  return read_float(numbers.data, numbers.dtype, first + head * numbers.strides[numbers.rank - 1]);
}

inline double sink_of(const Problem& problem, Index head) {
  return problem.sinks ? per_head(*problem.sinks, 0, head)
                       : -std::numeric_limits<double>::infinity();
}

inline double scale_of(const Problem& problem) {
  return problem.scale ? *problem.scale : 1 / std::sqrt(dims_of(problem.q));
}

/// The used rows of one sequence.
struct Extent {
  Index entry = 0;
  Index first = 0;
  Index length = 0;

  [[nodiscard]] Place place(Index token, Index head) const { return {entry, first + token, head}; }
};

inline Extent extent_of(const Tensor& rows, const std::optional<Tensor>& starts,
                        const std::optional<Tensor>& used, Index sequence) {
  Extent extent{.entry = sequence, .length = tokens_of(rows)};
  if (starts) {
    const Index first = integer_of(*starts, sequence);
    extent = {.first = first, .length = integer_of(*starts, sequence + 1) - first};
  }
  if (used) extent.length = integer_of(*used, sequence);
  return extent;
}

inline bool sees(const Mask& mask, Index position, Index key) {
  if (mask.causal && key > position) return false;
  if (mask.window_left >= 0 && position - key > mask.window_left) return false;
  if (mask.window_right >= 0 && key - position > mask.window_right) return false;
  return mask.chunk == 0 || (position >= 0 && position / mask.chunk == key / mask.chunk);
}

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
    return float_from_bits(round_off(std::bit_cast<std::uint32_t>(value), dropped) << dropped);
  }
};

/// Attention over one sequence's keys in one KV head, a query row at a time.
template <typename Precision>
class PlainAttention {
 public:
  using Real = typename Precision::Real;

  struct Row {
    std::vector<Real> products;       ///< q · k, for each key.
    std::vector<Real> biases;         ///< ALiBi's term, for each key.
    std::vector<Real> probabilities;  ///< For each key.
    std::vector<Real> out;
    Real lse = 0;
  };

  PlainAttention(const Problem& problem, Index sequence, Index kv_head, Precision precision)
      : problem_(problem),
        precision_(precision),
        sequence_(sequence),
        queries_(extent_of(problem.q, problem.cu_seqlens_q, problem.seqused_q, sequence)),
        keys_(extent_of(problem.k, problem.cu_seqlens_k, problem.seqused_k, sequence)) {
    for (Index dim = 0; dim < dims_of(problem.k); ++dim) {
      for (Index key = 0; key < keys_.length; ++key) {
        k_.push_back(element_of(problem.k, keys_.place(key, kv_head), dim));
      }
    }
    for (Index key = 0; key < keys_.length; ++key) {
      for (Index dim = 0; dim < dims_of(problem.v); ++dim) {
        v_.push_back(element_of(problem.v, keys_.place(key, kv_head), dim));
      }
    }
  }

  [[nodiscard]] const Extent& queries() const { return queries_; }
  [[nodiscard]] const Extent& keys() const { return keys_; }

  /// The result lasts until the next call.
  const Row& attend(Index query, Index head) {
    row_.products.assign(keys_.length, 0);
    for (Index dim = 0; dim < dims_of(problem_.q); ++dim) {
      add_multiple(row_.products, element_of(problem_.q, queries_.place(query, head), dim), k_,
                   dim);
    }
    score(query, head);
    softmax(static_cast<Real>(sink_of(problem_, head)));
    row_.out.assign(dims_of(problem_.v), 0);
    for (Index key = 0; key < keys_.length; ++key) {
      add_multiple(row_.out, row_.probabilities[key], v_, key);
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

  void score(Index query, Index head) {
    const bool top_left = problem_.mask.alignment == Alignment::kTopLeft;
    const Index position = top_left ? query : query + keys_.length - queries_.length;
    const auto scale = static_cast<Real>(scale_of(problem_));
    const Real cap = problem_.softcap;
    const Real slope =
        problem_.alibi_slopes ? per_head(*problem_.alibi_slopes, sequence_, head) : 0;
    scores_.assign(keys_.length, kHidden);
    row_.biases.assign(keys_.length, 0);
    for (Index key = 0; key < keys_.length; ++key) {
      if (!sees(problem_.mask, position, key)) continue;
      Real score = precision_.round(scale * precision_.round(row_.products[key]));
      if (cap > 0) score = precision_.round(cap * precision_.round(std::tanh(score / cap)));
      row_.biases[key] = -slope * static_cast<Real>(std::abs(position - key));
      scores_[key] = precision_.round(score + row_.biases[key]);
    }
  }

  void softmax(Real sink) {
    row_.probabilities.assign(keys_.length, 0);
    row_.lse = kHidden;
    Real peak = sink;
    for (const Real score : scores_) peak = std::max(peak, score);
    if (peak == kHidden) return;

    double sum = std::exp(sink - peak);
    for (Index key = 0; key < keys_.length; ++key) {
      // Weights below e^-60 change nothing that float32 can show, and would be slow subnormals.
      if (scores_[key] - peak < -60) continue;
      sum += row_.probabilities[key] = std::exp(scores_[key] - peak);
    }
    for (Real& weight : row_.probabilities)
      weight = precision_.round(static_cast<Real>(weight / sum));
    row_.lse = static_cast<Real>(peak + std::log(sum));
  }

  const Problem& problem_;
  Precision precision_;
  Index sequence_;
  Extent queries_;
  Extent keys_;
  std::vector<Real> k_;  ///< (dim, key)
  std::vector<Real> v_;  ///< (key, dim)
  std::vector<Real> scores_;
  Row row_;
};

}  // namespace onepass::conformance
