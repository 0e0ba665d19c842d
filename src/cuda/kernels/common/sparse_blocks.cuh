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

  /// Calls `body(note)` for each block, last to first.
  template <typename Body>
  void for_each(Body body) const {
    int word = ceil_div(tiles_.end, 32);
    unsigned left = 0;
#pragma unroll 1
    for (int index = count() - 1; index >= 0; --index) {
      auto note = BlockNote::of(0, Coverage::kHidden, Coverage::kHidden);
      if (blocks_ > 0) {
        while (left == 0 && word > 0) left = visited_in(--word);
        const int tile = 32 * word + highest_bit(left | 1);
        if (index % kTileBlocks == 0) left &= ~(1U << tile % 32);
        note = BlockNote::of(tile * kTileBlocks + index % kTileBlocks, row(0)[tile], row(1)[tile]);
      }
      body(note);
    }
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
    const int keys = item.keys.end - first_key_of<kConfig>(item, 0);
    return RunOfBlocks{ceil_div<unsigned>(greater(keys, 1), kConfig.key_rows)};
  }
}

}  // namespace onepass::cuda
