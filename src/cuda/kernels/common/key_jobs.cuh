// What the warps of a backward block are told about its work items and their steps.
#pragma once

#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/sparse_steps.cuh"

namespace onepass::cuda {

/// A work item, with what the other warps would otherwise each work out from it.
struct alignas(16) Job {
  static constexpr int kNoMore = -1;

  Visibility::Reach slab_steps[kKeySlabs];
  KeyItem item;
  int sweep_steps;
  int steps;  ///< Those that a sparse mask leaves, or `kNoMore`.
};

/// One warp fills in a job.
inline void describe(Job& job, const KeyItem& item, const BackwardParams& params) {
  const KeyPlanner& planner = params.planner;
  job.item = item;
  sync_warp();
  if constexpr (kVariant.sparse) {
    job.steps = trim_to_visited(job.item, planner, params.variant.sparsity.tiles);
  } else {
    job.steps = planner.steps_in(job.item);
  }
  job.sweep_steps = planner.steps_in_sweep(job.item);
  if (lane_index() < kKeySlabs) {
    const int first_key = job.item.keys.begin + lane_index() * kSlabRows;
    job.slab_steps[lane_index()] =
        planner.steps_seeing(job.item, {first_key, first_key + kSlabRows});
  }
  sync_warp();
}

/// Where one step's dQ goes.
struct alignas(16) QueryTarget {
  float* sum;
  short rows;
  bool is_last;
  int earlier_terms;
  unsigned short* dq;
  unsigned* counter;
};

template <BackwardConfig kConfig>
QueryTarget target_of(const BackwardParams& params, const KeyItem& item, const KeyStep& step) {
  const auto& [numbers, sums, counters] = params.query_sums;
  const Span& span = item.sequence.queries;
  const int token = step.queries.begin;
  const TermPlace place =
      place_among_visited(params.planner, params.variant.sparsity.tiles, item, step);
  return {.sum = sums + numbers.row(span, step.head, token) * kConfig.head_dim,
          .rows = static_cast<short>(step.queries.size()),
          .is_last = place.is_last,
          .earlier_terms = place.earlier_terms,
          .dq = params.dq.view.row<unsigned short>(span.batch, span.first_row + token, step.head),
          .counter = counters + numbers.counter(span, item.sequence.index, step.head, token)};
}

}  // namespace onepass::cuda
