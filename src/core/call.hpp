// A `Problem` that has passed validation, in the one form that back ends read.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/score_options.hpp"
#include "core/portable/views.hpp"
#include "core/portable/visibility.hpp"
#include "onepass/problem.hpp"

namespace onepass {

constexpr int kMaxHeadDim = 256;
/// The most query rows, counted over all heads. It keeps every count of work items inside an `int`.
constexpr Offset kMaxQueryRows = Offset{1} << 30;

struct Call {
  Device device;
  DType dtype = DType::kFloat32;
  int head_dim = 0;
  int value_dim = 0;
  Batch batch;
  Visibility visibility;
  ScoreOptions scores;
  /// The stride of an axis with one entry is 0.
  HeadsView q;
  HeadsView k;
  HeadsView v;
  HeadsView out;
  HeadsView lse;  ///< Its data is null if LSE is not wanted.

  /// Batch entries of the tensors that `sequences` describes.
  [[nodiscard]] int entries(const Sequences& sequences) const {
    return sequences.starts ? 1 : batch.size;
  }

  /// There is no row to write. Back ends never get such a call.
  [[nodiscard]] bool empty() const {
    return entries(batch.queries) == 0 || batch.queries.tokens == 0 || batch.heads == 0;
  }
};

/// Throws `Error`, naming the argument and the rule, unless the problem is well formed. Lengths are
/// read and checked too if they are on the CPU.
Call validate(const Problem& problem);

}  // namespace onepass
