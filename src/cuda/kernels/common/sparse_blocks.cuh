// The key blocks that a forward work item visits: a run of them, or those that a sparse mask shows.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

/// A block of keys, and how much of it each row of tiles in the band sees.
struct alignas(8) BlockNote {
  int block;
  int coverages;

  static BlockNote of(int block, Coverage upper, Coverage lower) {
    return {block, static_cast<int>(lower) << 2 | static_cast<int>(upper)};
  }

  [[nodiscard]] Coverage coverage_at(unsigned query) const {
    return static_cast<Coverage>(coverages >> query / kTileQueries % kBandRows * 2 & 3);
  }
};

struct BandCursor {
  int word = 0;
  unsigned left = 0;  ///< The word's tiles that are still to come.
};

/// One whole warp calls these functions. Blocks of `kKeys` are counted from key 0.
template <int kKeys>
class SparseBand {
 public:
  /// Moves `item`, which has one head and up to `kBandQueries` tokens, to the band whose turn it
  /// is. The planner starts with late tokens, so the costliest bands go first.
  SparseBand(WorkItem& item, const Visibility& visibility, const TileMap& map)
      : sheet_(map.sheet(item.sequence, item.first_head)) {
    const int tokens = item.sequence.queries.capacity;
    band_ = (item.queries.end - 1) / kBandQueries;
    // Segments of padding have no tiles.
    if (item.sequence.keys.length > 0) {
      band_ = clamped(sheet_.header(band_).in_turn, 0, (tokens - 1) / kBandQueries);
    }
    item.queries = {band_ * kBandQueries, lesser((band_ + 1) * kBandQueries, tokens)};
    item.keys = visibility.reach(item.sequence, item.queries).any;
    tiles_ = tiles_of(item.keys);

    int tiles = 0;
    for (int word = tiles_.begin / 32 + lane_index(); 32 * word < tiles_.end;
         word += kWarpThreads) {
      tiles += count_bits(visited_in(word));
    }
    blocks_ = sum_of_lanes(tiles) * kTileBlocks;
    if (blocks_ == 0) item.keys = {};
  }

  /// A band that sees nothing has one empty block, so that its rows are written too.
  [[nodiscard]] int count() const { return greater(blocks_, 1); }

  /// The next block, last to first, which has `later` blocks after it.
  [[nodiscard]] BlockNote next(BandCursor& at, int later) const {
    if (blocks_ == 0) return BlockNote::of(0, Coverage::kHidden, Coverage::kHidden);
    if (later == blocks_ - 1) at = {.word = ceil_div(tiles_.end, 32)};
    while (at.left == 0 && at.word > 0) at.left = visited_in(--at.word);
    const int tile = 32 * at.word + highest_bit(at.left | 1);
    if (later % kTileBlocks == 0) at.left &= ~(1U << tile % 32);
    return BlockNote::of(tile * kTileBlocks + later % kTileBlocks, row(0)[tile], row(1)[tile]);
  }

 private:
  static constexpr int kTileBlocks = kTileKeys / kKeys;
  static_assert(kTileKeys % kKeys == 0);

  [[nodiscard]] TileRow row(int index) const { return sheet_.row(band_ * kBandRows + index); }

  [[nodiscard]] unsigned visited_in(int word) const {
    return (row(0).words[word].visited | row(1).words[word].visited) & tiles_.bits_from(32 * word);
  }

  TileSheet sheet_;
  int band_;
  Range tiles_;
  int blocks_;
};

struct RunOfBlocks {
  unsigned blocks;

  [[nodiscard]] int count() const { return static_cast<int>(blocks); }
};

/// An item without keys has one empty block.
template <auto kConfig>
auto blocks_of(WorkItem& item, const ForwardParams& params) {
  if constexpr (kVariant.sparse) {
    return SparseBand<kConfig.key_rows>(item, params.planner.visibility,
                                        params.variant.sparsity.tiles);
  } else {
    if (kConfig.splits && item.part >= 0) {
      item.keys =
          params.planner.keys_of_part(item, first_key_of<kConfig>(item, 0), kConfig.key_rows);
    }
    const int keys = item.keys.end - first_key_of<kConfig>(item, 0);
    return RunOfBlocks{ceil_div<unsigned>(greater(keys, 1), kConfig.key_rows)};
  }
}

}  // namespace onepass::cuda
