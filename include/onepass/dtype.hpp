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
  // ggml's quantised types, for k and v. An element is one block of 32 values, at an even address.
  // NOLINTBEGIN(readability-identifier-naming): these are ggml's names.
  kQ8_0,
  kQ4_0,
  kQ4_1,
  kQ5_0,
  kQ5_1,
  // NOLINTEND(readability-identifier-naming)
  kIq4Nl,
};

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr bool is_block(DType dtype) { return DType::kQ8_0 <= dtype && dtype <= DType::kIq4Nl; }

/// Types of one byte, which only caches and FP8 queries have.
constexpr bool is_narrow(DType dtype) {
  return dtype == DType::kFloat8 || dtype == DType::kInt8 || dtype == DType::kInt4Pair;
}

/// How many of a head's values one element holds.
constexpr int values_in(DType dtype) {
  if (is_block(dtype)) return 32;
  return dtype == DType::kInt4Pair ? 2 : 1;
}

constexpr int bytes_of(DType dtype) {
  if (is_narrow(dtype) || dtype == DType::kBool) return 1;
  if (dtype == DType::kFloat16 || dtype == DType::kBFloat16) return 2;
  if (dtype == DType::kQ4_0 || dtype == DType::kIq4Nl) return 18;
  if (dtype == DType::kQ4_1) return 20;
  if (dtype == DType::kQ5_0) return 22;
  if (dtype == DType::kQ5_1) return 24;
  if (dtype == DType::kQ8_0) return 34;
  return dtype == DType::kInt64 ? 8 : 4;
}

/// An element's address is a multiple of this many bytes.
constexpr int alignment_of(DType dtype) { return is_block(dtype) ? 2 : bytes_of(dtype); }

/// The name that NumPy and PyTorch, or ggml, use.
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
    case DType::kQ8_0:
      return "q8_0";
    case DType::kQ4_0:
      return "q4_0";
    case DType::kQ4_1:
      return "q4_1";
    case DType::kQ5_0:
      return "q5_0";
    case DType::kQ5_1:
      return "q5_1";
    case DType::kIq4Nl:
      return "iq4_nl";
  }
  return "an unknown type";
}

}  // namespace onepass
