// A row of dq, dk or dv is a weighted sum of rows of k, q or dout. It passes if its error against
// float64 is no more than these can explain:
// - scores and sums in float32;
// - weights rounded to the input type, with errors that do not conspire;
// - rounding the result.
// An entry of dbias is such a sum too. A sum with no terms must be exactly zero.
#include "conformance/compare_gradients.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_map>
#include <utility>
#include <vector>

#include "conformance/faults.hpp"
#include "conformance/reference_gradients.hpp"
#include "conformance/tensors.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

/// The error allowed to one weight of a sum.
struct WeightError {
  double rounding = 0;    ///< Independent from weight to weight.
  double systematic = 0;  ///< It may have the same sign in all.
};

/// The error allowed to a weighted sum of rows.
class Allowance {
 public:
  void add(const WeightError& weight, const Magnitude& row) {
    const double rounding = weight.rounding * row.largest;
    squares_ += rounding * rounding;
    systematic_ += weight.systematic * row.largest;
  }

  [[nodiscard]] double bound(const Vector& expected, DType dtype) const {
    if (squares_ == 0) return 0;
    const double largest = magnitude_of(expected).largest;
    return 2 * (roundoff(dtype) * largest + std::sqrt(squares_)) + systematic_ + underflow(dtype);
  }

 private:
  double squares_ = 0;
  double systematic_ = 0;
};

/// Prints increasing indices as "0..63 70..70 128..191", up to a few runs.
std::string runs_of(const std::vector<Index>& indices) {
  constexpr int kMaxRuns = 6;
  std::string text;
  auto first = indices.begin();
  for (int run = 0; run < kMaxRuns && first != indices.end(); ++run) {
    auto last = first;
    while (last + 1 != indices.end() && last[1] == *last + 1) ++last;
    text += concat(" ", *first, "..", *last);
    first = last + 1;
  }
  return first == indices.end() ? text : text + " and more";
}

/// What one of dq, dk and dv was found to hold.
class Findings {
 public:
  Findings(const char* name, const Tensor& gradient)
      : name_(name),
        gradient_(gradient),
        states_(entries_of(gradient) * tokens_of(gradient) * heads_of(gradient)) {}

  void check(const Location& row, const Vector& expected, const Allowance& allowance) {
    const double bound = allowance.bound(expected, gradient_.dtype);
    Deviation worst;
    std::vector<Index> wrong_dims;
    for (Index dim = 0; dim < dims_of(gradient_); ++dim) {
      const Deviation element{element_of(gradient_, row.place, dim), expected[dim], dim};
      if (element.error() > worst.error()) worst = element;
      if (element.error() > bound) wrong_dims.push_back(dim);
    }
    states_[index_of(row.place)] = wrong_dims.empty() ? State::kRight : State::kWrong;
    faults_.check(row, worst, bound);
    if (!wrong_dims.empty() && index_of(faults_.worst_row().place) == index_of(row.place)) {
      worst_dims_ = std::move(wrong_dims);
    }
  }

  /// The rows that were not checked are padding.
  [[nodiscard]] std::string finish() {
    const Vector zeros(dims_of(gradient_));
    const Index heads = heads_of(gradient_);
    const Index tokens = tokens_of(gradient_);
    for (Index index = 0; index < std::ssize(states_); ++index) {
      if (states_[index] != State::kUnchecked) continue;
      check({.place = {index / heads / tokens, index / heads % tokens, index % heads}}, zeros, {});
    }
    if (faults_.empty()) return {};

    std::vector<Index> wrong_rows;
    Place place = faults_.worst_row().place;
    for (place.token = 0; place.token < tokens; ++place.token) {
      if (states_[index_of(place)] == State::kWrong) wrong_rows.push_back(place.token);
    }
    return concat(faults_.describe(name_, states_.size()), "That row is wrong in dims",
                  runs_of(worst_dims_), ", and its head in rows", runs_of(wrong_rows),
                  " of the batch entry. ");
  }

 private:
  enum class State : char { kUnchecked, kRight, kWrong };

  [[nodiscard]] Index index_of(Place place) const {
    return (place.entry * tokens_of(gradient_) + place.token) * heads_of(gradient_) + place.head;
  }

  const char* name_;
  const Tensor& gradient_;
  std::vector<State> states_;  ///< (entry, token, head)
  Faults faults_;
  std::vector<Index> worst_dims_;
};

class GradientComparison {
 public:
  GradientComparison(const BackwardProblem& problem, const Strictness& strictness)
      : problem_(problem),
        forward_(problem.forward),
        strictness_(strictness),
        dq_("dq", problem.dq),
        dk_("dk", problem.dk),
        dv_("dv", problem.dv),
        dsinks_(heads_of(forward_.q)) {}

  [[nodiscard]] std::string faults() {
    for (Index sequence = 0; sequence < sequences_of(forward_); ++sequence) {
      for (Index kv_head = 0; kv_head < heads_of(forward_.k); ++kv_head) examine(sequence, kv_head);
    }
    return dq_.finish() + dk_.finish() + dv_.finish() + faults_in_dsinks() + faults_in_dbias();
  }

 private:
  struct Key {
    Magnitude k;
    Magnitude v;
    Allowance dk;
    Allowance dv;
  };

  struct SinkGradient {
    double expected = 0;
    double bound = 0;
  };

  struct BiasGradient {
    double expected = 0;
    Allowance allowance;
  };

  void examine(Index sequence, Index kv_head) {
    PlainGradients reference(problem_, sequence, kv_head);
    std::vector<Key> keys;
    for (Index key = 0; key < reference.keys().length; ++key) {
      const Place place = reference.keys().place(key, kv_head);
      keys.push_back({.k = magnitude_of(row_of(forward_.k, place)),
                      .v = magnitude_of(row_of(forward_.v, place))});
    }
    const Index group = heads_of(forward_.q) / heads_of(forward_.k);
    for (Index token = 0; token < reference.queries().length; ++token) {
      for (Index head = kv_head * group; head < (kv_head + 1) * group; ++head) {
        const Place place = reference.queries().place(token, head);
        const PlainGradients::Row& row = reference.add_row(token, head);
        const Location location{place, sequence, token};
        dq_.check(location, row.dq, allow(location, row, keys));
      }
    }
    for (Index key = 0; key < reference.keys().length; ++key) {
      const Location row{reference.keys().place(key, kv_head), sequence, key};
      dk_.check(row, reference.dk(key), keys[key].dk);
      dv_.check(row, reference.dv(key), keys[key].dv);
    }
  }

  /// Returns what the row's dq is allowed, and adds the row's part to the other gradients'.
  Allowance allow(const Location& location, const PlainGradients::Row& row,
                  std::vector<Key>& keys) {
    const Place place = location.place;
    const Magnitude q = magnitude_of(row_of(forward_.q, place));
    const Magnitude dout = magnitude_of(row_of(problem_.dout, place));
    const double delta_error =
        kSumError *
        (dout.norm * magnitude_of(row_of(forward_.out, place)).norm + std::abs(row.dlse));
    const double exp_error = kSumError * (4 + std::abs(row.lse));
    if (row.sink_probability > 0) {
      SinkGradient& sink = dsinks_[place.head];
      sink.expected -= row.sink_probability * row.delta;
      sink.bound += row.sink_probability * (delta_error + exp_error * std::abs(row.delta));
    }

    const double scale = std::abs(scale_of(forward_));
    const double cap = forward_.softcap;
    const double unit = roundoff(forward_.q.dtype);
    const double least = underflow(forward_.q.dtype);
    Allowance dq;
    for (const PlainGradients::Pair& pair : row.pairs) {
      Key& key = keys[pair.key];
      const double product_error = kSumError * scale * q.norm * key.k.norm;
      const double tanh = std::abs(pair.tanh);
      const double slope = 1 - tanh * tanh;
      const double tanh_error =
          cap > 0 ? strictness_.tanh_error * tanh + slope * product_error / cap : 0;
      const double capped_error = cap > 0 ? cap * tanh_error : product_error;
      const double score_error = capped_error + kSumError * pair.addends + exp_error;
      const double kept = pair.kept * pair.probability;
      key.dv.add({unit * kept + least, kept * score_error}, dout);

      const double dscore_error =
          std::abs(pair.dscore) * score_error +
          pair.probability * (kSumError * pair.kept * dout.norm * key.v.norm + delta_error);
      if (problem_.dbias) add_to_dbias(location, pair, dscore_error);
      const double derivative_error =
          forward_.score_function.body.empty() ? 0 : capped_error + kSumError;
      const WeightError weight{
          .rounding = unit * std::abs(pair.dproduct) + least * (1 + scale),
          .systematic =
              scale * (dscore_error * slope +
                       std::abs(pair.dscore) * (2 * tanh * tanh_error + derivative_error))};
      dq.add(weight, key.k);
      key.dk.add(weight, q);
    }
    return dq;
  }

  void add_to_dbias(const Location& row, const PlainGradients::Pair& pair, double dscore_error) {
    const Tensor dbias = problem_.dbias.value_or(Tensor{});
    const double unit = std::max(roundoff(forward_.q.dtype), roundoff(dbias.dtype));
    const double least = std::max(underflow(forward_.q.dtype), underflow(dbias.dtype));
    BiasGradient& entry =
        dbias_[table_offset_of(dbias, {row.sequence, row.place.head, row.token, pair.key})];
    entry.expected += pair.dscore;
    // The probability may underflow in the input type before its factor multiplies it.
    const double factor = pair.probability > 0 ? std::abs(pair.dscore) / pair.probability : 0;
    const double rounding =
        unit * std::abs(pair.dscore) + underflow(forward_.q.dtype) * factor + least;
    entry.allowance.add({rounding, dscore_error}, {.largest = 1});
  }

  [[nodiscard]] std::string faults_in_dbias() const {
    if (!problem_.dbias) return {};
    const Tensor& dbias = *problem_.dbias;
    const Index columns = dbias.rank > 0 ? dbias.shape[dbias.rank - 1] : 1;
    std::string first;
    Index entries = 0;
    Index wrong = 0;
    for_each_offset(dbias, [&](Index offset) {
      const auto found = dbias_.find(offset);
      const auto [expected, allowance] = found == dbias_.end() ? BiasGradient{} : found->second;
      const Deviation deviation{read_float(dbias.data, dbias.dtype, offset), expected};
      const double bound = allowance.bound({expected}, dbias.dtype);
      if (deviation.error() > bound && wrong++ == 0) {
        first = concat("dbias: error ", deviation.error(), " exceeds ", bound, " at row ",
                       entries / columns, " of all, key ", entries % columns, " (got ",
                       deviation.actual, ", expected ", expected, "). ");
      }
      ++entries;
    });
    return wrong == 0 ? "" : concat(first, wrong, " of ", entries, " entries are wrong. ");
  }

  [[nodiscard]] std::string faults_in_dsinks() const {
    if (!problem_.dsinks) return {};
    for (Index head = 0; head < std::ssize(dsinks_); ++head) {
      const auto [expected, bound] = dsinks_[head];
      const Deviation deviation{per_head(*problem_.dsinks, 0, head), expected};
      if (deviation.error() <= bound + underflow(DType::kFloat32)) continue;
      return concat("dsinks: error ", deviation.error(), " exceeds ", bound, " at head ", head,
                    " (got ", deviation.actual, ", expected ", expected, "). ");
    }
    return {};
  }

  const BackwardProblem& problem_;
  const Problem& forward_;
  Strictness strictness_;
  Findings dq_;
  Findings dk_;
  Findings dv_;
  std::vector<SinkGradient> dsinks_;
  std::unordered_map<Index, BiasGradient> dbias_;  ///< By offset.
};

}  // namespace

std::string compare_gradients(const BackwardProblem& problem, const Strictness& strictness) {
  return GradientComparison(problem, strictness).faults();
}

}  // namespace onepass::conformance
