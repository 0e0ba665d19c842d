// Cuts a problem into work items, and numbers them in the order in which they should start.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/range.hpp"
#include "core/portable/visibility.hpp"

namespace onepass {

/// A tile of query rows, and the keys that it must visit.
struct WorkItem {
  Sequence sequence;
  int first_head = 0;  ///< The first of `TileShape::heads` query heads.
  int kv_head = 0;
  Range queries;  ///< Tokens of the sequence. Those past its length are padding.
  Range keys;     ///< Empty if no row sees a key. The rows must still be written.
  int part = -1;  ///< Of the rows' keys, if they are split.
};

/// A tile is a stack of slabs, each worked on by one group of threads.
struct TileShape {
  Divisor heads = 1;  ///< Query heads, of one KV head, that share the tile. It divides the group.
  Divisor slab_tokens = 0;
  Divisor slabs = 1;
};

/// Items form a grid of tiles by columns, where a column is one sequence's `TileShape::heads`
/// heads. Under a causal mask later tiles cost more, so they start first and cheap ones fill the
/// tail. Doing that over all columns at once would push K and V out of the cache, so columns go in
/// sections, each finished before the next.
///
/// A run is one such grid. A dense batch is a single run. A packed batch has one for each segment,
/// so finding an item takes only a running sum of `items_in`.
///
/// Where the tiles are too few to fill a GPU, a run has one grid for each part of its keys.
struct Planner {
  Batch batch;
  Visibility visibility;
  TileShape tile;
  int section_items = 1;  ///< A section is the fewest columns that hold this many items.
  int min_tokens = 0;     ///< Packed segments with fewer query rows are left to another kernel.
  int parts = 1;
  int min_split_keys = 0;  ///< A sequence with fewer stays whole, and its other items are empty.

  [[nodiscard]] constexpr bool splits(const Sequence& sequence) const {
    return parts > 1 && sequence.keys.length >= min_split_keys &&
           sequence.queries.capacity >= min_tokens;
  }

  [[nodiscard]] constexpr int runs() const { return batch.queries.starts ? batch.segments() : 1; }

  [[nodiscard]] constexpr int items_in(int run) const {
    const int rows = batch.queries.starts ? batch.query_span(run).capacity : batch.queries.tokens;
    return rows < min_tokens ? 0
                             : tile.slabs.pieces(tile.slab_tokens.pieces(rows)) * columns() * parts;
  }

  /// A bound on the items of all runs that reads no length. It is exact for a dense batch.
  [[nodiscard]] constexpr int most_items() const {
    if (!batch.queries.starts) return items_in(0);
    const Offset tiles = batch.queries.tokens / (tile.slabs * tile.slab_tokens) + batch.segments();
    return static_cast<int>(lesser<Offset>(tiles, batch.queries.tokens) * columns() * parts);
  }

  /// Requires `0 <= index < items_in(run)`.
  [[nodiscard]] constexpr WorkItem item(int run, int index) const {
    WorkItem item;
    const bool packed = static_cast<bool>(batch.queries.starts);
    if (packed) item.sequence = batch[run];
    const int slabs =
        tile.slab_tokens.pieces(packed ? item.sequence.queries.capacity : batch.queries.tokens);
    const int tiles = tile.slabs.pieces(slabs);
    const int part = parts > 1 ? index / (tiles * columns()) : 0;
    index -= part * tiles * columns();
    const Cell cell = tiles > 1 ? locate(index, tiles) : Cell{.tile = 0, .column = index};

    item.first_head = cell.column * tile.heads;
    if (!packed) {
      item.sequence = batch[batch.heads.quotient(item.first_head)];
      item.first_head = batch.heads.remainder(item.first_head);
    }
    item.kv_head = batch.group.quotient(item.first_head);
    // Tiles are counted back from the last slab, so the one that is not full is the cheapest.
    const int end_slab = slabs - (tiles - 1 - cell.tile) * tile.slabs;
    item.queries = {.begin = greater(end_slab - tile.slabs, 0) * tile.slab_tokens,
                    .end = lesser(end_slab * tile.slab_tokens, item.sequence.queries.capacity)};
    if (splits(item.sequence)) {
      item.part = part;
    } else if (part > 0) {
      item.queries = {};
    }
    item.keys = visibility.reach(item.sequence, item.queries).any;
    return item;
  }

  /// The keys of a split item's own part. They are whole blocks from `first_key` on, so that only
  /// `Visibility` needs a mask. A part without any gets a block that no row sees.
  [[nodiscard]] constexpr Range keys_of_part(const WorkItem& item, int first_key,
                                             int block_keys) const {
    const int blocks = ceil_div(greater(item.keys.end - first_key, 0), block_keys);
    const auto start_of = [&](int part) { return first_key + blocks * part / parts * block_keys; };
    const Range own{start_of(item.part), start_of(item.part + 1)};
    if (own.empty()) return {start_of(parts), start_of(parts)};
    return {greater(own.begin, item.keys.begin), lesser(own.end, item.keys.end)};
  }

  /// The tokens of one slab of `item`. It is empty if the item has fewer slabs.
  [[nodiscard]] constexpr Range slab_of(const WorkItem& item, int slab) const {
    const int begin = item.queries.begin + slab * tile.slab_tokens;
    return {.begin = begin, .end = lesser(begin + tile.slab_tokens, item.queries.end)};
  }

 private:
  struct Cell {
    int tile;
    int column;
  };

  [[nodiscard]] constexpr int columns_per_sequence() const {
    return tile.heads.quotient(batch.heads);
  }

  [[nodiscard]] constexpr int columns() const {
    return batch.queries.starts ? columns_per_sequence() : columns_per_sequence() * batch.size;
  }

  /// Counts from the last item, so that the last section, which balances the tail, is a full one.
  [[nodiscard]] constexpr Cell locate(int index, unsigned tiles) const {
    const unsigned all = columns();
    const unsigned width = lesser(ceil_div<unsigned>(section_items, tiles), all);
    const unsigned from_end = tiles * all - 1 - index;
    const unsigned columns_after = from_end / (width * tiles) * width;
    const unsigned place = from_end - columns_after * tiles;
    const unsigned section_width = lesser(width, all - columns_after);
    return {.tile = static_cast<int>(place / section_width),
            .column = static_cast<int>(all - 1 - columns_after - place % section_width)};
  }
};

}  // namespace onepass
