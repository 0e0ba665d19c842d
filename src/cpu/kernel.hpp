// What the forward pass needs from its kernel, which is compiled once for each instruction set.
#pragma once

#include <cstddef>
#include <optional>
#include <span>

#include "core/call.hpp"
#include "cpu/partials.hpp"

namespace onepass::cpu {

constexpr int kSlabRows = 64;   ///< Query rows, over all heads, that are multiplied together.
constexpr int kBlockKeys = 64;  ///< The most keys that they are multiplied by at once.
constexpr int kMaxSlabs = 8;    ///< Slabs that share each widened block of K and V.
/// So few rows of one KV head do too little arithmetic to hide the reading of its keys.
constexpr int kMemoryBoundRows = 8;
/// With so few keys a row costs little more than moving it, so it is moved as little as can be.
constexpr int kFewKeys = 8;

/// Room for one thread's tile. Its contents mean nothing between tiles.
struct alignas(64) Scratch {
  std::byte bytes[6 << 20];
};

/// Query rows of one KV head, and a run of keys for them to attend to.
struct Tile {
  std::span<const QueryRow> rows;  ///< Padding rows come last.
  int slab_rows = kSlabRows;       ///< Each run of this many is a slab.
  bool is_decoding = false;        ///< Its sequences have at most `kMemoryBoundRows` rows.
  Span source;                     ///< Where the keys lie.
  int kv_head = 0;
  Range keys;
  /// Which partial result of each row this is. If none, the rows are finished and written.
  std::optional<int> piece;
};

using ForwardKernel = void(const Call& call, const Tile& tile, const Partials& partials,
                           Scratch& scratch);

}  // namespace onepass::cpu
