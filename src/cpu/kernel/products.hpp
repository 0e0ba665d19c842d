// `multiply`, from this instruction set's micro-kernel, and the product for very few rows.
#pragma once

#ifdef ONEPASS_TILES
#include "cpu/kernel/amx_products.hpp"
#else
#include "cpu/kernel/vector_products.hpp"
#endif

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// scores[key][row] = keys[key] · queries[row], for too few `rows` to fill a vector: a power of two
/// below `kLanes`. The scores fill whole vectors. Queries are dense, with `width` words each.
template <int Rows = kLanes / 2>
void dot_products(Matrix keys, int key_count, const float* queries, int rows, Offset width,
                  float* scores) {
  if constexpr (Rows > 1) {
    if (rows < Rows) return dot_products<Rows / 2>(keys, key_count, queries, rows, width, scores);
  }
  for (int key = 0; key < key_count; key += kLanes / Rows, scores += kLanes) {
    Floats sums[kLanes] = {};
    for (Offset dim = 0; dim < width; dim += kLanes) {
#pragma GCC unroll 16
      for (int i = 0; i < kLanes; ++i) {
        sums[i] = multiply_add(sums[i], load(keys[key + i / Rows] + dim),
                               load(queries + i % Rows * width + dim));
      }
    }
    store(scores, sum_each(sums));
  }
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
