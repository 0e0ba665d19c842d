// A tensor that masks and score options look things up in.
#pragma once

#include "core/portable/range.hpp"
#include "core/portable/views.hpp"
#include "onepass/dtype.hpp"

namespace onepass {

/// Indices are clamped to the shape. So an axis of one entry broadcasts, and no index reaches
/// outside the tensor. Fewer than four indices address the last axes.
struct Table {
  static constexpr int kRank = 4;

  char* data = nullptr;
  Offset byte_strides[kRank] = {};
  int sizes[kRank] = {};
  DType dtype = DType::kFloat32;

  constexpr explicit operator bool() const { return data != nullptr; }

  /// Axes count back from the last, which is -1.
  [[nodiscard]] constexpr int size(int axis) const { return sizes[kRank + axis]; }

  template <typename Element, typename... Indices>
  [[nodiscard]] Element& at(Indices... indices) const {
    int axis = kRank - sizeof...(indices);
    char* address = data;
    ((address += clamped<int>(indices, 0, sizes[axis] - 1) * byte_strides[axis], ++axis), ...);
    return *reinterpret_cast<Element*>(address);
  }

  /// Of int32 or int64. It has no branch on the type, so many loads can be under way.
  template <typename... Indices>
  [[nodiscard]] Offset integer(Indices... indices) const {
    using Word = int __attribute__((may_alias));
    const bool is_wide = dtype == DType::kInt64;
    const auto* words = reinterpret_cast<const Word*>(&at<char>(indices...));
    const int low = words[0];
    const int last = words[is_wide ? 1 : 0];
    return Offset{is_wide ? last : last >> 31} << 32 | static_cast<unsigned>(low);
  }

  /// Of the float type `kType`.
  template <DType kType, typename... Indices>
  [[nodiscard]] float number(Indices... indices) const {
    if constexpr (kType == DType::kFloat32) return at<float>(indices...);
    if constexpr (kType == DType::kBFloat16) return widen_bfloat16(at<unsigned short>(indices...));
    return widen_float16(at<unsigned short>(indices...));
  }
};

/// Which score of a call is meant.
struct Place {
  int batch = 0;
  int head = 0;
  int query = 0;
  int key = 0;
  int position = 0;  ///< Of the query among the keys.
};

}  // namespace onepass
