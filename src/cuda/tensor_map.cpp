#include "cuda/tensor_map.hpp"

#include <array>
#include <bit>
#include <cstdint>

#include "cuda/driver.hpp"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

// The copy engine writes zeros for what lies outside an axis, and does not read it. A sequence may
// end anywhere in its tensor, and the rows after it may hold NaN, so the token axis is given twice:
// as `row`, one box long, and as `end`, with the same stride, from a base one box before the
// tensor. The coordinates (row, end) = (box - count, first + count) then address token `first`, and
// `row` runs out after `count` tokens.
TensorMap encode_tensor_map(const HeadsTensor& tensor, BoxShape box) {
  const auto extent = [](int size) { return static_cast<cuuint64_t>(greater(size, 1)); };
  const auto bytes = [](Offset stride) { return static_cast<cuuint64_t>(stride * kElementBytes); };
  const HeadsView& view = tensor.view;

  // The axes are (dim, head, row, end, batch).
  const std::array extents{extent(tensor.dim), extent(tensor.heads), extent(box.tokens),
                           extent(tensor.tokens + 1), extent(tensor.entries)};
  const std::array strides{bytes(view.head_stride), bytes(view.token_stride),
                           bytes(view.token_stride), bytes(view.batch_stride)};
  const std::array<cuuint32_t, 5> box_extents{kPanelColumns, static_cast<cuuint32_t>(box.heads),
                                              static_cast<cuuint32_t>(box.tokens), 1, 1};
  const std::array<cuuint32_t, 5> steps{1, 1, 1, 1, 1};
  void* base = std::bit_cast<void*>(std::bit_cast<std::uintptr_t>(view.data) -
                                    bytes(box.tokens * view.token_stride));

  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, extents.size(), base, extents.data(),
            strides.data(), box_extents.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace onepass::cuda
