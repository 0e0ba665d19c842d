// A 16-bit matrix in shared memory.
#pragma once

#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

/// Panels of 64 columns, one after another. To spread a column over all banks, 16-byte chunk `c`
/// of row `r` lies at chunk `c ^ (r % 8)`: the hardware's 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) SharedTile {
  static constexpr int kPanels = ceil_div(kColumns, kPanelColumns);
  static constexpr int kPanelBytes = kRows * kPanelRowBytes;
  static constexpr int kStepsPerPanel = kPanelColumns / kStepDepth;

  Words<4> chunks[kPanels][kRows][8];

  /// The warp loads 16 rows by 16 columns, as one step of a left operand.
  [[nodiscard]] Words<4> load_step(int first_row, int step) const {
    const int row = first_row + lane_index() % kWarpRows;
    const int chunk = step % kStepsPerPanel * 2 + lane_index() / kWarpRows;
    return load_matrices(
        shared_address(&chunks[step / kStepsPerPanel][row][chunk ^ (lane_index() % 8)]));
  }
};

/// product += left · rightᵀ for one step of depth, by one warp alone.
template <DType kType, int kRows, int kColumns>
void accumulate_step(Accumulator<kRows>& product, const Words<4>& left,
                     const SharedTile<kRows, kColumns>& right, int step) {
  unrolled<kRows / kWarpRows>([&](int piece) {
    const Words<4> b = right.load_step(piece * kWarpRows, step);
    mma<kType>(&product.value[8 * piece], left, b.word[0], b.word[2]);
    mma<kType>(&product.value[8 * piece + 4], left, b.word[1], b.word[3]);
  });
}

}  // namespace onepass::cuda
