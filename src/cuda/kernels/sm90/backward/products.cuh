// The forms of product that only the backward pass needs.
#pragma once

#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

/// 64 rows of a tile, as the left side of `multiply_transposed_async`.
template <typename Tile>
struct SlabOf {
  const Tile& tile;
  int slab;
};

template <typename Tile>
unsigned long long column_step(const SlabOf<Tile>& rows, int step) {
  return describe(rows.tile, rows.slab * kSlabRows * kPanelRowBytes + Tile::step_offset(step));
}

/// `accumulate_async` in pieces of `kWidestProduct` columns, and without its `begin_product`.
template <int kColumns, int kDepth>
void accumulate_pieces_async(Accumulator<kColumns>& sum, const Operand<kDepth>& left,
                             const SharedTile<kDepth, kColumns>& right) {
  const auto add_piece = [&]<int kWidth>(int first_column, int row) {
    wgmma</*kAdd=*/true, /*kRowsAreDepth=*/1>(
        reinterpret_cast<float (&)[kWidth / 2]>(sum.value[first_column / 2]),
        column_step(left, row / kStepDepth),
        describe(right, (first_column / kPanelColumns * kDepth + row) * kPanelRowBytes));
  };
  constexpr int kFirstWidth = lesser(kColumns, kWidestProduct);
#pragma unroll
  for (int row = 0; row < kDepth; row += kStepDepth) {
    add_piece.template operator()<kFirstWidth>(0, row);
    if constexpr (kColumns > kFirstWidth) {
      add_piece.template operator()<kColumns - kFirstWidth>(kFirstWidth, row);
    }
  }
  end_product();
}

/// Starts `sum += leftᵀ · right` for one panel of each tile.
template <int kWidth, int kDepth, int kLeftColumns, int kRightColumns>
void accumulate_panels_async(Accumulator<kWidth>& sum, const SharedTile<kDepth, kLeftColumns>& left,
                             int left_panel, const SharedTile<kDepth, kRightColumns>& right,
                             int right_panel) {
  pin(sum);
  begin_product();
#pragma unroll
  for (int row = 0; row < kDepth; row += kStepDepth) {
    wgmma</*kAdd=*/true, /*kRowsAreDepth=*/1, /*kLeftRowsAreDepth=*/1>(
        sum.value, describe(left, (left_panel * kDepth + row) * kPanelRowBytes),
        describe(right, (right_panel * kDepth + row) * kPanelRowBytes));
  }
  end_product();
}

/// One warp writes its rows of an operand to `tile`, from `first_row` on.
template <int kRows, int kColumns>
void store_operand(const Operand<kColumns>& operand, SharedTile<kRows, kColumns>& tile,
                   int first_row) {
  unrolled<Operand<kColumns>::kSteps>([&](int step) {
    store_matrices(tile.step_address(first_row, step).bytes, operand.step[step]);
  });
}

}  // namespace onepass::cuda
