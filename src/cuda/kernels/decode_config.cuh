// All that decides the code of the two kernels that split keys. The host includes this file too.
#pragma once

#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

/// A cache's values in each 16 bits.
constexpr int values_per_unit(DType dtype) { return is_narrow(dtype) ? 2 * values_in(dtype) : 1; }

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
  bool wide = false;       ///< The latent kernel, whose output is too wide for one warp.

  int key_rows = 128;  ///< Keys in a block.
  int stages = 3;      ///< Blocks in shared memory.
  int step_keys = 32;  ///< Keys that a warp takes at once.

  [[nodiscard]] constexpr int threads() const { return (wide ? 4 : 3) * kWarpgroupThreads; }
  [[nodiscard]] constexpr int tile_rows() const { return 2 * kSlabRows / value_parts(); }

  /// An output that is too wide for one warp's registers is halved between two.
  [[nodiscard]] constexpr int value_parts() const { return wide || value_dim > 128 ? 2 : 1; }

  /// The keys that a whole warpgroup of the decode kernel takes at once. 0 if it cannot.
  [[nodiscard]] constexpr int warpgroup_keys() const {
    return !is_narrow(cache_dtype) && value_parts() == 1 && !invariant ? 64 : 0;
  }

  /// The output columns of one `wgmma` in the latent kernel.
  [[nodiscard]] constexpr int product_columns() const { return value_dim % 256 == 0 ? 128 : 64; }

  /// The 16-bit units of a row of K, and of V.
  [[nodiscard]] constexpr int key_units() const { return head_dim / values_per_unit(cache_dtype); }
  [[nodiscard]] constexpr int value_units() const {
    return value_dim / values_per_unit(cache_dtype);
  }

  [[nodiscard]] constexpr bool has_descales() const {
    return cache_dtype == DType::kFloat8 || float8_queries;
  }

  [[nodiscard]] constexpr bool has_token_scales() const {
    return cache_dtype == DType::kInt8 || cache_dtype == DType::kInt4Pair;
  }
};

}  // namespace onepass::cuda
