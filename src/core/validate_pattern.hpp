// The rules of the tensors that are indexed by sequence, head, query and key.
#pragma once

#include <cstdint>

#include "core/argument.hpp"
#include "core/portable/batch.hpp"
#include "core/portable/mask_rules.hpp"

namespace onepass {

/// Checks one axis of `tensor` at a time against the batch.
class ScoreAxes {
 public:
  ScoreAxes(const Argument& tensor, const Batch& batch, const Inputs& input)
      : tensor_(tensor), batch_(batch), lengths_are_readable_(input.are_readable()) {}

  void require_rank_up_to(int rank, const char* axes) const;
  void require_batch(int axis) const;
  void require_heads_or_one(int axis) const;
  void require_divisor_of_heads(int axis) const;
  /// Each entry stands for `block` tokens.
  void require_queries(int axis, std::int64_t block = 1) const;
  void require_keys(int axis, std::int64_t block = 1) const;

 private:
  void require_tokens(int axis, std::int64_t block, const Sequences& rows, const char* what) const;

  const Argument& tensor_;
  const Batch& batch_;
  bool lengths_are_readable_;
};

/// The result's `bits` have a shape but no memory.
PatternView validate_pattern(const Pattern& pattern, const Batch& batch, const Inputs& input);

}  // namespace onepass
