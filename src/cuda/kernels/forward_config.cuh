// All that decides the forward kernel's code, and the budgets that it must fit. The host includes
// this file too.
#pragma once

#include "core/portable/range.hpp"
#include "onepass/dtype.hpp"

namespace onepass::cuda {

constexpr int kWarpThreads = 32;
constexpr int kWarpgroupWarps = 4;
constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpThreads;
constexpr int kSlabRows = 64;  ///< The query rows of one warpgroup.

/// Tiles lie in shared memory as panels of 64 columns, the widest that the copy engine swizzles.
constexpr int kPanelColumns = 64;
constexpr int kPanelRowBytes = 2 * kPanelColumns;
constexpr int kSharedBytes = 227 * 1024;

constexpr int tile_bytes(int rows, int columns) {
  return rows * ceil_div(columns, kPanelColumns) * kPanelRowBytes;
}

struct ForwardConfig {
  DType dtype = DType::kBFloat16;
  int head_dim = 0;   ///< A multiple of 16.
  int value_dim = 0;  ///< A multiple of 8.
  bool softcap = false;
  bool alibi = false;

  int slabs = 2;       ///< Warpgroups that multiply. One more loads.
  int key_rows = 128;  ///< Keys in a block, a multiple of 16.
  int key_stages = 2;  ///< Blocks of K, and of V, in shared memory.
  int query_stages = 1;
  bool queries_in_registers = false;

  [[nodiscard]] constexpr int threads() const { return (slabs + 1) * kWarpgroupThreads; }

  [[nodiscard]] constexpr int producer_registers() const { return slabs == 3 ? 32 : 40; }
  [[nodiscard]] constexpr int consumer_registers() const { return slabs == 3 ? 160 : 232; }

  /// Scores, probabilities and output are all live while a softmax hides under the last P·V.
  [[nodiscard]] constexpr int tile_registers() const {
    return key_rows / 2 + key_rows / 4 + value_dim / 2 + (queries_in_registers ? head_dim / 4 : 0);
  }

  [[nodiscard]] constexpr int tile_shared_bytes() const {
    return query_stages * slabs * tile_bytes(kSlabRows, head_dim) +
           key_stages * (tile_bytes(key_rows, head_dim) + tile_bytes(key_rows, value_dim));
  }

  /// Registers that a thread passes through shared memory at once on their way out. Four make
  /// 16-byte stores, where the tiles leave room for them.
  [[nodiscard]] constexpr int store_words() const {
    return tile_shared_bytes() + 8 * 1024 <= kSharedBytes ? 4 : 2;
  }
};

}  // namespace onepass::cuda
