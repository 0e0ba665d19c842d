// The matrix micro-kernel for vector registers. It keeps a block of sums in them.
#pragma once

#include "core/portable/range.hpp"
#include "cpu/kernel/words.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// A thread holds one while it multiplies. Vector registers need no setting up.
struct Multiplier {};

// The sums, one row of b and one word of a fill the registers.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kRegisters / 8;

template <int Rows, int Vectors>
void multiply_block(const Product& product, int first_row, Offset first_column) {
  const Offset width = product.width;
  const float* a = product.a + first_row * product.a_row_stride;
  const float* b = product.b + first_column;
  Floats sums[Rows][Vectors] = {};
  for (int step = 0; step < product.depth;
       ++step, a += product.a_depth_stride, b += product.b_pitch) {
#pragma GCC unroll 12
    for (int row = 0; row < Rows; ++row) {
      const Floats word = broadcast_word(a + row * product.a_row_stride);
#pragma GCC unroll 4
      for (Offset i = 0; i < Vectors; ++i) {
        sums[row][i] = multiply_add(sums[row][i], word, load(b + i * kLanes));
      }
    }
  }

  float* c = product.c + first_row * width + first_column;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 12
  for (int row = 0; row < Rows; ++row, c += width) {
#pragma GCC unroll 4
    for (Offset i = 0; i < Vectors; ++i) {
      store(c + i * kLanes, accumulate ? load(c + i * kLanes) + sums[row][i] : sums[row][i]);
    }
  }
}

/// Covers a strip of columns with the tallest blocks that fit.
template <int Rows, int Vectors>
void multiply_strip(const Product& product, int row, Offset column) {
  for (; row + Rows <= product.rows; row += Rows)
    multiply_block<Rows, Vectors>(product, row, column);
  constexpr int kFewer = Rows > kBlockRows ? kBlockRows : greater(Rows - 2, 1);
  if constexpr (Rows > 1) multiply_strip<kFewer, Vectors>(product, row, column);
}

template <int Vectors = kBlockVectors>
void multiply_strips(const Product& product, Offset column = 0) {
  constexpr int kColumns = Vectors * kLanes;
  // With too few sums, each step would wait for the last.
  constexpr int kRows = Vectors == 1 ? 2 * kBlockRows : kBlockRows;
  for (; column + kColumns <= product.width; column += kColumns) {
    multiply_strip<kRows, Vectors>(product, 0, column);
  }
  if constexpr (Vectors > 1) multiply_strips<Vectors - 1>(product, column);
}

/// A running sum's rounding error grows with its length, so a deep product is summed in parts.
[[gnu::noinline]] inline void multiply(const Product& product) {
  const int part_depth = product.is_fine ? lesser(ceil_div(product.depth, 2), 32) : 64;
  Product part = product;
  for (int step = 0; step < product.depth; step += part_depth, part.accumulate = true) {
    part.a = product.a + step * product.a_depth_stride;
    part.b = product.b + step * product.b_pitch;
    part.depth = lesser(product.depth - step, part_depth);
    multiply_strips(part);
  }
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
