// How the `mma.sync` kernels spread a configuration over their warps, and what they then need of a
// multiprocessor. The host includes this file too.
#pragma once

#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

/// A warp loads each fragment of the right operand once for all its rows, and shared memory keeps
/// up with the tensor cores only if those are 32. So a warp takes its 16 rows of two slabs, unless
/// their sums are too wide for its registers.
constexpr int slabs_for_a_warp(int columns) { return columns <= 128 ? 2 : 1; }

struct PrefillShape {
  ForwardConfig config;

  [[nodiscard]] constexpr int warp_slabs() const {
    return lesser(config.slabs, slabs_for_a_warp(config.value_dim));
  }

  [[nodiscard]] constexpr int threads() const {
    return config.slabs / warp_slabs() * kWarpgroupThreads;
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    constexpr int kAssignments = 1024;
    return tile_bytes(config.slabs * kSlabRows + config.key_rows, config.head_dim) +
           tile_bytes(config.key_rows, config.value_dim) + kAssignments;
  }

  [[nodiscard]] constexpr int tile_registers() const {
    return warp_slabs() * (config.key_rows + config.value_dim) / 2;
  }
};

struct GradientShape {
  static constexpr int kThreads = 2 * kWarpgroupThreads;

  BackwardConfig config;

  [[nodiscard]] constexpr int slabs() const {
    return slabs_for_a_warp(greater(config.head_dim, config.value_dim));
  }

  [[nodiscard]] constexpr int item_keys() const { return slabs() * kSlabRows; }

  [[nodiscard]] constexpr int tile_registers() const {
    return slabs() * (greater(config.head_dim, config.value_dim) + config.query_rows) / 2;
  }

  /// The matrices of weights that dV's side gives to dK's.
  [[nodiscard]] constexpr int given_weights() const {
    return config.is_sloped() && config.bias_gradient ? 2 : 1;
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    const int bookkeeping = (config.query_rows > 32 ? 4 : 3) * 1024;  // Statistics, jobs, plans.
    const int rows = item_keys() + config.query_rows;
    const int weights = 2 * item_keys() * config.query_rows;
    return tile_bytes(rows, config.head_dim) + tile_bytes(rows, config.value_dim) +
           (given_weights() + 1) * weights + bookkeeping;
  }
};

}  // namespace onepass::cuda
