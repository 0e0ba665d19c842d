// Merges partial results by their LSE. Each team takes one row. It is bound by memory.
#pragma once

#include "cuda/kernels/common/lane_team.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(
    kRowKernelThreads,
    LaneTeam::kAligned ? 10 : 1) void onepass_merge(const __grid_constant__ MergeParams params) {
  const LaneTeam team(params.grid);
  wait_for_previous_kernel();
  if (team.index() < params.merge.rows) params.merge.merge_row(team, team.index());
}

}  // namespace onepass::cuda
