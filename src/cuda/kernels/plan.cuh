// Makes a plan in three launches: two with a block for each sequence, which search for shared
// prefixes, and one with the decode kernel's blocks, which lists their pieces. Each is bound
// by the latency of a few dependent loads.
#pragma once

#include "core/portable/prefix_search.hpp"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/share.cuh"

namespace onepass::cuda {

using Planners = Team<kPlanThreads, 0>;

inline void list_share(const PlanParams& params, Planners& team) {
  extern __shared__ PieceList<ReadyShares::kMaxPieces> dynamic_shared[];
  auto& list = dynamic_shared[0];
  ReadyShares::OfBlock& ready = params.ready->blocks[block_index()];
  int listed = 0;
#pragma unroll 1
  for (Share share(params.planner, params.prefill_cost); !share.is_done(); Planners::sync()) {
    const int count = share.fill(list, team);
    if (listed + count > ReadyShares::kMaxPieces) {
      params.ready->signature = 0;
      return;
    }
    if (Planners::rank() < count)
      ready.pieces[listed + Planners::rank()] = list.at[Planners::rank()];
    listed += count;
  }
  ready.count = listed;
}

extern "C" __global__ __launch_bounds__(kPlanThreads) void onepass_plan(
    const __grid_constant__ PlanParams params) {
  __shared__ Planners team;
  let_next_kernel_start();
  wait_for_previous_kernel();
  const PrefixSearch search(params.planner.batch, params.prefix_plan);
  if (params.step == PlanStep::kChoose) {
    search.choose(block_index(), team);
  } else if (params.step == PlanStep::kJoin) {
    params.ready->signature = params.signature;
    if (params.may_share_prefixes) {
      search.join(block_index(), team);
    } else {
      PrefixPlan(params.prefix_plan, 0).set_has_groups(false);
    }
  } else {
    list_share(params, team);
  }
}

}  // namespace onepass::cuda
