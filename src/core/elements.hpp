// Reading and writing single numbers, on the host.
#pragma once

#include <bit>
#include <cstdint>

#include "core/blocks.hpp"
#include "core/portable/float8.hpp"
#include "core/portable/range.hpp"
#include "core/portable/views.hpp"
#include "onepass/dtype.hpp"

namespace onepass {

constexpr std::uint16_t narrow_bfloat16(float value) {
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const bool is_nan = (bits & 0x7fffffffU) > 0x7f800000U;
  return is_nan ? 0x7fc0U : round_off(bits, 16);
}

constexpr std::uint16_t narrow_float16(float value) {
  constexpr std::uint32_t kExponentShift = (127U - 15U) << 23;
  const auto bits = std::bit_cast<std::uint32_t>(value);
  const std::uint32_t magnitude = bits & 0x7fffffffU;
  const std::uint32_t normal = lesser(round_off(magnitude - kExponentShift, 13), 0x7c00U);
  // Floats just above 0.5 are 2^-24 apart, as float16's subnormals are, so the sum rounds for us.
  const std::uint32_t subnormal = std::bit_cast<std::uint32_t>(float_from_bits(magnitude) + 0.5F) -
                                  std::bit_cast<std::uint32_t>(0.5F);
  const std::uint32_t number =
      magnitude < std::bit_cast<std::uint32_t>(0x1p-14F) ? subnormal : normal;
  return ((bits >> 16) & 0x8000U) | (magnitude > 0x7f800000U ? 0x7e00U : number);
}

constexpr float widen_float8(std::uint8_t byte) {
  const unsigned magnitude = byte & 0x7fU;
  // In a float16's place, these bits give 2^-8 times the number, for subnormals too.
  const unsigned half = (byte & 0x80U) << 8 | (magnitude == 0x7f ? 0x7e00U : magnitude << 7);
  return widen_float16(half) * 0x1p8F;
}

/// `which` is 0 for the low four bits, and 1 for the high four.
constexpr int widen_int4(std::uint8_t pair, int which) {
  return ((pair >> 4 * which & 15) ^ 8) - 8;
}

inline float read_float(const void* data, DType dtype, Offset index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const std::uint16_t bits = static_cast<const std::uint16_t*>(data)[index];
  return dtype == DType::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
}

/// Value `dim` of a row of any type that q, k or v may have, before any scale.
inline float read_value(const void* row, DType dtype, Offset dim, Offset dim_stride) {
  if (is_float(dtype)) return read_float(row, dtype, dim * dim_stride);
  const std::uint8_t* element =
      static_cast<const std::uint8_t*>(row) + dim / values_in(dtype) * dim_stride * bytes_of(dtype);
  if (is_block(dtype)) return BlockFormat{dtype}.value(element, static_cast<int>(dim % 32));
  const std::uint8_t byte = *element;
  if (dtype == DType::kFloat8) return widen_float8(byte);
  return static_cast<float>(dtype == DType::kInt8 ? static_cast<std::int8_t>(byte)
                                                  : widen_int4(byte, static_cast<int>(dim % 2)));
}

inline void write_float(void* data, DType dtype, Offset index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<std::uint16_t*>(data)[index] =
        dtype == DType::kBFloat16 ? narrow_bfloat16(value) : narrow_float16(value);
  }
}

}  // namespace onepass
