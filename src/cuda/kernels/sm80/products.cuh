// Matrix products of one warp, for one or two tiles of 16 rows at once. The tiles share each
// fragment of the right operand.
#pragma once

#include "cuda/kernels/common/shared_tile.cuh"

namespace onepass::cuda {

/// `products[i] = left · rightᵀ`, for the 16 rows of `left` from `first_row` on in its
/// slab `i`, and the first `kWidth` rows of `right`.
template <DType kType, int kTiles, int kWidth, int kLeftRows, int kRows, int kDepth>
void multiply_transposed(Accumulator<kWidth> (&products)[kTiles],
                         const SharedTile<kLeftRows, kDepth>& left, int first_row,
                         const SharedTile<kRows, kDepth>& right) {
  const auto lefts = left.step_address(first_row, 0);
  const auto rights = right.right_step_address(0, 0);
  unrolled<kTiles>([&](int tile) { products[tile] = {}; });
  unrolled<kDepth / kStepDepth>([&](int step) {
    Words<4> a[kTiles];
    unrolled<kTiles>(
        [&](int tile) { a[tile] = load_matrices(lefts.after(tile * kSlabRows, step)); });
    unrolled<kWidth / kWarpRows>([&](int piece) {
      const Words<4> b = load_matrices(rights.after(piece * kWarpRows, step));
      unrolled<2 * kTiles>([&](int index) {
        const int side = index % 2;
        mma<kType>(&products[index / 2].value[8 * piece + 4 * side], a[index / 2], b.word[2 * side],
                   b.word[2 * side + 1]);
      });
    });
  });
}

/// `sums[i] += left · right` for the first `kDepth` rows of `right`. `left_step(i, step)` gives 16
/// columns of the left operand.
template <DType kType, int kDepth, int kTiles, int kColumns, int kRows, typename LeftStep>
void accumulate(Accumulator<kColumns> (&sums)[kTiles], LeftStep left_step,
                const SharedTile<kRows, kColumns>& right) {
  const auto rights = right.step_address(0, 0);
  unrolled<kDepth / kStepDepth>([&](int step) {
    Words<4> a[kTiles];
    unrolled<kTiles>([&](int tile) { a[tile] = left_step(tile, step); });
    unrolled<ceil_div(kColumns, 16)>([&](int piece) {
      const Words<4> b = load_matrices_transposed(rights.after(step * kStepDepth, piece));
      unrolled<2 * kTiles>([&](int index) {
        const int side = index % 2;
        if (16 * piece + 8 * side >= kColumns) return;
        mma<kType>(&sums[index / 2].value[8 * piece + 4 * side], a[index / 2], b.word[2 * side],
                   b.word[2 * side + 1]);
      });
    });
  });
}

/// The same for left operands in registers.
template <DType kType, int kDepth, int kTiles, int kColumns, int kRows, int kHeld>
void accumulate_held(Accumulator<kColumns> (&sums)[kTiles], const Operand<kHeld> (&left)[kTiles],
                     const SharedTile<kRows, kColumns>& right) {
  accumulate<kType, kDepth>(sums, [&](int tile, int step) { return left[tile].step[step]; }, right);
}

}  // namespace onepass::cuda
