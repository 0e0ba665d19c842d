// Writes new tokens to a cache, turns the queries and advances the lengths, in one launch.
// The first blocks write lengths, and each team of the others takes heads of one token. It is bound
// by memory, or in a decoding step by the launch.
#pragma once

#include "cuda/kernels/common/lane_team.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(
    kRowKernelThreads,
    LaneTeam::kAligned
        ? 7
        : 1) void onepass_write_cache(const __grid_constant__ CacheWriteParams params) {
  const auto& [write, grids] = params;
  wait_for_previous_kernel();

  int part = -1;
  for (const TeamGrid& grid : grids) part += block_index() >= grid.first_block ? 1 : 0;
  if (part < 0) {
    const int sequence = block_index() * kRowKernelThreads + thread_index();
    if (sequence < write.sequences) write.write_length(sequence);
    return;
  }

  const Transfer& transfer = write.transfers[part];
  const Divisor& teams = grids[part].teams_per_token;
  const LaneTeam team(grids[part]);
  if (const int token = teams.quotient(team.index()); token < transfer.tokens) {
    write.write_token(team, transfer, token, teams.remainder(team.index()), teams);
  }
}

}  // namespace onepass::cuda
