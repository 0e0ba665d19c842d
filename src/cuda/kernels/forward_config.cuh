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
/// A paged cache is copied in groups of this many rows.
constexpr int kPageGroupRows = 16;
constexpr int kSharedBytes = 227 * 1024;

constexpr int tile_bytes(int rows, int columns) {
  return rows * ceil_div(columns, kPanelColumns) * kPanelRowBytes;
}

struct ForwardConfig {
  DType dtype = DType::kBFloat16;
  /// Of Q and K: `dtype`, or else float8 or int8. Then V and the probabilities are float8.
  DType key_dtype = DType::kBFloat16;
  int head_dim = 0;   ///< A multiple of 32 bytes.
  int value_dim = 0;  ///< A multiple of 8.
  bool softcap = false;
  bool alibi = false;
  bool gather = false;     ///< K and V are copied in small groups of rows, as pages need.
  bool invariant = false;  ///< Blocks lie on a fixed grid, and the softmax checks maxima first.
  bool sums_dq = false;    ///< It is no prefill, but the backward pass for dQ.
  bool splits = false;     ///< Items may have only a part of their rows' keys.

  int slabs = 2;       ///< Warpgroups that multiply. One more loads.
  int key_rows = 128;  ///< Keys in a block, a multiple of 16.
  int key_stages = 2;  ///< Blocks of K, and of V, in shared memory.
  int query_stages = 1;
  int bias_stages = 0;  ///< With none, a bias is read element by element.
  /// A warpgroup's softmax runs under its own last P·V. That takes registers, which small heads do
  /// better to spend on a fourth warpgroup.
  bool overlap = true;
  bool queries_in_registers = false;
  int resident_blocks = 1;  ///< On each multiprocessor. Hopper has one.

  [[nodiscard]] constexpr bool in_bytes() const { return is_narrow(key_dtype); }

  /// The 16-bit units of a row of Q or K, and of V.
  [[nodiscard]] constexpr int key_units() const { return in_bytes() ? head_dim / 2 : head_dim; }
  [[nodiscard]] constexpr int value_units() const {
    return in_bytes() ? round_up(value_dim, 16) / 2 : value_dim;
  }

  /// What dropout multiplies a kept probability by before it is narrowed. A row may keep only those
  /// that float16 would lose, and they are then the whole result. The softmax's reach 256.
  [[nodiscard]] constexpr float kept_weight() const {
    return key_dtype == DType::kFloat16 ? 128 : 1;
  }

  /// For dQ, the panels of dO follow those of Q in one tile.
  [[nodiscard]] constexpr int dout_column() const { return round_up(head_dim, kPanelColumns); }
  [[nodiscard]] constexpr int query_units() const {
    return sums_dq ? dout_column() + value_dim : key_units();
  }

  /// In bytes: the columns of a block's P·V, which end in 8 that give the sums of P. It is made in
  /// pieces, of which the last has those.
  [[nodiscard]] constexpr int product_columns() const { return 2 * value_units() + 8; }
  [[nodiscard]] constexpr int piece_from(int first) const {
    constexpr int kWidest = 128;
    return 2 * value_units() - first > kWidest ? kWidest : product_columns() - first;
  }

  /// Those that keep their rows' scales in shared memory.
  [[nodiscard]] constexpr int scaled_threads() const {
    return in_bytes() ? slabs * kWarpgroupThreads : 0;
  }

  /// Blocks of a float8 V that wait to be transposed. The fast mode's first pass does that itself.
  [[nodiscard]] constexpr bool transposes() const { return key_dtype == DType::kFloat8; }
  [[nodiscard]] constexpr int raw_stages() const { return transposes() ? key_stages - 1 : 0; }

  [[nodiscard]] constexpr int threads() const { return (slabs + 1) * kWarpgroupThreads; }

  [[nodiscard]] constexpr int producer_registers() const { return slabs == 2 ? 40 : 32; }

  /// An equal share of what the block is given at launch and the producer does not keep.
  [[nodiscard]] constexpr int consumer_registers() const {
    const int at_launch = 64 * 1024 / threads() / 8 * 8;
    return (at_launch * (slabs + 1) - producer_registers()) / slabs / 8 * 8;
  }

  /// The registers that hold matrices. Without overlap, probabilities take the scores' place.
  [[nodiscard]] constexpr int tile_registers() const {
    return key_rows / 2 + (overlap ? key_rows / 4 : 0) + value_dim / 2 +
           (queries_in_registers ? head_dim / 4 : 0);
  }

  /// A block that is not full is cut to `key_rows` less a multiple of this.
  [[nodiscard]] constexpr int width_step() const { return overlap || in_bytes() ? key_rows : 32; }

  [[nodiscard]] constexpr int shared_bytes(int words) const {
    constexpr int kBookkeeping = 1024;  // Barriers and assignments, in the tiles' alignment.
    const int value_bytes =
        in_bytes() ? tile_bytes(product_columns(), key_rows / 2) : tile_bytes(key_rows, value_dim);
    return query_stages * slabs * tile_bytes(kSlabRows, query_units()) +
           key_stages * (tile_bytes(key_rows, key_units()) + value_bytes) + 16 * scaled_threads() +
           raw_stages() * tile_bytes(key_rows, value_units()) +
           bias_stages * slabs * tile_bytes(kSlabRows, key_rows) +
           slabs * kWarpgroupThreads * 4 * words + (key_stages > 3 ? 2 : 1) * kBookkeeping;
  }

  /// Registers that a thread passes through shared memory at once on their way out. Four make
  /// 16-byte stores, where the tiles leave room for them.
  [[nodiscard]] constexpr int store_words() const {
    return shared_bytes(4) <= kSharedBytes ? 4 : 2;
  }
};

}  // namespace onepass::cuda
