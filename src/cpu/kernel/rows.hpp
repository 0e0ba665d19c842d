// Moves rows between the caller's tensors and dense float32. The rest of the kernel never meets an
// element type or a stride.
#pragma once

#include <cstddef>
#include <cstdint>

#include "core/elements.hpp"
#include "core/portable/views.hpp"
#include "cpu/kernel/vector.hpp"

#if ONEPASS_VECTOR_BITS > 128
#include <immintrin.h>
#endif

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

template <DType Type>
inline Floats load_widened(const std::byte* from) {
  if constexpr (Type == DType::kFloat32) return load(from);
  constexpr bool kIsFloat16 = Type == DType::kFloat16;
#if ONEPASS_VECTOR_BITS == 512
  const auto halves = load<__m256i>(from);
  if constexpr (kIsFloat16) return _mm512_maskz_cvtph_ps(0xffff, halves);
  const auto bits = __builtin_bit_cast(Bits, _mm512_maskz_cvtepu16_epi32(0xffff, halves));
#elif ONEPASS_VECTOR_BITS == 256
  const auto halves = load<__m128i>(from);
  if constexpr (kIsFloat16) return _mm256_cvtph_ps(halves);
  const auto bits = __builtin_bit_cast(Bits, _mm256_cvtepu16_epi32(halves));
#else
  using Halves [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;
  const auto halves = load<Halves>(from);
  if constexpr (kIsFloat16) {
    return Floats{widen_float16(halves[0]), widen_float16(halves[1]), widen_float16(halves[2]),
                  widen_float16(halves[3])};
  }
  const auto bits = __builtin_convertvector(halves, Bits);
#endif
  return __builtin_bit_cast(Floats, bits << 16);
}

/// The rows of one sequence in q, k, v or out.
class Rows {
 public:
  Rows(const HeadsView& view, DType dtype, int dims, const Span& span)
      : view_(view), dtype_(dtype), dims_(dims), span_(span) {}

  /// Floats in a widened row: whole vectors.
  [[nodiscard]] int width() const { return round_up(dims_, kLanes); }

  /// Widens one head's rows for `tokens`, and pads each with zeros. Meanwhile the first rows of
  /// `upcoming` start on their way into the cache.
  void read(Range tokens, int head, float* to, Range upcoming = {}) const {
    if (dtype_ == DType::kFloat32) return read_as<DType::kFloat32>(tokens, head, to, upcoming);
    if (dtype_ == DType::kFloat16) return read_as<DType::kFloat16>(tokens, head, to, upcoming);
    read_as<DType::kBFloat16>(tokens, head, to, upcoming);
  }

  template <typename Real>
  void write(int token, int head, const Real* from, double factor) const {
    if (dtype_ == DType::kFloat32) return write_as<DType::kFloat32>(token, head, from, factor);
    if (dtype_ == DType::kFloat16) return write_as<DType::kFloat16>(token, head, from, factor);
    write_as<DType::kBFloat16>(token, head, from, factor);
  }

 private:
  static constexpr int kCacheLine = 64;

  template <DType Type>
  [[nodiscard]] std::byte* address(int token, int head) const {
    const int row = span_.first_row + token;
    if constexpr (Type == DType::kFloat32) {
      return reinterpret_cast<std::byte*>(view_.row<float>(span_.batch, row, head));
    }
    return reinterpret_cast<std::byte*>(view_.row<std::uint16_t>(span_.batch, row, head));
  }

  template <DType Type>
  void read_as(Range tokens, int head, float* to, Range upcoming) const {
    constexpr Offset kBytes = bytes_of(Type);
    const int dims = dims_;
    const int padded = width();
    const int vectorised = view_.dim_stride == 1 ? dims - dims % kLanes : 0;
    for (int i = 0; i < tokens.size(); ++i, to += padded) {
      if (i < upcoming.size()) {
        const std::byte* later = address<Type>(upcoming.begin + i, head);
        for (Offset byte = 0; byte < vectorised * kBytes; byte += kCacheLine) {
          __builtin_prefetch(later + byte, /*write*/ 0, /*second-level cache*/ 2);
        }
      }
      const std::byte* row = address<Type>(tokens.begin + i, head);
      for (int dim = 0; dim < vectorised; dim += kLanes) {
        store(to + dim, load_widened<Type>(row + dim * kBytes));
      }
      if (vectorised == dims) continue;
      store(to + padded - kLanes, Floats{});
      for (int dim = vectorised; dim < dims; ++dim) {
        to[dim] = read_float(row, Type, dim * view_.dim_stride);
      }
    }
  }

  template <DType Type, typename Real>
  void write_as(int token, int head, const Real* from, double factor) const {
    std::byte* row = address<Type>(token, head);
    for (int dim = 0; dim < dims_; ++dim) {
      write_float(row, Type, dim * view_.dim_stride, static_cast<float>(from[dim] * factor));
    }
  }

  HeadsView view_;
  DType dtype_;
  int dims_;
  Span span_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
