// The Hopper forward kernel: one persistent block on each multiprocessor, with one warpgroup that
// produces and two to four that consume. docs/hopper-forward.md gives its bounds and schedule.
//
// The host defines `kForward` and the `wgmma` overloads before it includes this file.
#pragma once

#include "cuda/kernels/sm90/backward/dq_loop.cuh"
#include "cuda/kernels/sm90/prefill.cuh"
#include "cuda/kernels/sm90/prefill_bytes.cuh"
#include "cuda/kernels/sm90/producers.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
void produce(SharedState<kConfig>& shared, const ForwardParams& params, int warp) {
  if (warp == 0) {
    find_items(shared, params);
  } else if (warp == 1) {
    load_queries(shared, params);
  } else if constexpr (kConfig.transposes()) {
    if (warp == 3) return transpose_values(shared);
    load_blocks(shared, params, &shared.item_wanted, Feed(shared.keys(), params.k),
                Feed(shared.raw_values(), params.v));
  } else if (warp == 2) {
    load_blocks(shared, params, &shared.item_wanted, Feed(shared.keys(), params.k));
  } else if constexpr (kConfig.in_bytes()) {
    load_quantized_values(shared, params);
  } else {
    load_blocks(shared, params, nullptr, Feed(shared.values(), params.v));
  }
}

template <ForwardConfig kConfig>
void consume(SharedState<kConfig>& shared, const ForwardParams& params, int warpgroup) {
  follow_previous_kernel(params.runs_beside);
  const auto run = [&](auto loop) {
    for_each_assignment(shared, [&](const auto& work) { loop.run(work); });
  };
  if constexpr (kConfig.sums_dq) {
    run(DqLoop<kConfig>(shared, params, warpgroup));
  } else if constexpr (kConfig.in_bytes()) {
    run(BytePrefillLoop<kConfig>(shared, params, warpgroup));
  } else {
    run(PrefillLoop<kConfig>(shared, params, warpgroup));
  }
}

extern "C" __global__ __launch_bounds__(kForward.threads(), 1) void onepass_forward(
    const __grid_constant__ ForwardParams params) {
  extern __shared__ SharedState<kForward> dynamic_shared[];
  SharedState<kForward>& shared = dynamic_shared[0];
  static_assert(sizeof(shared) <= kSharedBytes, "the tiles must fit in shared memory");

  shared.init(params);

  const int warp = uniform(thread_index() / kWarpThreads);
  if (warp < kWarpgroupWarps) {
    shrink_registers<kForward.producer_registers()>();
    produce(shared, params, warp);
  } else {
    grow_registers<kForward.consumer_registers()>();
    consume(shared, params, warp / kWarpgroupWarps - 1);
  }
}

}  // namespace onepass::cuda
