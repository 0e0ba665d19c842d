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

  /// In bytes, from the start of a row to one step along its columns, before the swizzle.
  static constexpr int step_offset(int step) {
    return step / kStepsPerPanel * kPanelBytes + step % kStepsPerPanel * 2 * kStepDepth;
  }

  /// The same tile, less its `first` rows, which are a multiple of 8.
  [[nodiscard]] const SharedTile& from_row(unsigned first) const {
    return reinterpret_cast<const SharedTile&>(chunks[0][first]);
  }

  /// `kWidth` columns from `first` on, which is a multiple of 64.
  template <int kWidth>
  [[nodiscard]] const SharedTile<kRows, kWidth>& columns(unsigned first) const {
    return reinterpret_cast<const SharedTile<kRows, kWidth>&>(chunks[first / kPanelColumns]);
  }

  template <int kWidth>
  [[nodiscard]] SharedTile<kRows, kWidth>& columns(unsigned first) {
    return reinterpret_cast<SharedTile<kRows, kWidth>&>(chunks[first / kPanelColumns]);
  }

  [[nodiscard]] Words<4>& chunk_at(unsigned row, unsigned chunk) {
    return chunks[chunk / 8][row][(chunk ^ row) % 8];
  }

  /// One warp sets every element to zero.
  void clear() {
#pragma unroll 1
    for (int row = lane_index() / 8; row < kRows; row += kWarpThreads / 8) {
      for (auto& panel : chunks) panel[row][lane_index() % 8] = {};
    }
  }

  /// Where a lane points when its warp loads 16 rows by 16 columns, as one step of an operand.
  struct StepAddress {
    unsigned bytes;

    /// `steps` must not carry out of the panel unless this step is the first of one.
    [[nodiscard]] unsigned after(int rows, int steps) const {
      return (bytes ^ steps % kStepsPerPanel * 2 * kStepDepth) +
             steps / kStepsPerPanel * kPanelBytes + rows * kPanelRowBytes;
    }
  };

  /// Gives the upper and lower 8 rows of the first 8 columns, then of the next.
  [[nodiscard]] StepAddress step_address(unsigned first_row, unsigned step) const {
    const unsigned lane = lane_index();
    return address_of(first_row + lane % 16, step, lane / 16);
  }

  /// Gives all 16 columns of the upper 8 rows, then of the lower, as `mma` takes a transposed right
  /// operand.
  [[nodiscard]] StepAddress right_step_address(unsigned first_row, unsigned step) const {
    const unsigned lane = lane_index();
    return address_of(first_row + lane / 16 * 8 + lane % 8, step, lane / 8 % 2);
  }

  [[nodiscard]] StepAddress address_in_row(unsigned row, unsigned step, unsigned side) const {
    const unsigned chunk = step % kStepsPerPanel * 2 + side;
    return {shared_address(&chunks[step / kStepsPerPanel][row][chunk ^ row % 8])};
  }

  /// The same where `row % 8` is the lane's, which the compiler cannot tell.
  [[nodiscard]] StepAddress address_of(unsigned row, unsigned step, unsigned side) const {
    const unsigned chunk = step % kStepsPerPanel * 2 + side;
    return {shared_address(&chunks[step / kStepsPerPanel][row][chunk ^ lane_index() % 8])};
  }
};

/// product += left · rightᵀ for one step of depth, by one warp alone.
template <DType kType, int kRows, int kColumns>
void accumulate_step(Accumulator<kRows>& product, const Words<4>& left,
                     const SharedTile<kRows, kColumns>& right, int step) {
  const auto address = right.right_step_address(0, step);
  unrolled<kRows / kWarpRows>([&](int piece) {
    const Words<4> b = load_matrices(address.after(piece * kWarpRows, 0));
    mma<kType>(&product.value[8 * piece], left, b.word[0], b.word[1]);
    mma<kType>(&product.value[8 * piece + 4], left, b.word[2], b.word[3]);
  });
}

}  // namespace onepass::cuda
