// Vectors of the caller's element types, to and from float32.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <utility>

#include "core/blocks.hpp"
#include "core/elements.hpp"
#include "cpu/kernel/vector.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

using Shorts [[gnu::vector_size(2 * kLanes)]] = std::uint16_t;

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
#elif defined(__aarch64__)
  if constexpr (kIsFloat16) return vcvt_f32_f16(load<float16x4_t>(from));
  const Bits bits = vmovl_u16(load<uint16x4_t>(from));
#else
  const auto halves = load<Shorts>(from);
  if constexpr (kIsFloat16) {
    return Floats{widen_float16(halves[0]), widen_float16(halves[1]), widen_float16(halves[2]),
                  widen_float16(halves[3])};
  }
  const auto bits = __builtin_convertvector(halves, Bits);
#endif
  return __builtin_bit_cast(Floats, bits << 16);
}

inline Shorts narrow_float16s(Floats values) {
#if ONEPASS_VECTOR_BITS == 512
  return __builtin_bit_cast(Shorts,
                            _mm512_maskz_cvtps_ph(0xffff, values, _MM_FROUND_TO_NEAREST_INT));
#elif ONEPASS_VECTOR_BITS == 256
  return __builtin_bit_cast(Shorts, _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__aarch64__)
  return __builtin_bit_cast(Shorts, vcvt_f16_f32(values));
#else
  return Shorts{narrow_float16(values[0]), narrow_float16(values[1]), narrow_float16(values[2]),
                narrow_float16(values[3])};
#endif
}

inline Shorts narrow_bfloat16s(Floats values) {
  const auto bits = __builtin_bit_cast(Bits, values);
  const Bits rounded = (bits + 0x7fffU + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector((bits & 0x7fffffffU) > 0x7f800000U ? 0x7fc0U + Bits{} : rounded,
                                 Shorts);
}

template <DType Type>
inline void store_narrowed(std::byte* to, Floats values) {
  if constexpr (Type == DType::kFloat32) {
    std::memcpy(to, &values, sizeof values);
  } else {
    const Shorts halves =
        Type == DType::kFloat16 ? narrow_float16s(values) : narrow_bfloat16s(values);
    std::memcpy(to, &halves, sizeof halves);
  }
}

/// Each lane gets one byte, with its sign.
inline Ints load_bytes(const void* from) {
#if ONEPASS_VECTOR_BITS == 512
  return __builtin_bit_cast(Ints, _mm512_maskz_cvtepi8_epi32(0xffff, load<__m128i>(from)));
#elif ONEPASS_VECTOR_BITS == 256
  return __builtin_bit_cast(Ints, _mm256_cvtepi8_epi32(_mm_loadu_si64(from)));
#else
  using Bytes [[gnu::vector_size(kLanes)]] = std::int8_t;
  return __builtin_convertvector(load<Bytes>(from), Ints);
#endif
}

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

/// One float16, in every lane.
inline Floats broadcast_float16(const std::byte* from) {
  const Shorts halves = load<std::uint16_t>(from) + Shorts{};
  return load_widened<DType::kFloat16>(reinterpret_cast<const std::byte*>(&halves));
}

/// The levels of `kLanes` codes of a block, from code `first`.
template <DType Type>
inline Floats block_levels(const std::byte* block, int first) {
  constexpr BlockFormat kFormat{Type};
  const std::byte* bytes = block + kFormat.codes_offset();
  if constexpr (kFormat.bits() == 8) return to_floats(load_bytes(bytes + first));
  Ints codes = load_bytes(bytes + first % 16) >> (first / 16 * 4) & 15;
  if constexpr (kFormat.bits() == 5) {
    const unsigned top_bits = load<unsigned>(block + kFormat.top_bits_offset()) >> first;
    codes = lanes_in(top_bits) ? codes + 16 : codes;
  }
  if constexpr (Type != DType::kIq4Nl) return to_floats(codes + kFormat.level(0));
#if ONEPASS_VECTOR_BITS == 512
  return _mm512_maskz_permutexvar_ps(0xffff, __builtin_bit_cast(__m512i, codes),
                                     to_floats(load_bytes(kNonlinearLevels.data())));
#else
  for (int lane = 0; lane < kLanes; ++lane)
    codes[lane] = BlockFormat{DType::kIq4Nl}.level(codes[lane]);
  return to_floats(codes);
#endif
}

/// How many elements `widen` takes.
constexpr int widened_at_once(DType dtype) { return is_block(dtype) ? 1 : kLanes; }

/// Only int8 and int4 have a `scale`.
template <DType Type>
[[gnu::always_inline]] inline void widen(const std::byte* from, float scale, float* to) {
  if constexpr (is_block(Type)) {
    constexpr bool kHasMinimum = BlockFormat{Type}.has_minimum();
    const Floats step = broadcast_float16(from);
    const Floats minimum =
        kHasMinimum ? broadcast_float16(from + BlockFormat::kMinimumOffset) : Floats{};
    constexpr int kValues = values_in(Type);
    Floats values[kValues / kLanes];
#pragma GCC unroll 8
    for (int first = 0; first < kValues; first += kLanes) {
      const Floats scaled = block_levels<Type>(from, first) * step;
      values[first / kLanes] = kHasMinimum ? scaled + minimum : scaled;
    }
#pragma GCC unroll 8
    for (int first = 0; first < kValues; first += kLanes) store(to + first, values[first / kLanes]);
  } else if constexpr (Type == DType::kInt4Pair) {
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

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
