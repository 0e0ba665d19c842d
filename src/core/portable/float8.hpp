// Rounding to float8, for processors that have no instruction for it.
#pragma once

#include "core/portable/range.hpp"
#include "core/portable/views.hpp"

namespace onepass {

/// Drops the low `count` bits, rounding to nearest and ties to even.
constexpr unsigned round_off(unsigned bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}

/// E4M3. What is too large, infinity included, becomes the largest number, 448.
constexpr unsigned char narrow_float8(float value) {
  constexpr unsigned kExponentShift = (127U - 7U) << 23;
  const auto bits = __builtin_bit_cast(unsigned, value);
  const unsigned magnitude = bits & 0x7fffffffU;
  const unsigned normal = lesser(round_off(magnitude - kExponentShift, 20), 0x7eU);
  // Floats just above 2^14 are 2^-9 apart, as E4M3's subnormals are.
  const unsigned subnormal = __builtin_bit_cast(unsigned, float_from_bits(magnitude) + 0x1p14F) -
                             __builtin_bit_cast(unsigned, 0x1p14F);
  const unsigned number = magnitude < __builtin_bit_cast(unsigned, 0x1p-6F) ? subnormal : normal;
  return ((bits >> 24) & 0x80U) | (magnitude > 0x7f800000U ? 0x7fU : number);
}

}  // namespace onepass
