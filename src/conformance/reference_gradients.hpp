// The gradients of attention as they are defined, in float64, from the out and LSE that are given.
#pragma once

#include <cmath>
#include <cstddef>
#include <optional>
#include <vector>

#include "conformance/operands.hpp"
#include "conformance/row_rules.hpp"
#include "onepass/backward.hpp"

namespace onepass::conformance {

using Vector = Operands::Row;

inline Vector row_of(const Tensor& rows, Place place) {
  Vector row(dims_of(rows));
  for (Index dim = 0; dim < dims_of(rows); ++dim) row[dim] = element_of(rows, place, dim);
  return row;
}

/// One sequence's keys in one KV head, a query row at a time.
class PlainGradients {
 public:
  /// A query and one key that it sees.
  struct Pair {
    Index key = 0;
    double tanh = 0;        ///< Of the softcap.
    double addends = 0;     ///< The sizes of what is added to the score.
    double derivative = 1;  ///< Of the score function.
    double kept = 1;        ///< Dropout's factor.
    double probability = 0;
    double dscore = 0;
    double dproduct = 0;  ///< The gradient of q · k.
  };

  struct Row {
    double lse = 0;
    double dlse = 0;
    double delta = 0;  ///< dout · out - dlse
    double sink_probability = 0;
    std::vector<Pair> pairs;
    Vector dq;
  };

  PlainGradients(const BackwardProblem& problem, Index sequence, Index kv_head)
      : problem_(problem),
        forward_(problem.forward),
        layout_(forward_, sequence),
        dk_(keys().length, Vector(dims_of(forward_.k))),
        dv_(keys().length, Vector(dims_of(forward_.v))) {
    for (Index key = 0; key < keys().length; ++key) {
      k_.push_back(row_of(forward_.k, keys().place(key, kv_head)));
      v_.push_back(row_of(forward_.v, keys().place(key, kv_head)));
    }
  }

  [[nodiscard]] const Extent& queries() const { return layout_.queries(); }
  [[nodiscard]] const Extent& keys() const { return layout_.keys(); }

  /// The sums over the rows that have been added.
  [[nodiscard]] const Vector& dk(Index key) const { return dk_[key]; }
  [[nodiscard]] const Vector& dv(Index key) const { return dv_[key]; }

  /// The result lasts until the next call.
  const Row& add_row(Index query, Index head) {
    const Place place = queries().place(query, head);
    const Vector q = row_of(forward_.q, place);
    const Vector dout = row_of(problem_.dout, place);
    row_.lse = number_of(forward_.lse, place);
    row_.dlse = number_of(problem_.dlse, place);
    row_.delta = dot(dout, row_of(forward_.out, place)) - row_.dlse;
    row_.sink_probability = probability_of(sink_of(forward_, head));
    row_.pairs.clear();
    row_.dq.assign(q.size(), 0);

    const Index position = layout_.query_position(query);
    const double scale = scale_of(forward_);
    const double cap = forward_.softcap;
    const double slope =
        forward_.alibi_slopes ? per_head(*forward_.alibi_slopes, layout_.index(), head) : 0;
    const RowRules rules(layout_, query, head);
    for (Index key = 0; key < keys().length; ++key) {
      if (!rules.sees(key)) continue;
      const double scaled = scale * dot(q, k_[key]);
      const double tanh = cap > 0 ? std::tanh(scaled / cap) : 0;
      const double capped = cap > 0 ? cap * tanh : scaled;
      const double changed = rules.changed(capped, key);
      const double alibi = -slope * static_cast<double>(std::abs(position - key));
      const double bias = rules.bias(key);
      Pair pair{.key = key,
                .tanh = tanh,
                .addends = std::abs(changed - capped) + std::abs(alibi) + std::abs(bias),
                .derivative = rules.derivative(capped, key),
                .kept = rules.kept(key),
                .probability = probability_of(changed + alibi + bias)};
      pair.dscore = pair.probability * (pair.kept * dot(dout, v_[key]) - row_.delta);
      pair.dproduct = pair.dscore * pair.derivative * (1 - pair.tanh * pair.tanh) * scale;
      add_multiple(row_.dq, pair.dproduct, k_[key]);
      add_multiple(dk_[key], pair.dproduct, q);
      add_multiple(dv_[key], pair.kept * pair.probability, dout);
      row_.pairs.push_back(pair);
    }
    return row_;
  }

 private:
  static double number_of(const std::optional<Tensor>& numbers, Place place) {
    return numbers ? read_float(numbers->data, numbers->dtype, lse_offset_of(*numbers, place)) : 0;
  }

  static double dot(const Vector& a, const Vector& b) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (std::size_t i = 0; i < a.size(); ++i) sum += a[i] * b[i];
    return sum;
  }

  static void add_multiple(Vector& sums, double factor, const Vector& terms) {
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += factor * terms[i];
  }

  /// Also 0 where both are -inf. Below the bound, products would be slow subnormals.
  [[nodiscard]] double probability_of(double score) const {
    return score > row_.lse - 200 ? std::exp(score - row_.lse) : 0;
  }

  const BackwardProblem& problem_;
  const Problem& forward_;
  SequenceLayout layout_;
  std::vector<Vector> k_;
  std::vector<Vector> v_;
  std::vector<Vector> dk_;
  std::vector<Vector> dv_;
  Row row_;
};

}  // namespace onepass::conformance
