// Merges the pieces that a decode kernel has left, where tasks are few and have many rows. One
// block would be bound by its multiprocessor's path to the cache, so each of a task's workers takes
// an equal share of its rows.
//
// The host defines `kDecode` before it includes this file.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/partials.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(kMergeThreads, 2) void onepass_merge_pieces(
    const __grid_constant__ DecodeParams params) {
  constexpr int kWarps = kMergeThreads / kWarpThreads;
  let_next_kernel_start();
  wait_for_previous_kernel();

  const Piece piece = params.partials.left_pieces[block_index()];
  const int end = uniform(piece.rows.size());
  if (end == 0) return;
  const Results<kDecode> results(params, piece, /*rows=*/nullptr);
  const int workers = uniform(piece.teams.size());
#pragma unroll 1
  for (int row = uniform(piece.index + thread_index() / kWarpThreads * workers); row < end;
       row += kWarps * workers) {
    results.merge(outputs_of(params.planner.row_of(piece, row)), row);
  }
}

}  // namespace onepass::cuda
