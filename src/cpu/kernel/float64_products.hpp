// Single products q · k once more, in float64, from the operands that a slab multiplied.
#pragma once

#include <array>

#include "cpu/kernel/decode_products.hpp"
#include "cpu/kernel/words.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

using Doubles = std::array<double, kLanes>;

[[gnu::always_inline]] inline void add_products(Doubles& sums, Floats a, Floats b) {
  for (int lane = 0; lane < kLanes; ++lane) sums[lane] += double{a[lane]} * b[lane];
}

struct Float64Products {
  const RowAddresses* narrow_keys;  ///< Only a narrow slab has them.
  Matrix keys;
  const float* queries;
  Offset row_stride;
  Offset dim_stride;
  int dims;

  [[nodiscard]] double at(int key, int row) const {
    const float* query = queries + row * row_stride;
    Doubles sums{};
    if (narrow_keys != nullptr) {
      compute<1>(NarrowProduct{*narrow_keys, key, query, sums}, 1, narrow_keys->dtype);
    }
    for (int dim = 0; narrow_keys == nullptr && dim < dims; dim += kLanes) {
      Floats gathered{};
      for (int lane = 0; lane < kLanes; ++lane) gathered[lane] = query[(dim + lane) * dim_stride];
      add_products(sums, load(keys[key] + dim), gathered);
    }
    double sum = 0;
    for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
    return sum;
  }

  struct NarrowProduct {
    const RowAddresses& k;
    int key;
    const float* query;
    Doubles& sums;

    template <int, DType Type>
    void compute() const {
      for (Offset dim = 0; dim < k.dims; dim += kLanes) {
        const auto [start, is_new] = k.piece_from(dim);
        const Floats values = load_values<Type>(k.rows[key], static_cast<int>(start));
        add_products(sums, is_new ? values : Floats{}, load(query + start));
      }
    }
  };
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
