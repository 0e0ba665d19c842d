// The gradient of each head's sink: the sum of -exp(sink - LSE) * delta over all queries.
// It reads two numbers for each query, so it is bound by their latency.
#pragma once

#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// One block takes one head, so the order of the sum is fixed.
extern "C" __global__ __launch_bounds__(kSinkThreads) void onepass_sinks(
    const __grid_constant__ SinkParams params) {
  static_assert(kSinkThreads == kWarpThreads * kWarpThreads);
  __shared__ float warp_sums[kWarpThreads];
  const int head = block_index();

  wait_for_previous_kernel();
  const float sink = params.sinks.at(0, head);
  float sum = 0;
#pragma unroll 4
  for (int row = thread_index(); row < params.head_rows; row += kSinkThreads) {
    const float delta = params.deltas[Offset{head} * params.head_rows + row];
    const float lse = *params.lse.row<float>(params.entry_tokens.quotient(row),
                                             params.entry_tokens.remainder(row), head);
    // A padding row's delta is zero, and its LSE may be anything.
    if (delta != 0 && lse != -kInfinity) sum -= power_of_two((sink - lse) * (1 / kLn2)) * delta;
  }
  sum = warp_sum(sum);
  if (lane_index() == 0) warp_sums[thread_index() / kWarpThreads] = sum;
  sync_block();
  sum = warp_sum(warp_sums[lane_index()]);
  if (thread_index() == 0) *params.dsinks.row<float>(0, 0, head) = sum;
}

}  // namespace onepass::cuda
