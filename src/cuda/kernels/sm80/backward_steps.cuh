// What the backward kernel's warps need to know of each step. It takes hundreds of instructions to
// work out, so one warp does that for a batch of steps at a time, with a lane for each.
#pragma once

#include "cuda/kernels/common/key_jobs.cuh"
#include "cuda/kernels/common/query_statistics.cuh"
#include "cuda/kernels/sm80/rows.cuh"

namespace onepass::cuda {

struct alignas(16) StepPlan {
  QueryTarget target;
  const char* queries;
  const char* douts;
  StatisticsRows statistics;
  int sweep;
  int step;
  bool masked[kKeySlabs];
  bool is_partial;
};

/// A ring of two batches. Each job starts a new one.
class StepPlans {
 public:
  /// Dropout needs the room.
  static constexpr int kBatch = kVariant.dropout ? 4 : 8;

  [[nodiscard]] const StepPlan& operator[](unsigned place) const {
    return plans_[place % (2 * kBatch)];
  }

  /// One warp plans the job's batch that starts after `taken` steps, at `place` in the ring.
  template <BackwardConfig kConfig>
  void fill(unsigned place, const BackwardParams& params, const Job& job, int taken,
            StepWalk& walk) {
    const int count = uniform(lesser(job.steps - taken, kBatch));
    int index = taken + lesser(lane_index(), count - 1);
    bool is_partial = false;
    if constexpr (kVariant.sparse) {
#pragma unroll 1
      for (int lane = 0; lane < count; ++lane) {
        walk.advance(params.planner, params.variant.sparsity.tiles, job.item);
        index = lane_index() >= lane ? walk.index() : index;
        is_partial = lane_index() >= lane ? walk.is_partial() : is_partial;
      }
    }
    const StepPlan plan = plan_of<kConfig>(params, job, index, is_partial);
    if (lane_index() < count) plans_[place % (2 * kBatch) + lane_index()] = plan;
  }

 private:
  template <BackwardConfig kConfig>
  static StepPlan plan_of(const BackwardParams& params, const Job& job, unsigned index,
                          bool is_partial) {
    const int sweep = static_cast<int>(index / job.sweep_steps);
    const int in_sweep = static_cast<int>(index % job.sweep_steps);
    const KeyStep step = params.planner.step(job.item, sweep, in_sweep);
    const Span& span = job.item.sequence.queries;
    return {.target = target_of<kConfig>(params, job.item, step),
            .queries = DenseRows::of(params.rows.q, span, step.head, step.queries).first,
            .douts = DenseRows::of(params.rows.dout, span, step.head, step.queries).first,
            .statistics = StatisticsRows::of(params, span, step),
            .sweep = sweep,
            .step = in_sweep,
            .masked = {!job.slab_steps[0].all.contains(in_sweep),
                       !job.slab_steps[1].all.contains(in_sweep)},
            .is_partial = is_partial};
  }

  StepPlan plans_[2 * kBatch];
};

}  // namespace onepass::cuda
