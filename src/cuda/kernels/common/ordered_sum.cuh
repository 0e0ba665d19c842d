// Sums in global memory that several blocks add to, one after another.
//
// The first term is stored, so nothing has to be cleared. The last term's block reads the sum and
// writes the result, so nothing has to be converted. A sum of one term never touches memory.
#pragma once

#include "cuda/kernels/common/fragments.cuh"
#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

/// Whether `terms` terms are counted. If so, they are visible to this thread. Bad lengths can make
/// sequences share a counter, so it may be past `terms`.
inline bool has_terms(const unsigned* counter, int terms) {
  const int counted = terms > 0 ? static_cast<int>(load_in_order(counter)) : 0;
  return counted >= terms;
}

/// A whole warp calls this.
inline void await_terms(const unsigned* counter, int terms) {
  while (any_lane(!has_terms(counter, terms))) {
  }
}

/// Counts one term. A whole warp calls this, after it has written the term or has waited for the
/// warps that did.
inline void count_term(unsigned* counter) {
  sync_warp();
  if (elected()) asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

/// One warp's rows of a sum. They take the same memory as they would in row-major order, but lie as
/// strips of 8 columns, so that each access of the warp is contiguous.
///
/// The cache is asked to keep a sum from its first term until it is read.
class PartialSum {
 public:
  /// Only the first `rows` rows exist. It may be any number.
  PartialSum(float* first_row, int rows) : first_row_(first_row), rows_(lesser(rows, kWarpRows)) {}

  template <int kColumns>
  void contribute(Accumulator<kColumns>& term, int first_column, bool is_first) const {
    if (is_first) {
      for_each_piece(term, first_column, [](float* to, auto& piece) { store(to, piece); });
    } else {
      for_each_piece(term, first_column, [](float* to, auto& piece) { add(to, piece); });
    }
  }

  template <int kColumns>
  void read_into(Accumulator<kColumns>& sum, int first_column) const {
    for_each_piece(sum, first_column, [](const float* from, auto& piece) { read(from, piece); });
  }

  template <int kColumns>
  void add_into(Accumulator<kColumns>& term, int first_column) const {
    for_each_piece(term, first_column, []<int kCount>(const float* from, float (&piece)[kCount]) {
      float earlier[kCount];
      read(from, earlier);
      unrolled<kCount>([&](int index) { piece[index] += earlier[index]; });
    });
  }

  /// Drops up to 64 columns that have been read from the cache, which saves writing them to memory.
  /// They must be whole lines of 128 bytes.
  template <int kColumns>
  void discard(int first_column) const {
    constexpr int kLineFloats = 32;
    if (const int offset = lane_index() * kLineFloats; offset < kColumns * rows_) {
      asm volatile("discard.global.L2 [%0], 128;" ::"l"(at(first_column * rows_ + offset))
                   : "memory");
    }
  }

 private:
  [[nodiscard]] float* at(int offset) const { return first_row_ + offset; }

  /// Calls `body(address, piece)`, where a piece is an array of neighbouring registers.
  template <int kColumns, typename Body>
  void for_each_piece(Accumulator<kColumns>& values, int first_column, Body body) const {
    if (rows_ == kWarpRows) {
      // The usual case: the widest pieces that can be added at once, at constant offsets.
      constexpr int kPiece = kAddsVectorsAtomically ? 4 : 1;
      float* const first = at(first_column * kWarpRows + kPiece * lane_index());
      unrolled<kColumns / 2 / kPiece>([&](int piece) {
        body(first + Offset{kWarpThreads} * kPiece * piece,
             reinterpret_cast<float (&)[kPiece]>(values.value[kPiece * piece]));
      });
      return;
    }
    const int strip_floats = 8 * rows_;
    unrolled<2>([&](int half) {
      if (lane_index() / 4 + 8 * half >= rows_) return;
      float* pair = at(first_column * rows_ + 2 * (kWarpThreads * half + lane_index()));
      unrolled<kColumns / 8>([&](int strip) {
        body(pair, reinterpret_cast<float (&)[2]>(values.at(half, 2 * strip)));
        pair += strip_floats;
      });
    });
  }

  static unsigned long long keep_policy() {
    unsigned long long policy;
    asm("createpolicy.fractional.L2::evict_last.b64 %0;" : "=l"(policy));
    return policy;
  }

  static void store(float* to, const float (&x)[4]) {
    asm volatile("st.global.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to), "f"(x[0]),
                 "f"(x[1]), "f"(x[2]), "f"(x[3]), "l"(keep_policy())
                 : "memory");
  }

  static void add(float* to, const float (&x)[4]) {
    asm volatile("red.global.add.L2::cache_hint.v4.f32 [%0], {%1, %2, %3, %4}, %5;" ::"l"(to),
                 "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]), "l"(keep_policy())
                 : "memory");
  }

  static void read(const float* from, float (&x)[4]) {
    asm volatile("ld.relaxed.gpu.global.L2::cache_hint.v4.f32 {%0, %1, %2, %3}, [%4], %5;"
                 : "=f"(x[0]), "=f"(x[1]), "=f"(x[2]), "=f"(x[3])
                 : "l"(from), "l"(evict_first_policy())
                 : "memory");
  }

  static void store(float* to, const float (&x)[2]) {
    asm volatile("st.global.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1]) : "memory");
  }

  static void add(float* to, const float (&x)[2]) {
    if constexpr (kAddsVectorsAtomically) {
      asm volatile("red.global.add.v2.f32 [%0], {%1, %2};" ::"l"(to), "f"(x[0]), "f"(x[1])
                   : "memory");
    } else {
      unrolled<2>(
          [&](int index) { add(to + index, reinterpret_cast<const float (&)[1]>(x[index])); });
    }
  }

  static void read(const float* from, float (&x)[2]) {
    asm volatile("ld.relaxed.gpu.global.v2.f32 {%0, %1}, [%2];"
                 : "=f"(x[0]), "=f"(x[1])
                 : "l"(from)
                 : "memory");
  }

  static void store(float* to, const float (&x)[1]) {
    asm volatile("st.global.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(to), "f"(x[0]),
                 "l"(keep_policy())
                 : "memory");
  }

  static void add(float* to, const float (&x)[1]) {
    asm volatile("red.global.add.L2::cache_hint.f32 [%0], %1, %2;" ::"l"(to), "f"(x[0]),
                 "l"(keep_policy())
                 : "memory");
  }

  static void read(const float* from, float (&x)[1]) {
    asm volatile("ld.relaxed.gpu.global.L2::cache_hint.f32 %0, [%1], %2;"
                 : "=f"(x[0])
                 : "l"(from), "l"(evict_first_policy())
                 : "memory");
  }

  float* first_row_;
  int rows_;
};

}  // namespace onepass::cuda
