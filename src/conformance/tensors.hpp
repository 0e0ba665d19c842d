// Views of tensors in host memory, for laying out a case.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/operands.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

/// A view of some axes of `tensor`, in the order given.
inline Tensor with_axes(const Tensor& tensor, std::initializer_list<Axis> axes) {
  Tensor view{.data = tensor.data, .dtype = tensor.dtype};
  for (const Axis axis : axes) {
    view.shape[view.rank] = tensor.shape[axis];
    view.strides[view.rank++] = tensor.strides[axis];
  }
  return view;
}

/// Part of axis number `position`.
inline Tensor part_of(Tensor tensor, int position, Index first, Index count) {
  tensor.data = address_of(tensor, first * tensor.strides[position]);
  tensor.shape[position] = count;
  return tensor;
}

/// Part of a dense or packed tensor of rows.
inline Tensor sliced(const Tensor& rows, Axis axis, Index first, Index count) {
  return part_of(rows, axis + rows.rank - Tensor::kMaxRank, first, count);
}

/// With a new first axis, of one entry.
inline Tensor as_batch(const Tensor& tensor) {
  const Tensor::Extents& shape = tensor.shape;
  const Tensor::Extents& strides = tensor.strides;
  return {.data = tensor.data,
          .dtype = tensor.dtype,
          .rank = tensor.rank + 1,
          .shape = {1, shape[0], shape[1], shape[2]},
          .strides = {0, strides[0], strides[1], strides[2]}};
}

template <int Depth = 0, typename Visit>
void for_each_offset(const Tensor& tensor, const Visit& visit, Index start = 0) {
  if (Depth == tensor.rank) return visit(start);
  if constexpr (Depth < Tensor::kMaxRank) {
    for (Index i = 0; i < tensor.shape[Depth]; ++i) {
      for_each_offset<Depth + 1>(tensor, visit, start + i * tensor.strides[Depth]);
    }
  }
}

/// Fills `integers` with `values`, repeated.
inline void write_indices(const Tensor& integers, const std::vector<Index>& values) {
  std::size_t next = 0;
  for_each_offset(integers, [&](Index offset) {
    const Index value = values[next++ % values.size()];
    if (integers.dtype == DType::kInt64) {
      static_cast<std::int64_t*>(integers.data)[offset] = value;
    } else {
      static_cast<std::int32_t*>(integers.data)[offset] = static_cast<std::int32_t>(value);
    }
  });
}

}  // namespace onepass::conformance
