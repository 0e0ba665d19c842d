// Element types. GPU kernels include this file, so it includes nothing.
#pragma once

namespace onepass {

enum class DType : int { kFloat32, kFloat16, kBFloat16, kInt32, kInt64 };

constexpr int bytes_of(DType dtype) {
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  return dtype == DType::kInt64 ? 8 : 4;
}

/// The name that NumPy and PyTorch use.
constexpr const char* name_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return "float32";
    case DType::kFloat16:
      return "float16";
    case DType::kBFloat16:
      return "bfloat16";
    case DType::kInt32:
      return "int32";
    case DType::kInt64:
      return "int64";
  }
  return "an unknown type";
}

}  // namespace onepass
