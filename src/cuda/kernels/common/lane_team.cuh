// The GPU's team for row_team.hpp: adjacent lanes of a warp.
#pragma once

#include "core/portable/float8.hpp"
#include "cuda/kernels/cache_params.cuh"
#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// Teams of one warp may take different paths, so each names only its own lanes.
class LaneTeam {
 public:
  static constexpr bool kAligned = kRowsAreAligned;  // The host defines it before this file.

  explicit LaneTeam(const TeamGrid& grid)
      : size_(1 << grid.lane_bits),
        index_((block_index() - grid.first_block) * grid.teams_per_block() +
               (thread_index() >> grid.lane_bits)) {}

  /// Among the teams of its grid.
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int rank() const { return thread_index() & (size_ - 1); }

  [[nodiscard]] unsigned greatest(unsigned value) const {
    asm volatile("redux.sync.max.u32 %0, %0, %1;" : "+r"(value) : "r"(members()));
    return value;
  }

  void sync() const { asm volatile("bar.warp.sync %0;" ::"r"(members()) : "memory"); }

  static void widen_float16_pair(unsigned pair, float& first, float& second) {
    cuda::widen_float16_pair(pair, first, second);
  }

  template <DType kType>
  static unsigned narrow_pair(float first, float second) {
    return cuda::narrow_pair<kType>(first, second);
  }

  static unsigned narrow_float8_pair(float first, float second) {
    if constexpr (!kConvertsFloat8) return narrow_float8(first) | narrow_float8(second) << 8;
    unsigned short pair;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(pair) : "f"(first), "f"(second));
    return pair;
  }

  static float exp(float x) { return power_of_two(x * (1 / kLn2)); }
  static float log(float x) { return binary_log(x) * kLn2; }

 private:
  [[nodiscard]] unsigned members() const { return low_bits(size_) << (lane_index() - rank()); }

  int size_;
  int index_;
};

}  // namespace onepass::cuda
