// From 16-bit elements to float32.
#pragma once

#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

/// Element 0 or 1 of a word that `narrow_pair` made.
template <DType kType>
float widen(unsigned pair, int element) {
  if constexpr (kType == DType::kBFloat16) {
    return __builtin_bit_cast(float, element == 0 ? pair << 16 : pair & 0xffff0000U);
  } else {
    float wide[2];
    widen_float16_pair(pair, wide[0], wide[1]);
    return wide[element];
  }
}

/// The element that was `Accumulator::at(half, slot)`.
template <DType kType, int kColumns>
float widen(const Operand<kColumns>& operand, int half, int slot) {
  return widen<kType>(operand.pair_at(half, slot), slot % 2);
}

}  // namespace onepass::cuda
