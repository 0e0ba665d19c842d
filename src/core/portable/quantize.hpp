// The narrow formats of caches.
#pragma once

#include "core/portable/row_team.hpp"

namespace onepass {

/// An integer row's scale takes its largest value, with its sign, to the lowest integer. So all 16
/// levels of int4 are in use, where a symmetric scale would leave one out.
class IntegerScale {
 public:
  /// Orders numbers by magnitude, with NaN above all, and keeps the sign in the lowest bit.
  static constexpr unsigned key_of(float value) {
    const auto bits = __builtin_bit_cast(unsigned, value);
    return 2 * bits + (bits >> 31);
  }

  constexpr IntegerScale() = default;
  constexpr IntegerScale(DType dtype, unsigned greatest_key)
      : lowest_(dtype == DType::kInt8 ? -128.0F : -8.0F) {
    const float largest = float_from_bits(greatest_key / 2 + (greatest_key << 31));
    const float scale = largest * (dtype == DType::kInt8 ? -0x1p-7F : -0x1p-3F);
    // The inverse of a subnormal scale may overflow. Such a row is stored as zeros.
    if (key_of(scale) < key_of(0x1p-126F)) return;
    scale_ = scale;
    inverse_ = 1 / scale;
  }

  [[nodiscard]] constexpr float value() const { return scale_; }

  /// The nearest integer, in two's complement in the low bits.
  [[nodiscard]] constexpr unsigned quantize(float value) const {
    // Floats near this one are 1 apart, so the sum rounds for us, and to even.
    constexpr float kRounder = 0x1.8p23F;
    return __builtin_bit_cast(unsigned, lesser(value * inverse_, -1 - lowest_) + kRounder);
  }

 private:
  float lowest_ = 0;
  float scale_ = 0;
  float inverse_ = 0;
};

template <typename Team>
void store_int8(const StridedRow& row, int column, const Chunk<float>& values,
                const IntegerScale& scale) {
  Packed<unsigned char, kChunkValues> bytes;
  for (int i = 0; i < kChunkValues; ++i) bytes.set(i, scale.quantize(values.at[i]) & 0xffU);
  row.store<Team>(column, bytes);
}

template <typename Team>
void store_int4(const StridedRow& row, int column, const Chunk<float>& values,
                const IntegerScale& scale) {
  Packed<unsigned char, kChunkValues / 2> pairs;
  for (int i = 0; i < kChunkValues; ++i) {
    pairs.word[0] |= (scale.quantize(values.at[i]) & 0xfU) << 4 * i;
  }
  row.store<Team>(column / 2, pairs);
}

template <typename Team>
void store_float8(const StridedRow& row, int column, const Chunk<float>& values, float descale) {
  Packed<unsigned char, kChunkValues> bytes;
  for (int i = 0; i < kChunkValues; i += 2) {
    const unsigned pair =
        Team::narrow_float8_pair(values.at[i] / descale, values.at[i + 1] / descale);
    bytes.word[i / 4] |= pair << i % 4 * 8;
  }
  row.store<Team>(column, bytes);
}

}  // namespace onepass
