// Matrices that lie in a warp's registers. `wgmma` and `mma.sync` share this layout.
//
// A warp holds 16 rows. Each four lanes, a quad, hold rows `lane / 4` and `lane / 4 + 8`, called
// the thread's two halves. Of every 8 columns, a lane holds the pair at `2 * (lane % 4)`.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

constexpr int kWarpRows = 16;
constexpr int kStepDepth = 16;  ///< The depth of one matrix instruction.

/// One value for each of the thread's two rows.
template <typename T>
struct PerRow {
  T half[2];

  T& operator[](int index) { return half[index]; }
  const T& operator[](int index) const { return half[index]; }

  /// For an index that is known only at run time.
  [[nodiscard]] T pick(int index) const { return index == 0 ? half[0] : half[1]; }
};

template <typename Function>
auto per_row(Function of_half) {
  return PerRow<decltype(of_half(0))>{{of_half(0), of_half(1)}};
}

inline int lane_in_quad() { return thread_index() & 3; }

/// The thread's row among the 16 of its warp.
inline int row_in_warp(int half) { return (lane_index() >> 2) + 8 * half; }

/// The thread's row among the 64 of its warpgroup.
inline int row_in_slab(int half) {
  return (thread_index() >> 5 & 3) * kWarpRows + row_in_warp(half);
}

using Maximum = float(float, float);

inline float quad_maximum(float value, Maximum& larger = maximum) {
  value = larger(value, from_lane_xor(value, 1));
  return larger(value, from_lane_xor(value, 2));
}

inline float quad_sum(float value) {
  value += from_lane_xor(value, 1);
  return value + from_lane_xor(value, 2);
}

/// The float32 result of a matrix product.
template <int kColumns>
struct Accumulator {
  static constexpr int kSlots = kColumns / 4;  ///< The values that a thread holds of one row.

  float value[2 * kSlots];

  float& at(int half, int slot) { return value[slot / 2 * 4 + half * 2 + slot % 2]; }

  /// The column of `slot`, counted from the thread's first column.
  static constexpr int column_offset(int slot) { return slot / 2 * 8 + slot % 2; }
  static int first_column() { return 2 * lane_in_quad(); }

  /// How many of the thread's slots lie before `column`.
  static int slots_before(int column) {
    return 2 * (column >> 3) + clamped((column & 7) - first_column(), 0, 2);
  }

  /// Calls `body(value, half, slot)`.
  template <typename Body>
  void for_each(Body body) {
#pragma unroll
    for (int index = 0; index < 2 * kSlots; ++index) {
      body(value[index], index / 2 % 2, index / 4 * 2 + index % 2);
    }
  }

  void operator*=(const PerRow<float>& factor) {
    for_each([&](float& x, int half, int) { x *= factor[half]; });
  }

  /// Over the whole quad.
  PerRow<float> row_maxima(Maximum& larger = maximum) {
    const PerRow<float> own = partial_row_maxima(larger);
    return per_row([&](int half) { return quad_maximum(own[half], larger); });
  }

  /// These two are over this thread's slots alone.
  PerRow<float> partial_row_maxima(Maximum& larger = maximum) {
    return per_row([&](int half) {
      float largest[2] = {at(half, 0), at(half, 1)};  // Two chains hide each other's latency.
      unrolled<kSlots - 2>(
          [&](int slot) { largest[slot % 2] = larger(largest[slot % 2], at(half, slot + 2)); });
      return larger(largest[0], largest[1]);
    });
  }

  PerRow<float> partial_row_sums() {
    return per_row([&](int half) {
      float sum = at(half, 0);
      unrolled<kSlots - 1>([&](int slot) { sum += at(half, slot + 1); });
      return sum;
    });
  }
};

/// The 16-bit left operand of a matrix product.
template <int kColumns>
struct Operand {
  static constexpr int kSteps = kColumns / kStepDepth;

  Words<4> step[kSteps];

  /// The word that holds what was `Accumulator::at(half, slot)`, in its half `slot % 2`.
  unsigned& pair_at(int half, int slot) { return step[slot / 4].word[slot / 2 % 2 * 2 + half]; }
  [[nodiscard]] unsigned pair_at(int half, int slot) const {
    return step[slot / 4].word[slot / 2 % 2 * 2 + half];
  }
};

template <DType kType, int kColumns>
Operand<kColumns> narrow(const Accumulator<kColumns>& wide) {
  Operand<kColumns> result;
  unrolled<kColumns / 4>([&](int pair) {
    result.step[pair / 4].word[pair % 4] =
        narrow_pair<kType>(wide.value[2 * pair], wide.value[2 * pair + 1]);
  });
  return result;
}

}  // namespace onepass::cuda
