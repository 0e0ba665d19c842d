// Addressing of the caller's tensors, once they are validated.
#pragma once

#include "core/portable/range.hpp"
#include "onepass/dtype.hpp"

namespace onepass {

/// A (batch, token, head, dim) tensor. A packed tensor has one batch entry, and LSE has one dim.
struct HeadsView {
  void* data = nullptr;
  Offset batch_stride = 0;
  Offset token_stride = 0;
  Offset head_stride = 0;
  Offset dim_stride = 0;

  template <typename Element>
  [[nodiscard]] constexpr Element* row(int batch, int token, int head) const {
    return static_cast<Element*>(data) + batch * batch_stride + token * token_stride +
           head * head_stride;
  }
};

/// An optional vector of int32 or int64.
struct IndexView {
  const char* data = nullptr;
  Offset byte_stride = 0;
  DType dtype = DType::kInt32;

  constexpr explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] constexpr const void* address(int index) const {
    return data + index * byte_stride;
  }

  constexpr Offset operator[](int index) const {
    if (dtype != DType::kInt64) return low_word(index);
    return *static_cast<const Offset*>(address(index));
  }

  /// The entry's low 32 bits, or `fallback` if there is no vector. Valid entries fit them, and the
  /// callers clamp all others. It has no branch on the type, so several loads can be under way.
  [[nodiscard]] constexpr int low_word(int index, int fallback = 0) const {
    using Word = int __attribute__((may_alias));
    if (data == nullptr) return fallback;
    return *static_cast<const Word*>(address(index));
  }

  /// The entry, forced to lie from 0 to `high`. Values on a GPU cannot be validated.
  [[nodiscard]] constexpr int clamped_at(int index, int high) const {
    return clamped(low_word(index), 0, high);
  }
};

constexpr float float_from_bits(unsigned bits) { return __builtin_bit_cast(float, bits); }

constexpr float widen_bfloat16(unsigned short bits) {
  return float_from_bits(unsigned{bits} << 16);
}

constexpr float widen_float16(unsigned short bits) {
  const unsigned shifted = (bits & 0x7fffU) << 13;
  const bool is_finite = (bits & 0x7c00U) != 0x7c00U;
  const float magnitude =
      is_finite ? float_from_bits(shifted) * 0x1p112F : float_from_bits(shifted | 0x7f800000U);
  return (bits & 0x8000U) != 0 ? -magnitude : magnitude;
}

/// An optional number, of any float type, for each sequence and query head.
struct PerHeadView {
  const void* data = nullptr;
  Offset sequence_stride = 0;
  Offset head_stride = 0;
  DType dtype = DType::kFloat32;

  constexpr explicit operator bool() const { return data != nullptr; }

  [[nodiscard]] constexpr float float32_at(int sequence, int head) const {
    return static_cast<const float*>(data)[sequence * sequence_stride + head * head_stride];
  }

  [[nodiscard]] constexpr float at(int sequence, int head) const {
    if (dtype == DType::kFloat32) return float32_at(sequence, head);
    const Offset index = sequence * sequence_stride + head * head_stride;
    const unsigned short bits = static_cast<const unsigned short*>(data)[index];
    return dtype == DType::kBFloat16 ? widen_bfloat16(bits) : widen_float16(bits);
  }
};

}  // namespace onepass
