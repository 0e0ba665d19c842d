// The results of query rows over some of their keys, until they are merged.
#pragma once

#include <memory>
#include <utility>
#include <vector>

#include "core/call.hpp"

namespace onepass::cpu {

struct QueryRow {
  const Sequence* sequence;
  int token;
  int head;
};

class Partials {
 public:
  /// One sequence's share.
  struct Share {
    int pieces = 0;   ///< Partial results of each row.
    int end_key = 0;  ///< They cover the keys before this one.
  };

  // The places of a partial result's numbers. Its weights are exp(score - peak).
  static constexpr int kPeak = 0;
  static constexpr int kSum = 1;
  static constexpr int kValues = 2;  ///< weights · V

  Partials() = default;

  Partials(const Call& call, std::vector<Share> shares)
      : shares_(std::move(shares)), heads_(call.batch.heads), width_(kValues + call.value_dim) {
    Offset count = 0;
    for (int i = 0; i < std::ssize(shares_); ++i) {
      starts_.push_back(count);
      count += call.batch.queries[i].length * heads_ * shares_[i].pieces;
    }
    numbers_ = std::make_unique_for_overwrite<double[]>(count * width_);
  }

  [[nodiscard]] bool empty() const { return shares_.empty(); }

  [[nodiscard]] Share share_of(const Sequence& sequence) const {
    return empty() ? Share{} : shares_[sequence.index];
  }

  [[nodiscard]] double* at(const QueryRow& row, int piece) const {
    const int sequence = row.sequence->index;
    const Offset first = (row.token * heads_ + row.head) * shares_[sequence].pieces;
    return &numbers_[(starts_[sequence] + first + piece) * width_];
  }

 private:
  std::vector<Share> shares_;  ///< By sequence, or empty.
  std::vector<Offset> starts_;
  std::unique_ptr<double[]> numbers_;
  Offset heads_ = 0;
  Offset width_ = 0;
};

}  // namespace onepass::cpu
