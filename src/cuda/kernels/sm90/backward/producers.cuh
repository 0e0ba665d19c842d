// The four warps that serve the others. Two load, and two keep the order of the sums for dQ, so
// that no warp that multiplies waits for a round trip to a counter.
#pragma once

#include "cuda/kernels/common/ordered_sum.cuh"
#include "cuda/kernels/sm90/backward/state.cuh"
#include "cuda/kernels/sm90/producers.cuh"

namespace onepass::cuda {

/// The next item is drawn when this many steps of the current one are left to load.
constexpr int kDrawAheadSteps = 2;

template <typename Cursor>
void load_block(Cursor& tiles, const TensorMap& map, const KeyItem& item) {
  const Range tokens{.begin = item.keys.begin, .end = item.sequence.keys.length};
  load_async(tiles.slot(), tiles.reserve(), map,
             {item.sequence.keys, item.kv_head, tokens, kItemKeys}, kItemKeys);
  tiles.advance();
}

/// Finds work items, and loads their K and V.
template <BackwardConfig kConfig>
void find_jobs(BackwardState<kConfig>& shared, const BackwardParams& params) {
  Schedule schedule(params);
  auto jobs = shared.jobs();
  auto keys = shared.keys();
  auto values = shared.values();
  int wanted_parity = 0;
#pragma unroll 1
  for (; schedule.seek(); schedule.draw(), jobs.advance()) {
    Barrier& filled = jobs.reserve();
    Job& job = jobs.slot();
    describe(job, schedule.item(), params);
    filled.arrive();

    load_block(keys, params.k, job.item);
    if constexpr (kConfig.sums_dk) load_block(values, params.v, job.item);
    if (uniform(job.steps) > kDrawAheadSteps) {
      shared.job_wanted.wait(wanted_parity);
      wanted_parity ^= 1;
    }
  }
  Barrier& filled = jobs.reserve();
  jobs.slot().steps = Job::kNoMore;
  sync_warp();
  filled.arrive();
  wait_for_previous_kernel();  // So that whatever waits for this kernel waits for that one too.
}

/// Loads each step's Q, dO, statistics and bias.
template <BackwardConfig kConfig>
void load_steps(BackwardState<kConfig>& shared, const BackwardParams& params) {
  constexpr int kRows = kConfig.query_rows;
  auto queries = shared.queries();
  auto douts = shared.douts();
  [[maybe_unused]] auto biases = shared.biases();
  shared.for_each_job([&](const Job& job, int steps) {
    const KeyItem item = job.item;  // Shared memory is slow to answer while products run.
    StepWalk walk;
#pragma unroll 1
    for (int taken = 0; taken < steps; ++taken, queries.advance(), douts.advance()) {
      if (steps > kDrawAheadSteps && taken == steps - kDrawAheadSteps) shared.job_wanted.arrive();
      walk.advance(params.planner, params.variant.sparsity.tiles, job.item);
      const KeyStep step = params.planner.step(item, walk.index());
      const StepStatistics<kConfig> statistics(
          params, StatisticsRows::of(params, item.sequence.queries, step), step.queries.size());
      const Box box{item.sequence.queries, step.head, step.queries, kRows};

      kConfig.swaps_tiles() ? douts.await_empty() : queries.await_empty();
      load_async(shared.tile_at(queries), queries.filled(), params.q, box, kRows);
      if constexpr (kVariant.sparse) {
        shared.notes[queries.index()] = {walk.index(), walk.is_partial() ? 1 : 0};
      }
      statistics.write_to(queries.slot());
      queries.filled().arrive();
      if constexpr (kConfig.bias_stages > 0) {
        const Place first{job.item.sequence.index, step.head, step.queries.begin,
                          job.item.keys.begin};
        load_bias_async(biases.slot(), biases.reserve(), params.bias, params.variant.bias, first,
                        step.queries.end);
        biases.advance();
      }
      kConfig.swaps_tiles() ? queries.await_empty() : douts.await_empty();
      load_async(shared.tile_at(douts), douts.filled(), params.dout, box, kRows);
    }
  });
}

/// Says where each step's dQ goes, and when the earlier terms are in. Each lane looks after one
/// step, so one round trip to the counters can clear many steps.
template <BackwardConfig kConfig>
void await_turns(BackwardState<kConfig>& shared, const BackwardParams& params) {
  constexpr int kLookAhead = 4;
  auto deliveries = shared.deliveries();
  shared.for_each_job([&](const Job& job, int steps) {
    QueryTarget to{};
    bool is_clear = false;
    StepWalk walk;
#pragma unroll 1
    for (; steps > 0; --steps, deliveries.advance()) {
      if (walk.advance(params.planner, params.variant.sparsity.tiles, job.item)) {
        const int last = params.planner.steps_in(job.item) - 1;
        to = target_of<kConfig>(params, job.item,
                                params.planner.step(job.item, lesser(walk.lanes_index(), last)));
        is_clear = false;
      }
      const int steps_ahead = walk.steps_to_lanes_own();
      deliveries.await_empty();
      if (steps_ahead == 0) deliveries.slot().to = to;
      sync_warp();
      deliveries.filled().arrive();
      while (any_lane(steps_ahead == 0 && !is_clear)) {
        if (!is_clear && Range{.end = kLookAhead}.contains(steps_ahead)) {
          is_clear = has_terms(to.counter, to.earlier_terms);
        }
      }
      sync_warp();
      deliveries.slot().may_add.arrive();
    }
  });
}

/// Lets the next item add to each dQ, once this one's term has reached memory.
template <BackwardConfig kConfig>
void pass_turns(BackwardState<kConfig>& shared) {
  auto deliveries = shared.deliveries();
  shared.for_each_job([&](const Job&, int steps) {
#pragma unroll 1
    for (int index = 0; index < steps; ++index, deliveries.release()) {
      const QueryTarget to = deliveries.acquire().to;
      deliveries.slot().added.wait(deliveries.parity());
      if (!to.is_last) count_term(to.counter);
      sync_warp();
    }
  });
}

}  // namespace onepass::cuda
