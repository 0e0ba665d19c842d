// Element types. GPU kernels include this file, so it includes nothing.
#pragma once

namespace onepass {

enum class DType : int {
  kFloat32,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kFloat8,  ///< E4M3, without infinities.
  kInt8,
  kInt4Pair,  ///< A byte of two signed values. The low four bits are the first.
  kBool,      ///< A byte, which is true unless it is 0.
};

/// Types of one byte, which only caches and FP8 queries have.
constexpr bool is_narrow(DType dtype) {
  return dtype == DType::kFloat8 || dtype == DType::kInt8 || dtype == DType::kInt4Pair;
}

/// How many of a head's values one element holds.
constexpr int values_in(DType dtype) { return dtype == DType::kInt4Pair ? 2 : 1; }

constexpr int bytes_of(DType dtype) {
  if (is_narrow(dtype) || dtype == DType::kBool) return 1;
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
    case DType::kFloat8:
      return "float8_e4m3fn";
    case DType::kInt8:
      return "int8";
    case DType::kInt4Pair:
      return "uint8";
    case DType::kBool:
      return "bool";
  }
  return "an unknown type";
}

}  // namespace onepass
