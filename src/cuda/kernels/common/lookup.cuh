// How the caller's functions read their tensors.
#pragma once

#include "core/portable/table.hpp"

namespace onepass::cuda {

template <DType kType, int kRank>
struct Lookup {
  const Table& table;

  template <typename... Indices>
  auto operator()(Indices... indices) const {
    static_assert(sizeof...(indices) == kRank, "a tensor takes one index for each of its axes");
    if constexpr (kType == DType::kBool) {
      return table.at<char>(indices...) != 0;
    } else if constexpr (kType == DType::kInt8) {
      return int{table.at<signed char>(indices...)};
    } else if constexpr (kType == DType::kInt4Pair) {  // Any array of bytes has this type.
      return int{table.at<unsigned char>(indices...)};
    } else if constexpr (kType == DType::kInt32) {
      return table.at<int>(indices...);
    } else if constexpr (kType == DType::kInt64) {
      return table.at<Offset>(indices...);
    } else {
      return table.number<kType>(indices...);
    }
  }
};

}  // namespace onepass::cuda
