// The arguments of the kernels that write caches and merge results. The host includes this too.
#pragma once

#include "core/portable/cache_write.hpp"
#include "core/portable/merge.hpp"

namespace onepass::cuda {

constexpr int kRowKernelThreads = 128;

/// How a run of blocks is cut into teams.
struct TeamGrid {
  int first_block = 0;
  int lane_bits = 0;  ///< A team has `1 << lane_bits` lanes.
  Divisor teams_per_token = 1;

  [[nodiscard]] constexpr int teams_per_block() const { return kRowKernelThreads >> lane_bits; }
};

struct CacheWriteParams {
  CacheWrite write;
  /// One for each transfer. The blocks before the first write the new lengths.
  TeamGrid grids[CacheWrite::kTransfers];
};

struct MergeParams {
  TeamGrid grid;
  Merge merge;
};

static_assert(sizeof(MergeParams) <= 4096, "the limit of a kernel's parameters before CUDA 12.1");

}  // namespace onepass::cuda
