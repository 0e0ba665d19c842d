// Moves rows between the caller's tensors and dense float32. The rest of the kernel never meets an
// element type or a stride.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>

#include "core/elements.hpp"
#include "core/portable/batch.hpp"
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

/// Each lane gets one byte, with its sign.
inline Ints load_bytes(const std::byte* from) {
#if ONEPASS_VECTOR_BITS == 512
  return __builtin_bit_cast(Ints, _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
#elif ONEPASS_VECTOR_BITS == 256
  return __builtin_bit_cast(Ints, _mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  using Bytes [[gnu::vector_size(kLanes)]] = std::int8_t;
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

inline Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

/// It makes no subnormal float on the way, since those are slow.
inline Floats widen_float8s(Ints bytes) {
  const Ints magnitude = bytes & 0x7f;
  const Ints normal = magnitude == 0x7f ? 0x7fc00000 + Ints{} : (magnitude << 20) + (120 << 23);
  const auto subnormal = __builtin_bit_cast(Ints, to_floats(magnitude) * 0x1p-9F);
  return __builtin_bit_cast(Floats, (magnitude < 8 ? subnormal : normal) | (bytes & INT32_MIN));
}

/// The lanes of `a` and `b` in turn, from lane `First` of each.
template <std::size_t First, std::size_t... Lane>
inline Ints zip(Ints a, Ints b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (First + Lane / 2 + Lane % 2 * kLanes)...);
}

/// Widens `kLanes` elements. Only integers have a `scale`.
template <DType Type>
inline void widen(const std::byte* from, float scale, float* to) {
  if constexpr (Type == DType::kInt4Pair) {
    const Ints pairs = load_bytes(from);
    const Ints low = ((pairs & 15) ^ 8) - 8;
    store(to, to_floats(zip<0>(low, pairs >> 4, EveryLane{})) * scale);
    store(to + kLanes, to_floats(zip<kLanes / 2>(low, pairs >> 4, EveryLane{})) * scale);
  } else if constexpr (Type == DType::kInt8) {
    store(to, to_floats(load_bytes(from)) * scale);
  } else if constexpr (Type == DType::kFloat8) {
    store(to, widen_float8s(load_bytes(from)));
  } else {
    store(to, load_widened<Type>(from));
  }
}

/// The rows of q, k, v or out.
class Rows {
 public:
  Rows(const HeadsView& view, DType dtype, int dims, const HeadsView& scales = {})
      : view_(view), scales_(scales), dtype_(dtype), dims_(dims) {}

  /// Floats in a widened row: whole vectors.
  [[nodiscard]] int width() const { return round_up(dims_, kLanes); }

  /// Widens one head's rows, `pitch` floats apart, and pads each with zeros. Meanwhile the first
  /// rows of `upcoming` start on their way into the cache.
  void read(std::span<const Slot> slots, int head, float* to, int pitch,
            std::span<const Slot> upcoming = {}) const {
    using enum DType;
    const Reading reading{slots, upcoming, head, to, pitch};
    if (dtype_ == kBFloat16) return read_as<kBFloat16>(reading);
    if (dtype_ == kFloat16) return read_as<kFloat16>(reading);
    if (dtype_ == kFloat8) return read_as<kFloat8>(reading);
    if (dtype_ == kInt8) return read_as<kInt8>(reading);
    if (dtype_ == kInt4Pair) return read_as<kInt4Pair>(reading);
    if (is_block(dtype_)) return read_blocks(reading);
    read_as<kFloat32>(reading);
  }

  template <typename Real>
  void write(Slot slot, int head, const Real* from, double factor) const {
    if (dtype_ == DType::kFloat32) return write_as<DType::kFloat32>(slot, head, from, factor);
    if (dtype_ == DType::kFloat16) return write_as<DType::kFloat16>(slot, head, from, factor);
    write_as<DType::kBFloat16>(slot, head, from, factor);
  }

 private:
  static constexpr int kCacheLine = 64;

  struct Reading {
    std::span<const Slot> slots;
    std::span<const Slot> upcoming;
    int head;
    float* to;
    int pitch;
  };

  template <DType Type>
  [[nodiscard]] std::byte* address(Slot slot, int head) const {
    using Element = std::array<std::byte, bytes_of(Type)>;
    return view_.row<Element>(slot.entry, slot.token, head)->data();
  }

  template <DType Type>
  void read_as(const Reading& reading) const {
    constexpr Offset kBytes = bytes_of(Type);
    constexpr int kValues = values_in(Type);
    constexpr bool kHasScales = Type == DType::kInt8 || Type == DType::kInt4Pair;
    auto [slots, upcoming, head, to, pitch] = reading;
    const int dims = dims_;
    const int padded = width();
    const Offset vectorised = view_.dim_stride == 1 ? dims / kValues / kLanes * kLanes : 0;
    for (std::size_t i = 0; i < slots.size(); ++i, to += pitch) {
      if (i < upcoming.size()) {
        const std::byte* later = address<Type>(upcoming[i], head);
        for (Offset byte = 0; byte < vectorised * kBytes; byte += kCacheLine)
          prefetch(later + byte);
        if constexpr (kHasScales) prefetch(scale_of(upcoming[i], head));
      }
      const std::byte* row = address<Type>(slots[i], head);
      const float scale = kHasScales ? *scale_of(slots[i], head) : 1;
      for (Offset element = 0; element < vectorised; element += kLanes) {
        widen<Type>(row + element * kBytes, scale, to + element * kValues);
      }
      if (vectorised * kValues == dims) continue;
      store(to + padded - kLanes, Floats{});
      for (Offset dim = vectorised * kValues; dim < dims; ++dim) {
        to[dim] = read_value(row, Type, dim, view_.dim_stride) * scale;
      }
    }
  }

  void read_blocks(const Reading& reading) const {
    float* to = reading.to;
    for (const Slot slot : reading.slots) {
      const Offset element = slot.entry * view_.batch_stride + slot.token * view_.token_stride +
                             reading.head * view_.head_stride;
      const std::byte* row = static_cast<std::byte*>(view_.data) + element * bytes_of(dtype_);
      for (int dim = 0; dim < dims_; ++dim)
        to[dim] = read_value(row, dtype_, dim, view_.dim_stride);
      to += reading.pitch;
    }
  }

  [[nodiscard]] const float* scale_of(Slot slot, int head) const {
    return scales_.row<float>(slot.entry, slot.token, head);
  }

  static void prefetch(const void* address) {
    __builtin_prefetch(address, /*write*/ 0, /*second-level cache*/ 2);
  }

  template <DType Type, typename Real>
  void write_as(Slot slot, int head, const Real* from, double factor) const {
    std::byte* row = address<Type>(slot, head);
    for (int dim = 0; dim < dims_; ++dim) {
      write_float(row, Type, dim * view_.dim_stride, static_cast<float>(from[dim] * factor));
    }
  }

  HeadsView view_;
  HeadsView scales_;
  DType dtype_;
  int dims_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
