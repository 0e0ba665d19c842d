// Mask patterns on the CPU: making their tiles, and looking inside a partial one.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "core/call.hpp"
#include "cpu/team.hpp"

namespace onepass::cpu {

/// Some keys of a block. Bit `i` stands for its key `i`.
using KeySet = std::uint64_t;
static_assert(kBlockKeys == 64 && kTileKeys % kBlockKeys == 0);

/// Those of `keys` that lie in the block from `first_key`.
constexpr KeySet key_set(Range keys, int first_key) {
  return keys.bits_from(first_key) | KeySet{keys.bits_from(first_key + 32)} << 32;
}

/// Which of `candidates` one query sees. `first.key` starts their block, at a multiple of 32.
[[nodiscard]] KeySet keys_seen(const PatternView& pattern, Place first, KeySet candidates);

void make_mask_tiles(const Call& call, const Team& team);

/// Makes the tiles of a call whose caller brought none. It refuses user functions.
class OwnTiles {
 public:
  OwnTiles(const Call& given, const Team& team);

  /// The call, with tiles if it needs them.
  [[nodiscard]] const Call& call() const { return tiled_ ? *tiled_ : given_; }

 private:
  const Call& given_;
  std::optional<Call> tiled_;
  std::unique_ptr<TileWord[]> memory_;
};

}  // namespace onepass::cpu
