// The operands of the matrix products.
//
// An operand is a matrix of 32-bit words. A word is one float32 or, for the bfloat16 instructions,
// two values that are neighbours along the depth of the product. Either is kept in a `float`, so
// the same code moves and transposes both.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>

#include "cpu/kernel/vector.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// c = a · b, or c += a · b. `a` may lie either way round.
struct Product {
  const float* a;
  Offset a_row_stride;
  Offset a_depth_stride;
  const float* b;  ///< (depth, width)
  Offset b_pitch;
  float* c;  ///< (rows, width), dense, and always float32.
  int rows;
  int depth;     ///< In words.
  Offset width;  ///< A multiple of `kLanes`.
  bool accumulate = false;
  /// For scores whose own rounding is most of the result's error, as it is in float32.
  bool is_fine = false;
};

/// Rows of floats or of words, each `pitch` from the last.
struct Matrix {
  float* data;
  Offset pitch;

  float* operator[](Offset row) const { return data + row * pitch; }
};

/// As an integer, since arithmetic could change a pair that looks like a NaN.
inline Floats broadcast_word(const float* word) {
  return __builtin_bit_cast(Floats, load<int>(word) + Ints{});
}

// `pack_columns` and `pack_rows` turn floats into words for a product whose depth runs over the
// columns, or over the rows. `repack_by_rows` turns the first kind of words into the second. They
// return where the words are: in `from` if floats are words already, or else in `spare`, which may
// be `from` or before it. The pitch stays the same.

#ifdef ONEPASS_PAIRS

constexpr int kWordValues = 2;

using Halves [[gnu::vector_size(4 * kLanes)]] = std::uint16_t;
using EveryHalf = std::make_index_sequence<sizeof(Halves) / 2>;

inline Floats multiply_add(Floats sum, Floats a, Floats b) {
  return _mm512_dpbf16_ps(sum, __builtin_bit_cast(__m512bh, a), __builtin_bit_cast(__m512bh, b));
}

inline Halves round_to_halves(const float* first, const float* second) {
  return __builtin_bit_cast(Halves, _mm512_cvtne2ps_pbh(load(second), load(first)));
}

/// The halves of `a` and `b` in turn, from half `First` of each.
template <std::size_t First, std::size_t... Half>
inline Floats zip_rows(Halves a, Halves b, std::index_sequence<Half...> /*places*/) {
  return __builtin_bit_cast(
      Floats, __builtin_shufflevector(a, b, (First + Half / 2 + Half % 2 * 2 * kLanes)...));
}

template <std::size_t... Half>
inline Halves zip_halves(Halves halves, std::index_sequence<Half...> /*places*/) {
  return __builtin_shufflevector(halves, halves, (Half / 2 + Half % 2 * kLanes)...);
}

/// `columns` is a multiple of `2 * kLanes`.
inline const float* pack_columns(Matrix from, int rows, int columns, float* spare) {
  for (int row = 0; row < rows; ++row) {
    for (int column = 0; column < columns; column += 2 * kLanes) {
      const Halves halves = round_to_halves(from[row] + column, from[row] + column + kLanes);
      store(spare + row * from.pitch + column / 2, __builtin_bit_cast(Floats, halves));
    }
  }
  return spare;
}

/// `rows` is even.
inline const float* pack_rows(Matrix from, int rows, int columns, float* spare) {
  for (int row = 0; row < rows; row += 2) {
    for (int column = 0; column < columns; column += kLanes) {
      const Halves halves =
          zip_halves(round_to_halves(from[row] + column, from[row + 1] + column), EveryHalf{});
      store(spare + row / 2 * from.pitch + column, __builtin_bit_cast(Floats, halves));
    }
  }
  return spare;
}

/// Rows grow, so they are taken from their ends.
inline const float* repack_by_rows(Matrix from, int rows, int columns, float* spare) {
  for (int row = 0; row < rows; row += 2) {
    float* to = spare + row / 2 * from.pitch;
    for (int column = columns - 2 * kLanes; column >= 0; column -= 2 * kLanes) {
      const auto first = load<Halves>(from[row] + column / 2);
      const auto second = load<Halves>(from[row + 1] + column / 2);
      store(to + column, zip_rows<0>(first, second, EveryHalf{}));
      store(to + column + kLanes, zip_rows<kLanes>(first, second, EveryHalf{}));
    }
  }
  return spare;
}

#else

constexpr int kWordValues = 1;

inline Floats multiply_add(Floats sum, Floats a, Floats b) { return sum + a * b; }

inline const float* pack_columns(Matrix from, int /*rows*/, int /*columns*/, float* /*spare*/) {
  return from.data;
}

inline const float* pack_rows(Matrix from, int /*rows*/, int /*columns*/, float* /*spare*/) {
  return from.data;
}

inline const float* repack_by_rows(Matrix from, int /*rows*/, int /*columns*/, float* /*spare*/) {
  return from.data;
}

#endif

constexpr int kLineWords = 16;  ///< In a cache line.
/// Rows are padded with zeros to a multiple of this many values.
constexpr int kLineValues = kLineWords * kWordValues;

/// A product's depth is a multiple of this many values.
#ifdef ONEPASS_TILES
constexpr int kDepthStep = kLineValues;
#else
constexpr int kDepthStep = kWordValues;
#endif

constexpr int words_for(int values) { return round_up(values, kDepthStep) / kWordValues; }

/// Rows a power of two apart would crowd into a few sets of the first-level cache.
constexpr int pitch_for(int values) { return round_up(values, kLineValues) | 16; }

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
