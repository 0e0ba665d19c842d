// Makes a mask's tiles, in one launch for each step of `tile_builder.hpp`. Packing a
// boolean mask is bound by memory, and the rest by the latency of the rules' loads.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/team.cuh"
#include "cuda/kernels/common/variant.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(kTileThreads, 1) void onepass_mask_tiles(
    const __grid_constant__ TileParams params) {
  __shared__ Team<kTileThreads, 0> team;
  __shared__ SheetBuilder::Scratch scratch;
  const Sparsity& sparsity = params.variant.sparsity;
  let_next_kernel_start();
  wait_for_previous_kernel();

  if (params.step == TileStep::kPaint) {
    for (Offset word = Offset{block_index()} * kTileThreads + thread_index();
         word < BitPainter::stretches(sparsity.pattern);
         word += Offset{block_count()} * kTileThreads) {
      BitPainter(sparsity.pattern, word).paint();
    }
    return;
  }
  const SheetBuilder sheet(params.batch, params.visibility, sparsity.tiles,
                           block_index() / params.sheet_blocks);
  if (params.step == TileStep::kOrder) return sheet.order(team);
  for (Offset piece = block_index() % params.sheet_blocks; piece < sheet.pieces();
       piece += params.sheet_blocks) {
    sheet.classify(piece, MaskRule{params.variant}, scratch, team);
  }
}

}  // namespace onepass::cuda
