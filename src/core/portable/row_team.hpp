// How a team of lanes moves one head's row of numbers, eight at a time.
//
// On a GPU a team is part of a warp, and on the CPU it is one thread. A `Team` has:
//   kAligned            whether every tensor of the call `is_aligned`;
//   rank(), size()      this lane, and how many there are;
//   greatest(unsigned)  over all lanes, which must call it together;
//   sync()              after which every lane's earlier reads are done;
// and the static functions that each machine has its own instructions for:
//   widen_float16_pair(word, first, second), narrow_pair<type>(first, second),
//   narrow_float8_pair(first, second), exp(x), log(x).
#pragma once

#include "core/portable/views.hpp"

namespace onepass {

constexpr int kChunkValues = 8;

template <typename Number, int kCount = kChunkValues>
struct Chunk {
  Number at[kCount] = {};
};

/// Consecutive elements, which move in as few accesses as their size allows.
template <typename Element, int kCount>
struct alignas(lesser<int>(sizeof(Element) * kCount, 16)) Packed {
  static constexpr int kPerWord = 4 / sizeof(Element);
  static constexpr int kBits = 8 * sizeof(Element);

  unsigned word[kCount / kPerWord] = {};

  [[nodiscard]] constexpr Element get(int index) const {
    return static_cast<Element>(word[index / kPerWord] >> index % kPerWord * kBits);
  }
  /// The element must still be zero.
  constexpr void set(int index, Element value) {
    word[index / kPerWord] |= unsigned{value} << index % kPerWord * kBits;
  }
};

/// `size` elements. Unless the team is aligned, a chunk may reach outside them: reading there gives
/// zeros, and writing there does nothing.
struct StridedRow {
  void* data = nullptr;
  Offset stride = 0;
  int size = 0;
  DType dtype = DType::kFloat32;

  template <typename Team, typename Element, int kCount>
  [[nodiscard]] Packed<Element, kCount> load(int first) const {
    const auto* row = static_cast<const Element*>(data);
    if constexpr (Team::kAligned) {
      return *reinterpret_cast<const Packed<Element, kCount>*>(row + first);
    } else {
      Packed<Element, kCount> elements;
      for (int i = 0; i < kCount; ++i) {
        if (holds(first + i)) elements.set(i, row[(first + i) * stride]);
      }
      return elements;
    }
  }

  template <typename Team, typename Element, int kCount>
  void store(int first, const Packed<Element, kCount>& elements) const {
    auto* row = static_cast<Element*>(data);
    if constexpr (Team::kAligned) {
      *reinterpret_cast<Packed<Element, kCount>*>(row + first) = elements;
    } else {
      for (int i = 0; i < kCount; ++i) {
        if (holds(first + i)) row[(first + i) * stride] = elements.get(i);
      }
    }
  }

  [[nodiscard]] constexpr bool holds(int index) const { return 0 <= index && index < size; }
};

/// A tensor whose rows have `size` elements.
struct RowsView {
  HeadsView view;
  int size = 0;
  DType dtype = DType::kFloat32;

  [[nodiscard]] constexpr StridedRow row(int batch, int token, int head) const {
    const Offset index =
        batch * view.batch_stride + token * view.token_stride + head * view.head_stride;
    return {.data = static_cast<char*>(view.data) + index * bytes_of(dtype),
            .stride = view.dim_stride,
            .size = size,
            .dtype = dtype};
  }

  /// Whether rows are made of whole chunks, each of which is one aligned `Packed`.
  [[nodiscard]] bool is_aligned() const {
    const int chunk = ceil_div(int{kChunkValues}, values_in(dtype));
    const Offset offsets =
        reinterpret_cast<Offset>(view.data) |
        (view.batch_stride | view.token_stride | view.head_stride) * bytes_of(dtype);
    return size == 0 || (view.dim_stride == 1 && size % chunk == 0 &&
                         offsets % lesser(chunk * bytes_of(dtype), 16) == 0);
  }
};

/// From a row of any float type.
template <typename Team, int kCount = kChunkValues>
Chunk<float, kCount> load_floats(const StridedRow& row, int first) {
  Chunk<float, kCount> values;
  if (row.dtype == DType::kFloat32) {
    const auto bits = row.load<Team, unsigned, kCount>(first);
    for (int i = 0; i < kCount; ++i) values.at[i] = float_from_bits(bits.get(i));
    return values;
  }
  const auto bits = row.load<Team, unsigned short, kCount>(first);
  if (row.dtype == DType::kBFloat16) {
    for (int i = 0; i < kCount; ++i) values.at[i] = widen_bfloat16(bits.get(i));
  } else {
    for (int i = 0; i < kCount; i += 2) {
      Team::widen_float16_pair(bits.word[i / 2], values.at[i], values.at[i + 1]);
    }
  }
  return values;
}

template <typename Team, DType kType>
Packed<unsigned short, kChunkValues> narrow_chunk(const Chunk<float>& values) {
  Packed<unsigned short, kChunkValues> bits;
  for (int i = 0; i < kChunkValues; i += 2) {
    bits.word[i / 2] = Team::template narrow_pair<kType>(values.at[i], values.at[i + 1]);
  }
  return bits;
}

/// To a row of any float type.
template <typename Team>
void store_floats(const StridedRow& row, int first, const Chunk<float>& values) {
  if (row.dtype == DType::kFloat32) {
    Packed<unsigned, kChunkValues> bits;
    for (int i = 0; i < kChunkValues; ++i) bits.set(i, __builtin_bit_cast(unsigned, values.at[i]));
    return row.store<Team>(first, bits);
  }
  row.store<Team>(first, row.dtype == DType::kBFloat16
                             ? narrow_chunk<Team, DType::kBFloat16>(values)
                             : narrow_chunk<Team, DType::kFloat16>(values));
}

/// Calls `action(column)` for this lane's chunks of a row of `size` values.
template <typename Team, typename Action>
void for_own_chunks(const Team& team, int size, const Action& action) {
  const int step = team.size() * kChunkValues;
  for (int column = team.rank() * kChunkValues; column < size; column += step) action(column);
}

}  // namespace onepass
