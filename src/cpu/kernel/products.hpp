// The matrix micro-kernels. Each keeps a block of sums in registers.
#pragma once

#include "core/portable/range.hpp"
#include "cpu/kernel/vector.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// c = a · b, or c += a · b. Elements of `a` are broadcast, so it may lie either way round.
struct Product {
  const float* a;
  Offset a_row_stride;
  Offset a_depth_stride;
  const float* b;  ///< (depth, width)
  float* c;        ///< (rows, width)
  int rows;
  int depth;
  Offset width;  ///< A multiple of `kLanes`.
  bool accumulate = false;
};

// The sums, one row of b and one element of a fit in 32 registers with AVX-512, and 16 without.
constexpr int kBlockRows = 6;
constexpr int kBlockVectors = kLanes == 16 ? 4 : 2;

template <int Rows, int Vectors>
void multiply_block(const Product& product, int first_row, Offset first_column) {
  const Offset width = product.width;
  const float* a = product.a + first_row * product.a_row_stride;
  const float* b = product.b + first_column;
  Floats sums[Rows][Vectors] = {};
  for (int step = 0; step < product.depth; ++step, a += product.a_depth_stride, b += width) {
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
      const Floats factor = broadcast(a[row * product.a_row_stride]);
#pragma GCC unroll 4
      for (Offset i = 0; i < Vectors; ++i) sums[row][i] += factor * load(b + i * kLanes);
    }
  }

  float* c = product.c + first_row * width + first_column;
  const bool accumulate = product.accumulate;
#pragma GCC unroll 8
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
  if constexpr (Rows > 1) multiply_strip<greater(Rows - 2, 1), Vectors>(product, row, column);
}

template <int Vectors = kBlockVectors>
void multiply_strips(const Product& product, Offset column = 0) {
  constexpr int kColumns = Vectors * kLanes;
  for (; column + kColumns <= product.width; column += kColumns) {
    multiply_strip<kBlockRows, Vectors>(product, 0, column);
  }
  if constexpr (Vectors > 1) multiply_strips<Vectors - 1>(product, column);
}

/// A running sum's rounding error grows with its length, so a deep product is summed in parts.
inline void multiply(const Product& product) {
  constexpr int kPartDepth = 64;
  Product part = product;
  part.depth = lesser(product.depth, kPartDepth);
  multiply_strips(part);
  part.accumulate = true;
  for (int step = kPartDepth; step < product.depth; step += kPartDepth) {
    part.a = product.a + step * product.a_depth_stride;
    part.b = product.b + step * product.width;
    part.depth = lesser(product.depth - step, kPartDepth);
    multiply_strips(part);
  }
}

/// Both sizes are multiples of `kLanes`.
inline void transpose(const float* from, Offset rows, Offset columns, float* to) {
  for (Offset row = 0; row < rows; row += kLanes) {
    for (Offset column = 0; column < columns; column += kLanes) {
      Square square;
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * columns + column);
      // Each round rotates the bits of an element's (vector, lane) index by one.
      for (int round = 1; round < kLanes; round *= 2) square = evens_then_odds(square);
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * rows + row, square[i]);
    }
  }
}

/// scores[key][row] = keys[key] · queries[row], for too few `rows` to fill a vector: a power of two
/// below `kLanes`. It reads keys past `key_count`, until the last vector of scores is full.
template <int Rows = kLanes / 2>
void dot_products(const float* keys, int key_count, const float* queries, int rows, Offset width,
                  float* scores) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return dot_products<Rows / 2>(keys, key_count, queries, rows, width, scores);
  }
  constexpr int kKeys = kLanes / Rows;
  for (int key = 0; key < key_count; key += kKeys, keys += kKeys * width, scores += kLanes) {
    Floats sums[kLanes] = {};
    for (Offset dim = 0; dim < width; dim += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        sums[i] += load(keys + i / Rows * width + dim) * load(queries + i % Rows * width + dim);
      }
    }
    store(scores, sum_each(sums));
  }
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
