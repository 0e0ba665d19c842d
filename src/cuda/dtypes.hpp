// The element types that the CUDA kernels take.
#pragma once

#include <algorithm>
#include <array>

#include "core/errors.hpp"
#include "onepass/dtype.hpp"

namespace onepass::cuda {

constexpr std::array kDTypes{DType::kFloat16, DType::kBFloat16};

inline void require_supported(DType dtype) {
  if (std::ranges::find(kDTypes, dtype) != kDTypes.end()) return;
  fail(ErrorCode::kUnsupported, "q is ", name_of(dtype),
       ", but CUDA takes only float16 and bfloat16; convert q, k and v, or run on the CPU");
}

}  // namespace onepass::cuda
