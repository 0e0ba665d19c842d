// Matrix products of a warpgroup. They are asynchronous: until a product is waited for, the tensor
// cores own its registers.
//
// The host writes `wgmma` itself, one overload for each shape, because C++ cannot spell an operand
// list of variable length.
#pragma once

#include "cuda/kernels/common/shared_tile.cuh"

namespace onepass::cuda {

/// Tells `wgmma` where a piece of a `SharedTile` is. Addresses are in units of 16 bytes.
template <int kRows, int kColumns>
unsigned long long describe(const SharedTile<kRows, kColumns>& tile, int byte_offset) {
  constexpr unsigned kPanelStride = SharedTile<kRows, kColumns>::kPanelBytes / 16;
  constexpr unsigned long long kEightRowStride = 8 * kPanelRowBytes / 16;
  constexpr unsigned long long kSwizzle128 = 1;
  const unsigned low = shared_address(&tile) / 16 + (kPanelStride << 16) + byte_offset / 16;
  return kSwizzle128 << 62 | kEightRowStride << 32 | low;
}

/// One step along the columns.
template <int kRows, int kColumns>
unsigned long long column_step(const SharedTile<kRows, kColumns>& tile, int step) {
  return describe(tile, SharedTile<kRows, kColumns>::step_offset(step));
}

template <int kColumns>
const auto& column_step(const Operand<kColumns>& operand, int step) {
  return operand.step[step].word;
}

/// Stops the compiler from moving uses of these registers across this point.
template <int kColumns>
void pin(Accumulator<kColumns>& accumulator) {
  accumulator.for_each([](float& x, int, int) { asm volatile("" : "+f"(x)::"memory"); });
}

template <int kColumns>
void pin(Operand<kColumns>& operand) {
  unrolled<kColumns / 4>([&](int i) {
    asm volatile("" : "+r"(operand.step[i / 4].word[i % 4])::"memory");
  });
}

inline void begin_product() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
inline void end_product() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

/// Waits until no more than `kLater` products are running, and takes back `result`.
template <int kLater, int kColumns>
void wait_for(Accumulator<kColumns>& result) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kLater) : "memory");
  pin(result);
}

/// Starts `product = left · rightᵀ` for the first `kWidth` rows of `right`. `left` is a
/// `SharedTile` or an `Operand`.
template <typename Left, int kWidth, int kRows, int kDepth>
void multiply_transposed_async(Accumulator<kWidth>& product, const Left& left,
                               const SharedTile<kRows, kDepth>& right) {
  begin_product();
  wgmma</*kAdd=*/false, /*kRowsAreDepth=*/0>(product.value, column_step(left, 0),
                                             column_step(right, 0));
#pragma unroll
  for (int step = 1; step < kDepth / kStepDepth; ++step) {
    wgmma</*kAdd=*/true, /*kRowsAreDepth=*/0>(product.value, column_step(left, step),
                                              column_step(right, step));
  }
  end_product();
}

/// Starts `sum += left · right` for the first `kDepth` rows of `right`.
template <int kColumns, int kDepth, int kRows>
void accumulate_async(Accumulator<kColumns>& sum, Operand<kDepth>& left,
                      const SharedTile<kRows, kColumns>& right) {
  pin(sum);
  pin(left);
  begin_product();
#pragma unroll
  for (int step = 0; step < kDepth / kStepDepth; ++step) {
    wgmma</*kAdd=*/true, /*kRowsAreDepth=*/1>(sum.value, column_step(left, step),
                                              describe(right, step * kStepDepth * kPanelRowBytes));
  }
  end_product();
}

}  // namespace onepass::cuda
