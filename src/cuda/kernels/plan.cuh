// The two steps of the search for shared prefixes, with one block for each sequence.
#pragma once

#include "core/portable/prefix_search.hpp"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/team.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(kPlanThreads) void onepass_plan(
    const __grid_constant__ PlanParams params) {
  __shared__ Team<kPlanThreads, 0> team;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const PrefixSearch search(params.batch, params.plan);
  if (params.step == 1) {
    search.choose(block_index(), team);
  } else {
    search.join(block_index(), team);
  }
}

}  // namespace onepass::cuda
