#include "cuda/tensor_map.hpp"

#include <array>
#include <bit>
#include <cstdint>

#include "cuda/driver.hpp"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {
namespace {

struct Axis {
  int extent;
  Offset stride;  ///< In bytes. The first axis is dense.
  int box;
};

template <std::size_t kRank>
TensorMap encode(std::uintptr_t base, const std::array<Axis, kRank>& axes) {
  std::array<cuuint64_t, kRank> extents{};
  std::array<cuuint64_t, kRank> strides{};
  std::array<cuuint32_t, kRank> box{};
  std::array<cuuint32_t, kRank> steps{};
  for (std::size_t axis = 0; axis < kRank; ++axis) {
    extents[axis] = greater(axes[axis].extent, 1);
    strides[axis] = axes[axis].stride;
    box[axis] = axes[axis].box;
    steps[axis] = 1;
  }
  CUtensorMap map;
  check(driver().cuTensorMapEncodeTiled(
            &map, CU_TENSOR_MAP_DATA_TYPE_UINT16, kRank, std::bit_cast<void*>(base), extents.data(),
            &strides[1], box.data(), steps.data(), CU_TENSOR_MAP_INTERLEAVE_NONE,
            CU_TENSOR_MAP_SWIZZLE_128B, CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
        "describing a tensor to the copy engine");
  return std::bit_cast<TensorMap>(map);
}

}  // namespace

// The copy engine writes zeros for what lies outside an axis, and does not read it. A sequence may
// end anywhere in its tensor, and the rows after it may hold NaN, so the token axis is given twice:
// as `row`, one box long, and as `end`, with the same stride, from a base one box before the
// tensor. The coordinates (row, end) = (box - count, first + count) then address token `first`, and
// `row` runs out after `count` tokens.
TensorMap encode_tensor_map(const HeadsTensor& tensor, BoxShape box) {
  const HeadsView& view = tensor.view;
  const int size = tensor.element_bytes;
  const Offset token_bytes = view.token_stride * size;
  return encode(std::bit_cast<std::uintptr_t>(view.data) - box.tokens * token_bytes,
                std::to_array<Axis>({{tensor.dim * size / 2, 2, kPanelColumns},
                                     {tensor.heads, view.head_stride * size, box.heads},
                                     {box.tokens, token_bytes, box.tokens},  // row
                                     {tensor.tokens + 1, token_bytes, 1},    // end
                                     {tensor.entries, view.batch_stride * size, 1}}));
}

TensorMap encode_page_map(const HeadsTensor& tensor) {
  const HeadsView& view = tensor.view;
  const int size = tensor.element_bytes;
  return encode(std::bit_cast<std::uintptr_t>(view.data),
                std::to_array<Axis>({{tensor.dim * size / 2, 2, kPanelColumns},
                                     {tensor.tokens, view.token_stride * size, kPageGroupRows},
                                     {tensor.heads, view.head_stride * size, 1},
                                     {tensor.entries, view.batch_stride * size, 1}}));
}

CacheRows rows_of(const HeadsTensor& tensor) {
  const HeadsView& view = tensor.view;
  const int size = tensor.element_bytes;
  const Offset offsets =
      std::bit_cast<Offset>(view.data) |
      (view.batch_stride | view.token_stride | view.head_stride | tensor.dim) * size;
  return {.bytes = {.data = view.data,
                    .batch_stride = view.batch_stride * size,
                    .token_stride = view.token_stride * size,
                    .head_stride = view.head_stride * size,
                    .dim_stride = view.dim_stride * size},
          .row_bytes = tensor.dim * size,
          .element_shift = size - 1,
          .is_in_words = view.dim_stride == 1 && offsets % 4 == 0};
}

}  // namespace onepass::cuda
