// One register of floats, and the functions of it that a softmax needs.
#pragma once

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <numbers>
#include <utility>

#include "core/portable/range.hpp"
#include "cpu/kernel/isa.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kLanes = ONEPASS_VECTOR_BITS / 32;
#if ONEPASS_VECTOR_BITS == 512 || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif
constexpr float kInfinity = std::numeric_limits<float>::infinity();

using Floats [[gnu::vector_size(4 * kLanes)]] = float;
using Ints [[gnu::vector_size(4 * kLanes)]] = int;
using Bits [[gnu::vector_size(4 * kLanes)]] = unsigned;
using EveryLane = std::make_index_sequence<kLanes>;

template <typename Vector = Floats>
inline Vector load(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Floats vector) { std::memcpy(to, &vector, sizeof vector); }

inline Floats broadcast(float value) { return value - Floats{}; }

template <std::size_t... Lane>
inline Ints lane_numbers(std::index_sequence<Lane...> /*lanes*/) {
  return Ints{Lane...};
}

inline Floats to_floats(Ints integers) { return __builtin_convertvector(integers, Floats); }

/// Bit `i` says whether a comparison held in lane `i`.
inline unsigned lanes_where(Ints comparison) {
#if ONEPASS_VECTOR_BITS == 512
  return _mm512_movepi32_mask(__builtin_bit_cast(__m512i, comparison));
#elif ONEPASS_VECTOR_BITS == 256
  return _mm256_movemask_ps(__builtin_bit_cast(__m256, comparison));
#else
  const Ints bits = comparison & Ints{1, 2, 4, 8};
  return bits[0] | bits[1] | bits[2] | bits[3];
#endif
}

/// The reverse: lane `i` is true if bit `i` is set.
inline Ints lanes_in(std::uint64_t bits) {
  const Ints own_bit = (1 + Ints{}) << lane_numbers(EveryLane{});
  return (static_cast<int>(bits) & own_bit) != 0;
}

/// Ignores a NaN in `candidate`.
inline Floats raise_to(Floats peak, Floats candidate) {
  return candidate > peak ? candidate : peak;
}

/// Each lane gets the greatest of the lanes that are a multiple of `period`, a power of two, away.
template <std::size_t Distance = kLanes / 2, std::size_t... Lane>
inline Floats peak_across(Floats vector, int period, std::index_sequence<Lane...> lanes) {
  if constexpr (Distance > 0) {
    if (static_cast<int>(Distance) >= period) {
      const Floats partner = __builtin_shufflevector(vector, vector, (Lane ^ Distance)...);
      return peak_across<Distance / 2>(raise_to(vector, partner), period, lanes);
    }
  }
  return vector;
}

/// Every second lane of `a` and then of `b`, from lane `First`.
template <std::size_t First, std::size_t... Lane>
inline Floats alternate(Floats a, Floats b, std::index_sequence<Lane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (2 * Lane + First)...);
}

/// Given `kLanes` vectors, lane `i` of the result is the sum of the lanes of vector `i`.
template <int Count = kLanes>
[[gnu::always_inline]] inline Floats sum_each(const Floats* vectors) {
  if constexpr (Count == 1) {
    return vectors[0];
  } else {
    const Floats a = sum_each<Count / 2>(vectors);
    const Floats b = sum_each<Count / 2>(vectors + Count / 2);
    return alternate<0>(a, b, EveryLane{}) + alternate<1>(a, b, EveryLane{});
  }
}

using Square = std::array<Floats, kLanes>;

[[gnu::always_inline]] inline Square evens_then_odds(const Square& square) {
  Square result;
  for (std::size_t i = 0; i < kLanes / 2; ++i) {
    result[i] = alternate<0>(square[2 * i], square[2 * i + 1], EveryLane{});
    result[i + kLanes / 2] = alternate<1>(square[2 * i], square[2 * i + 1], EveryLane{});
  }
  return result;
}

/// `rows` and `columns` are multiples of `kLanes`. Each pitch is from one row to the next.
inline void transpose(const float* from, Offset from_pitch, int rows, int columns, float* to,
                      Offset to_pitch) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      Square square;
      for (int i = 0; i < kLanes; ++i) square[i] = load(from + (row + i) * from_pitch + column);
      // Each round rotates the bits of an element's (vector, lane) index by one.
#pragma GCC unroll 4
      for (int round = 1; round < kLanes; round *= 2) square = evens_then_odds(square);
      for (int i = 0; i < kLanes; ++i) store(to + (column + i) * to_pitch + row, square[i]);
    }
  }
}

/// The coefficients of x, x², ... in 2^x - 1. For |x| <= 1/2, the first term left out is below
/// 2^-27.
constexpr std::array<float, 7> exp2_taylor_series() {
  std::array<float, 7> series{};
  double term = 1;
  for (std::size_t power = 1; power <= series.size(); ++power) {
    term *= std::numbers::ln2 / static_cast<double>(power);
    series[power - 1] = static_cast<float>(term);
  }
  return series;
}

/// Likewise, fitted for the least relative error in 2^x, which is below 2^-23.
constexpr std::array kExp2Fit{0.693147F, 0.24022242F, 0.055507336F, 0.009671513F, 0.0013264727F};

/// 2^x = power * (1 + excess).
struct Exp2Parts {
  Floats power;
  Floats excess;
};

/// Requires x <= 2, or NaN. Below the normal floats, `power` is 0.
template <std::size_t Terms>
[[gnu::always_inline]] inline Exp2Parts exp2_parts(Floats x,
                                                   const std::array<float, Terms>& series) {
  // The sum with this is rounded to an integer, and its low bits are the biased exponent.
  constexpr float kRounder = 0x1.8p23F + 127;
  x = raise_to(x, broadcast(-127));
  const Floats rounded = x + kRounder;
  const Floats fraction = x - (rounded - kRounder);
  Floats sum = broadcast(series.back());
#pragma GCC unroll 8
  for (std::size_t term = Terms - 1; term > 0; --term) sum = sum * fraction + series[term - 1];
  return {.power = __builtin_bit_cast(Floats, __builtin_bit_cast(Bits, rounded) << 23),
          .excess = sum * fraction};
}

/// Requires x <= 1, or NaN.
inline Floats exp(Floats x) {
  const auto [power, excess] = exp2_parts(x * std::numbers::log2e_v<float>, kExp2Fit);
  return power * excess + power;
}

inline double tanh(double x) { return std::tanh(x); }

inline Floats tanh(Floats x) {
  constexpr std::array kSeries = exp2_taylor_series();
  const Floats magnitude = x < 0 ? -x : x;
  const auto [power, excess] = exp2_parts(magnitude * (-2 * std::numbers::log2e_v<float>), kSeries);
  // exp(-2|x|) - 1, in the order that keeps its accuracy near 0.
  const Floats drop = power * excess + (power - 1);
  return (x < 0 ? drop : -drop) / (drop + 2);
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
