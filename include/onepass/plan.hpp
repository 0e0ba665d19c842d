// A plan finds the prompts that the sequences of a paged batch share, so that they are read once.
#pragma once

#include <cstdint>
#include <optional>

#include "onepass/attention.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// The part of a `Problem` that is the same in every layer of a step.
struct PlanProblem {
  /// int32 (`plan_words(batch)`), dense. Its contents are opaque, and `attention` only reads them.
  Tensor plan;
  Tensor page_table;
  std::int64_t page_size = 0;
  Tensor seqused_k;
  std::optional<Tensor> cu_seqlens_q;
  std::int64_t seqlen_q = 1;  ///< Query rows of each sequence, if the queries are dense.
};

std::int64_t plan_words(std::int64_t batch);

/// Fills `problem.plan` on its device. It never waits for the GPU and can be captured in a graph.
/// Make the plan again whenever the lengths or the pages change.
void make_plan(const PlanProblem& problem, const Execution& execution = {});

}  // namespace onepass
