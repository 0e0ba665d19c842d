// From the narrow types of a cache to the 16-bit pairs that the tensor cores take, exactly.
#pragma once

#include "cuda/kernels/common/fragments.cuh"
#include "cuda/kernels/decode_config.cuh"

namespace onepass::cuda {

/// Picks four of the eight bytes of `low` and `high`, one for each digit of `selector`.
inline unsigned pick_bytes(unsigned low, unsigned high, unsigned selector) {
  asm("prmt.b32 %0, %0, %1, %2;" : "+r"(low) : "r"(high), "r"(selector));
  return low;
}

/// `(word & mask) ^ bits`, as one instruction.
inline unsigned masked_xor(unsigned word, unsigned mask, unsigned bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "r"(mask), "r"(bits));
  return word;
}

template <DType kType>
unsigned subtract_pairs(unsigned a, unsigned b) {
  if constexpr (kType == DType::kBFloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80U));
  } else {
    asm("sub.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
  }
  return a;
}

/// The two float8 values in the low 16 bits, as float16.
inline unsigned float16_pair_of(unsigned bytes) {
  unsigned pair;
  if constexpr (kConvertsFloat8) {
    asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(static_cast<unsigned short>(bytes)));
  } else {
    // In a float16's place, these bits give 2^-8 times the number. Only NaN's carry into the
    // exponent's top bit, which makes them a NaN there too.
    const unsigned spread = pick_bytes(bytes, 0, 0x1404);
    const unsigned magnitudes = spread >> 1 & 0x3f803f80U;
    pair = (spread & 0x80008000U) | magnitudes | ((magnitudes + 0x00800080U) & 0x40004000U);
    asm("mul.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x5c005c00U));
  }
  return pair;
}

template <DType kType>
unsigned widen_float8_pair(unsigned bytes) {
  const unsigned pair = float16_pair_of(bytes);
  if constexpr (kType == DType::kFloat16) return pair;
  float first;
  float second;
  widen_float16_pair(pair, first, second);
  return narrow_pair<kType>(first, second);
}

/// A word is two units of 16 bits. Pair `j` of the result is value `j` of each unit.
template <DType kCache, DType kType>
Words<values_per_unit(kCache)> widen(unsigned word) {
  // In the float whose last place is 1, an integer can be written straight into the mantissa.
  constexpr unsigned kLastPlaceOne = kType == DType::kBFloat16 ? 0x43004300U : 0x64006400U;
  Words<values_per_unit(kCache)> pairs;
  unrolled<values_per_unit(kCache)>([&](int j) {
    if constexpr (kCache == DType::kFloat8) {
      pairs.word[j] = widen_float8_pair<kType>(pick_bytes(word, 0, 0x3120) >> 16 * j);
    } else if constexpr (kCache == DType::kInt8) {
      const unsigned bytes = word >> 8 * j;
      pairs.word[j] = subtract_pairs<kType>(masked_xor(bytes, 0x007f007fU, kLastPlaceOne),
                                            masked_xor(bytes, 0x00800080U, kLastPlaceOne));
    } else if constexpr (kCache == DType::kInt4Pair) {
      constexpr unsigned kZero = kLastPlaceOne | 0x00080008U;
      pairs.word[j] = subtract_pairs<kType>(masked_xor(word >> 4 * j, 0x000f000fU, kZero), kZero);
    } else {
      pairs.word[j] = word;
    }
  });
  return pairs;
}

}  // namespace onepass::cuda
