// The two products for so few query rows that memory sets the pace. They widen K and V in
// registers, straight from the cache, and ask for the next block's rows at the rate that they use
// this one's.
#pragma once

#include <cstddef>

#include "cpu/kernel.hpp"
#include "cpu/kernel/conversions.hpp"
#include "cpu/kernel/words.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kDecodingKeys = 32;  ///< In a block.
constexpr int kCacheLine = 64;

/// GCC drops a call that only prefetches, unless it is inlined first.
[[gnu::always_inline]] inline void prefetch(const void* address) {
  __builtin_prefetch(address, /*write*/ 0, /*second-level cache*/ 2);
}

/// Where the rows of K, or of V, lie: this block's, and then the next one's.
struct RowAddresses {
  /// The values that a product takes from a row at once. 0: the type must be widened first.
  static constexpr int step_of(DType dtype) {
    if (dtype == DType::kFloat32) return 16;
    return is_float(dtype) || dtype == DType::kQ8_0 || dtype == DType::kQ4_0 ? 32 : 0;
  }

  const std::byte* rows[2 * kDecodingKeys];
  DType dtype;
  Offset dims;  ///< At least `kLanes`.

  /// For rows that had to be widened first.
  void point_to(Matrix floats, int width) {
    dtype = DType::kFloat32;
    dims = width;
    for (int i = 0; i < 2 * kDecodingKeys; ++i) {
      rows[i] = reinterpret_cast<const std::byte*>(floats[i % kDecodingKeys]);
    }
  }

  /// One vector of a row. The last ends with the row, and so may repeat values of the one before.
  struct Piece {
    Offset dim;
    Ints is_new;
  };

  [[nodiscard]] Piece piece_from(Offset dim) const {
    const Offset start = lesser(dim, dims - kLanes);
    return {start, lane_numbers(EveryLane{}) >= static_cast<int>(dim - start)};
  }
};

template <DType Type>
constexpr Offset bytes_before(Offset value) {
  return value / values_in(Type) * bytes_of(Type);
}

/// `kLanes` values, from value `first` after the start of an element.
template <DType Type>
[[gnu::always_inline]] inline Floats load_values(const std::byte* element, int first) {
  const std::byte* from = element + bytes_before<Type>(first);
  if constexpr (is_block(Type)) {
    return block_levels<Type>(from, first % values_in(Type)) * broadcast_float16(from);
  } else {
    return load_widened<Type>(from);
  }
}

/// scores[key][row] = k[key] · queries[row]. The scores fill whole vectors.
struct KeyProduct {
  const RowAddresses& k;
  Range keys;
  const float* queries;  ///< (rows, width)
  Offset width;
  float* scores;

  template <int Rows, DType Type>
  [[gnu::noinline]] void compute() const {
    constexpr int kKeys = kLanes / Rows;
    constexpr int kStep = RowAddresses::step_of(Type);
    for (int key = keys.begin; key < keys.end; key += kKeys) {
      Floats sums[kKeys * Rows] = {};
      Offset dim = 0;
      for (Offset byte = 0; dim + kStep <= k.dims;
           dim += kStep, byte += bytes_before<Type>(kStep)) {
#pragma GCC unroll 16
        for (int i = 0; i < kKeys; ++i) {
          prefetch(k.rows[key + i + kDecodingKeys] + byte);
#pragma GCC unroll 8
          for (int first = 0; first < kStep; first += kLanes) {
            const Floats values = load_values<Type>(k.rows[key + i] + byte, first);
#pragma GCC unroll 8
            for (int row = 0; row < Rows; ++row) {
              sums[i * Rows + row] += values * load(queries + row * width + dim + first);
            }
          }
        }
      }
      if constexpr (is_float(Type)) {
        for (; dim < k.dims; dim += kLanes) add_piece<Rows, Type>(key, k.piece_from(dim), sums);
      }
      // A row that does not start a cache line may end in one more.
      for (int i = 0; i < kKeys; ++i) {
        prefetch(k.rows[key + i + kDecodingKeys] + bytes_before<Type>(k.dims) - 1);
      }
      store(scores + Offset{key} * Rows, sum_each(sums));
    }
  }

  template <int Rows, DType Type>
  [[gnu::always_inline]] void add_piece(int key, RowAddresses::Piece piece, Floats* sums) const {
    const Offset byte = bytes_before<Type>(piece.dim);
#pragma GCC unroll 16
    for (int i = 0; i < kLanes / Rows; ++i) {
      prefetch(k.rows[key + i + kDecodingKeys] + byte);
      const Floats values = load_widened<Type>(k.rows[key + i] + byte);
#pragma GCC unroll 8
      for (int row = 0; row < Rows; ++row) {
        Floats& sum = sums[i * Rows + row];
        sum = piece.is_new ? sum + values * load(queries + row * width + piece.dim) : sum;
      }
    }
  }
};

/// sums[row] += the sum over the keys of weights[key][row] * v[key].
struct ValueProduct {
  const RowAddresses& v;
  Range keys;
  const float* weights;
  float* sums;  ///< (rows, width)
  Offset width;
  bool accumulate;

  template <int Rows, DType Type>
  [[gnu::noinline]] void compute() const {
    // The sums take half of the registers.
    constexpr int kVectors = clamped(kRegisters / 2 / Rows, 1, 4);
    constexpr int kColumns = kVectors * kLanes;
    Offset column = 0;
    for (; column + kColumns <= v.dims; column += kColumns) {
      strip<Rows, kVectors, Type>({column, ~Ints{}});
    }
    for (; column < v.dims; column += kLanes) strip<Rows, 1, Type>(v.piece_from(column));
  }

  template <int Rows, int Vectors, DType Type>
  [[gnu::always_inline]] void strip(RowAddresses::Piece piece) const {
    const Offset column = piece.dim;
    constexpr int kColumns = Vectors * kLanes;
    constexpr Offset kBytes = bytes_before<Type>(round_up(kColumns, values_in(Type)));
    const Offset start = bytes_before<Type>(column);
    const int first = kColumns >= values_in(Type) ? 0 : static_cast<int>(column % values_in(Type));
    Floats terms[Rows][Vectors] = {};
    for (int key = keys.begin; key < keys.end; ++key) {
      for (Offset byte = 0; byte < kBytes; byte += kCacheLine) {
        prefetch(v.rows[key + kDecodingKeys] + start + byte);
      }
      prefetch(v.rows[key + kDecodingKeys] + start + kBytes - 1);
#pragma GCC unroll 4
      for (int i = 0; i < Vectors; ++i) {
        const Floats values = load_values<Type>(v.rows[key] + start, first + i * kLanes);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) terms[row][i] += values * weights[key * Rows + row];
      }
    }
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) {
#pragma GCC unroll 4
      for (Offset i = 0; i < Vectors; ++i) {
        float* to = sums + row * width + column + i * kLanes;
        const Floats term = terms[row][i];
        store(to, accumulate ? load(to) + (piece.is_new ? term : Floats{}) : term);
      }
    }
  }
};

constexpr int kMaxDecodingRows = lesser(kMemoryBoundRows, kLanes);

/// `rows` is a power of two.
template <int Rows = kMaxDecodingRows, typename Product>
void compute(const Product& product, int rows, DType dtype) {
  using enum DType;
  if constexpr (Rows > 1) {
    if (rows < Rows) return compute<Rows / 2>(product, rows, dtype);
  }
  if (dtype == kFloat16) return product.template compute<Rows, kFloat16>();
  if (dtype == kBFloat16) return product.template compute<Rows, kBFloat16>();
  if (dtype == kQ8_0) return product.template compute<Rows, kQ8_0>();
  if (dtype == kQ4_0) return product.template compute<Rows, kQ4_0>();
  product.template compute<Rows, kFloat32>();
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
