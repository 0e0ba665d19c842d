// The Hopper backward kernel: one persistent block on each multiprocessor, which holds a block of
// keys at a time. docs/hopper-backward.md gives its bounds and schedule.
//
// The host defines `kBackward` and the `wgmma` overloads before it includes this file.
#pragma once

#include "cuda/kernels/sm90/backward/key_loop.cuh"
#include "cuda/kernels/sm90/backward/producers.cuh"
#include "cuda/kernels/sm90/backward/query_loop.cuh"

namespace onepass::cuda {

template <BackwardConfig kConfig>
void produce(BackwardState<kConfig>& shared, const BackwardParams& params, int warp) {
  if (warp == 0) {
    find_jobs(shared, params);
  } else if (warp == 1) {
    load_steps(shared, params);
  } else if constexpr (kConfig.sums_dq) {
    if (warp == 2) {
      await_turns(shared, params);
    } else {
      pass_turns(shared);
    }
  }
}

template <BackwardConfig kConfig>
void sum_for_keys(BackwardState<kConfig>& shared, const BackwardParams& params, int slab) {
  KeyLoop<kConfig> loop(shared, params, slab);
  shared.for_each_job([&](const Job& job, int steps) { loop.run(job, steps); });
}

template <BackwardConfig kConfig>
void sum_for_queries(BackwardState<kConfig>& shared, const BackwardParams& params) {
  if constexpr (kConfig.sums_dq) {
    QueryLoop<kConfig> loop(shared, params);
    shared.for_each_job([&](const Job&, int steps) { loop.run(steps); });
  }
}

extern "C" __global__ __launch_bounds__(kBackwardThreads, 1) void onepass_backward(
    const __grid_constant__ BackwardParams params) {
  extern __shared__ BackwardState<kBackward> backward_shared[];
  BackwardState<kBackward>& shared = backward_shared[0];
  static_assert(sizeof(shared) <= kSharedBytes, "the tiles must fit in shared memory");

  shared.init();
  prefetch_map(params.q);
  prefetch_map(params.k);
  prefetch_map(params.v);
  prefetch_map(params.dout);
  follow_previous_kernel(params.runs_beside);

  const int warp = uniform(thread_index() / kWarpThreads);
  const int warpgroup = warp / kWarpgroupWarps;
  if (warpgroup == 0) {
    shrink_registers<kProducerRegisters>();
    produce(shared, params, warp);
  } else if (warpgroup <= kKeySlabs) {
    grow_registers<kBackward.key_registers()>();
    sum_for_keys(shared, params, warpgroup - 1);
  } else {
    shrink_registers<kBackward.query_registers()>();
    sum_for_queries(shared, params);
  }
}

}  // namespace onepass::cuda
