// A `Problem` that has passed validation, in the one form that back ends read.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/score_options.hpp"
#include "core/portable/views.hpp"
#include "core/portable/visibility.hpp"
#include "onepass/plan.hpp"
#include "onepass/problem.hpp"

namespace onepass {

constexpr int kMaxHeadDim = 512;
/// The most query rows, counted over all heads. It keeps every count of work items inside an `int`.
constexpr Offset kMaxQueryRows = Offset{1} << 30;

struct Call {
  Device device;
  DType dtype = DType::kFloat32;  ///< Of out and qv.
  DType query_dtype = DType::kFloat32;
  DType cache_dtype = DType::kFloat32;  ///< Of k and v.
  int head_dim = 0;                     ///< In values, so twice the last axis of an int4 cache.
  int value_dim = 0;
  Batch batch;
  Visibility visibility;
  ScoreOptions scores;
  Scales scales;
  /// The stride of an axis with one entry is 0.
  HeadsView q;
  HeadsView k;
  HeadsView v;
  HeadsView out;
  HeadsView lse;  ///< Its data is null if LSE is not wanted.
  HeadsView qv;   ///< Its data is null if there is none.
  bool batch_invariant = false;
  int max_seqlen_q = 0;       ///< A hint. 0: unknown.
  const int* plan = nullptr;  ///< `PrefixPlan::words(batch.size)` words, or null.

  /// Batch entries of the tensors that `sequences` describes.
  [[nodiscard]] int entries(const Sequences& sequences) const {
    return sequences.starts ? 1 : batch.size;
  }

  /// There is no row to write. Back ends never get such a call.
  [[nodiscard]] bool empty() const {
    return entries(batch.queries) == 0 || batch.queries.tokens == 0 || batch.heads == 0;
  }
};

/// A validated `PlanProblem`. Its batch has no heads, and may be empty.
struct PlanCall {
  Device device;
  Batch batch;
  int* plan = nullptr;
};

/// Throws `Error`, naming the argument and the rule, unless the problem is well formed. Lengths are
/// read and checked too if they are on the CPU.
Call validate(const Problem& problem);
PlanCall validate_plan(const PlanProblem& problem);

}  // namespace onepass
