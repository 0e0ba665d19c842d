// All that decides the code of the two kernels that split keys. The host includes this file too.
#pragma once

#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

/// A cache's values in each 16 bits.
constexpr int values_per_unit(DType dtype) { return is_narrow(dtype) ? 2 * values_in(dtype) : 1; }

/// Of a row's result over some of its keys.
constexpr int record_floats(int value_dim) { return value_dim + 4; }

struct DecodeConfig {
  DType dtype = DType::kBFloat16;
  DType cache_dtype = DType::kBFloat16;
  int head_dim = 0;   ///< Rounded up to 32 bytes of the cache.
  int value_dim = 0;  ///< Likewise.
  bool softcap = false;
  bool alibi = false;
  bool float8_queries = false;
  bool latent = false;     ///< Scores include qv · v.
  bool aligned = true;     ///< The cache can be copied in whole chunks.
  bool invariant = false;  ///< One warp takes all of a row's keys.
  bool wide = false;       ///< MLA or large heads, whose queries do not fit in registers.
  /// Only Hopper has `wgmma`, and lets the loading warps give their registers to the others.
  bool hopper = true;

  int key_rows = 128;  ///< Keys in a block.
  int stages = 3;      ///< Blocks in shared memory.
  int step_keys = 32;  ///< Keys that a warp takes at once.

  /// The latent kernel serves it, and not the decode kernel.
  [[nodiscard]] constexpr bool has_own_scorers() const { return wide && hopper; }

  /// The warpgroups that hold outputs. One more loads.
  [[nodiscard]] constexpr int slabs() const { return hopper ? 2 : 1; }
  [[nodiscard]] constexpr int threads() const {
    return (1 + slabs() + (has_own_scorers() ? 1 : 0)) * kWarpgroupThreads;
  }
  [[nodiscard]] constexpr int tile_rows() const { return slabs() * kSlabRows / value_parts(); }

  /// The columns of q, and then of qv.
  [[nodiscard]] constexpr int query_columns() const { return head_dim + (latent ? value_dim : 0); }

  /// An output that is too wide for one warp's registers is halved between two.
  [[nodiscard]] constexpr int value_parts() const { return wide || value_dim > 128 ? 2 : 1; }

  /// The rows of all warps together, if several may take other keys for the same rows. Or else 1.
  [[nodiscard]] constexpr int handed_rows() const { return wide || invariant ? 1 : tile_rows(); }

  /// The keys that a whole warpgroup of the decode kernel takes at once. 0 if it cannot.
  [[nodiscard]] constexpr int warpgroup_keys() const {
    return hopper && !is_narrow(cache_dtype) && value_parts() == 1 && !invariant ? 64 : 0;
  }

  /// Whether warpgroups take the steps of a tile that has so many rows.
  [[nodiscard]] constexpr bool works_together(int rows) const {
    return warpgroup_keys() > 0 && rows > kSlabRows / 2;
  }

  /// The output columns of one `wgmma` in the latent kernel.
  [[nodiscard]] constexpr int product_columns() const { return value_dim % 256 == 0 ? 128 : 64; }

  /// The 16-bit units of a row of K, and of V.
  [[nodiscard]] constexpr int key_units() const { return head_dim / values_per_unit(cache_dtype); }
  [[nodiscard]] constexpr int value_units() const {
    return value_dim / values_per_unit(cache_dtype);
  }

  [[nodiscard]] constexpr int block_bytes() const {
    return tile_bytes(key_rows, key_units()) + tile_bytes(key_rows, value_units());
  }

  /// Elsewhere than on Hopper, what a launch leaves is L1, which the loads in flight need.
  [[nodiscard]] constexpr int shared_bytes() const {
    if (hopper) return kSharedBytes;
    // A stage also holds scales, and at a piece's end the warps' results.
    const int handovers = handed_rows() * 4 * record_floats(value_dim);
    const int stage = greater(block_bytes() + (wide ? 0 : 1024), round_up(handovers, 1024));
    return stages * stage + (wide ? tile_bytes(tile_rows(), query_columns()) + 3 * 1024 : 8 * 1024);
  }

  [[nodiscard]] constexpr bool has_descales() const {
    return cache_dtype == DType::kFloat8 || float8_queries;
  }

  [[nodiscard]] constexpr bool has_token_scales() const {
    return cache_dtype == DType::kInt8 || cache_dtype == DType::kInt4Pair;
  }
};

}  // namespace onepass::cuda
