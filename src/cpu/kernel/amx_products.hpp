// The matrix micro-kernel for AMX. Tiles 0 to 3 hold sums, 4 and 5 hold `a`, and 6 and 7 hold `b`.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/call.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/words.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kTileSize = 16;  ///< Its rows, and the words in each.

/// GCC's tile intrinsics do not tell the optimiser which memory they read and write. This says that
/// any may be, the array `local` included.
inline void order_memory(const float* local) { asm volatile("" : : "r"(local) : "memory"); }

/// A thread holds one while it multiplies. Other libraries shape the tiles in their own ways.
class Multiplier {
 public:
  Multiplier() {
    struct alignas(64) Shapes {
      std::uint8_t palette_and_reserved[16];
      std::uint16_t row_bytes[16];
      std::uint8_t rows[16];
    };
    static constexpr Shapes kShapes{
        {1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&kShapes);
  }
  Multiplier(const Multiplier&) = delete;
  Multiplier& operator=(const Multiplier&) = delete;
  ~Multiplier() { _tile_release(); }
};

template <bool kTwoHigh, bool kTwoWide>
void multiply_tiles(const Product& product, int row, Offset column) {
  const Offset a_bytes = product.a_row_stride * Offset{sizeof(float)};
  const Offset b_bytes = product.b_pitch * Offset{sizeof(float)};
  const Offset c_bytes = product.width * Offset{sizeof(float)};
  float* upper = product.c + row * product.width + column;
  float* lower = upper + kTileSize * product.width;
  if (product.accumulate) {
    _tile_loadd(0, upper, c_bytes);
    if constexpr (kTwoWide) _tile_loadd(1, upper + kTileSize, c_bytes);
    if constexpr (kTwoHigh) _tile_loadd(2, lower, c_bytes);
    if constexpr (kTwoHigh && kTwoWide) _tile_loadd(3, lower + kTileSize, c_bytes);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int step = 0; step < product.depth; step += kTileSize) {
    const float* a = product.a + row * product.a_row_stride + step;
    const float* b = product.b + step * product.b_pitch + column;
    _tile_loadd(4, a, a_bytes);
    _tile_loadd(6, b, b_bytes);
    _tile_dpbf16ps(0, 4, 6);
    if constexpr (kTwoWide) {
      _tile_loadd(7, b + kTileSize, b_bytes);
      _tile_dpbf16ps(1, 4, 7);
    }
    if constexpr (kTwoHigh) {
      _tile_loadd(5, a + kTileSize * product.a_row_stride, a_bytes);
      _tile_dpbf16ps(2, 5, 6);
      if constexpr (kTwoWide) _tile_dpbf16ps(3, 5, 7);
    }
  }
  _tile_stored(0, upper, c_bytes);
  if constexpr (kTwoWide) _tile_stored(1, upper + kTileSize, c_bytes);
  if constexpr (kTwoHigh) _tile_stored(2, lower, c_bytes);
  if constexpr (kTwoHigh && kTwoWide) _tile_stored(3, lower + kTileSize, c_bytes);
}

template <bool kTwoHigh>
void multiply_band(const Product& product, int row) {
  Offset column = 0;
  for (; column + kTileSize < product.width; column += Offset{2} * kTileSize) {
    multiply_tiles<kTwoHigh, true>(product, row, column);
  }
  if (column < product.width) multiply_tiles<kTwoHigh, false>(product, row, column);
}

/// The rows of `c` that do not fill a tile go by way of a copy, since the next may be another
/// thread's.
inline void multiply_last_rows(Product product, int row) {
  alignas(64) float sums[kTileSize * kMaxHeadDim];
  float* c = product.c + row * product.width;
  const Offset count = (product.rows - row) * product.width;
  if (product.accumulate) std::copy_n(c, count, sums);
  product.a += row * product.a_row_stride;
  product.c = sums;
  order_memory(sums);
  multiply_band<false>(product, 0);
  order_memory(sums);
  std::copy_n(sums, count, c);
}

/// It reads the rows of `a` up to a multiple of `kTileSize`.
inline void multiply(Product product) {
  constexpr int kMostWords = kBlockKeys / kWordValues;
  alignas(64) float turned[kSlabRows * kMostWords];
  if (product.a_depth_stride != 1) {
    transpose(product.a, product.a_depth_stride, product.depth, round_up(product.rows, kTileSize),
              turned, kMostWords);
    product.a = turned;
    product.a_row_stride = kMostWords;
  }
  order_memory(turned);
  int row = 0;
  for (; row + 2 * kTileSize <= product.rows; row += 2 * kTileSize)
    multiply_band<true>(product, row);
  for (; row + kTileSize <= product.rows; row += kTileSize) multiply_band<false>(product, row);
  if (row < product.rows) multiply_last_rows(product, row);
  order_memory(turned);
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
