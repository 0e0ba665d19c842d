// All that decides the backward kernel's code, and the budgets that it must fit. The host includes
// this file too.
#pragma once

#include "core/portable/key_planner.hpp"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

constexpr int kKeySlabs = kItemKeys / kSlabRows;
/// One warpgroup produces, one sums dQ, and one for each slab of keys sums dK and dV.
constexpr int kBackwardThreads = (2 + kKeySlabs) * kWarpgroupThreads;
constexpr int kProducerRegisters = 32;
/// ptxas wants one instruction's operands to fit the 128 registers that a thread has at launch.
constexpr int kWidestProduct = 128;

struct DeltaConfig {
  DType dtype = DType::kBFloat16;
};

struct BackwardConfig {
  DType dtype = DType::kBFloat16;
  int head_dim = 0;   ///< A multiple of 16.
  int value_dim = 0;  ///< A multiple of 16.
  bool softcap = false;
  bool alibi = false;
  bool score_function = false;
  bool bias_gradient = false;

  // Where dK and dV do not fit in registers together, two kernels share the work.
  bool sums_dv = true;
  bool sums_dk = true;
  bool sums_dq = true;  ///< Only with dK. Under a sparse mask, dQ may have a pass of its own.

  int query_rows = kSlabRows;  ///< Queries in a step, a multiple of 64.
  // Slots of each ring in shared memory.
  int key_stages = 1;
  int value_stages = 1;
  int query_stages = 1;
  int dout_stages = 1;
  int dscore_stages = 1;
  int bias_stages = 0;  ///< With none, a bias is read element by element.

  /// With room for only one tile of Q and one of dO, the two change places in each step. Q is
  /// needed first and last, so in a place of its own nothing would hide its load.
  [[nodiscard]] constexpr bool swaps_tiles() const { return query_stages == 1; }

  /// Whether a score has a slope, which the gradient of q · k is multiplied by.
  [[nodiscard]] constexpr bool is_sloped() const { return softcap || score_function; }

  /// The gradients of V and of the bias are weighed without that slope.
  [[nodiscard]] constexpr bool two_weights() const {
    return is_sloped() && sums_dk && (sums_dv || bias_gradient);
  }

  /// P is narrowed as a multiple of `2^-weight_bits()`. float16 would lose small probabilities
  /// before dP, which is large under loss scaling, multiplies them. A caller's slope may be large
  /// too.
  [[nodiscard]] constexpr int weight_bits() const {
    if (dtype != DType::kFloat16) return 0;
    return score_function ? 4 : 10;
  }

  [[nodiscard]] constexpr float weight_unit() const {
    return 1.0F / static_cast<float>(1 << weight_bits());
  }

  /// Of a key's dK and dV together.
  [[nodiscard]] constexpr int key_sum_columns() const {
    return (sums_dk ? head_dim : 0) + (sums_dv ? value_dim : 0);
  }

  /// The registers of a key warpgroup that hold matrices.
  [[nodiscard]] constexpr int tile_registers() const {
    return key_sum_columns() / 2 + (two_weights() ? 2 : 1) * query_rows / 2 + query_rows / 4;
  }

  [[nodiscard]] constexpr int key_registers() const { return tile_registers() < 160 ? 200 : 208; }

  /// What is left for the dQ warpgroup.
  [[nodiscard]] constexpr int query_registers() const {
    return 64 * 1024 / kWarpgroupThreads - kProducerRegisters - kKeySlabs * key_registers();
  }

  [[nodiscard]] constexpr int shared_bytes() const {
    constexpr int kStatistics = 1024;
    constexpr int kBookkeeping = 8 * 1024;  // Exchanges, barriers and jobs.
    const int for_scores = key_stages * tile_bytes(kItemKeys, head_dim) +
                           query_stages * (tile_bytes(query_rows, head_dim) + kStatistics);
    return for_scores + dout_stages * tile_bytes(query_rows, value_dim) +
           bias_stages * tile_bytes(query_rows, kItemKeys) +
           (sums_dk ? value_stages * tile_bytes(kItemKeys, value_dim) : 0) +
           (sums_dq ? dscore_stages * tile_bytes(kItemKeys, query_rows) : 0) + kBookkeeping;
  }
};

}  // namespace onepass::cuda
