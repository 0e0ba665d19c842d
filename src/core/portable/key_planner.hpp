// Cuts the backward pass into work items by blocks of keys, and fixes the order of its sums.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/range.hpp"
#include "core/portable/visibility.hpp"

namespace onepass {

constexpr int kItemKeys = 128;  ///< Unless a planner is given fewer.

/// A block of keys of one KV head, and the queries that it must visit.
struct KeyItem {
  Sequence sequence;
  int kv_head = 0;
  int part = 0;            ///< Which share of the KV head's query heads it takes.
  int first_head = 0;      ///< The first query head of that share.
  Range keys;              ///< Tokens of the sequence. Those past its length are padding.
  Range tiles;             ///< Tiles of queries, counted from the sequence's first query.
  bool is_rising = false;  ///< It takes its tiles from first to last.
};

/// One tile of queries of one head.
struct KeyStep {
  int head = 0;
  Range queries;
};

/// A term's place in a sum that several items add to.
struct TermPlace {
  int earlier_terms = 0;
  bool is_last = true;
};

/// How `KeyPlanner` numbers its items. A section is the fewest columns that hold so many items.
struct KeyOrder {
  int final_items = 0;    ///< In the last section, which balances the tail.
  int section_items = 0;  ///< In each section before it. With 0, those columns are rising.
};

/// Items form a grid of key blocks by columns, where a column is one part of one sequence's KV
/// head. As in `Planner`, a dense batch is one run of items, and a packed one has a run for each
/// segment. The terms of every sum are in the order of their items, so none waits for a later item.
///
/// An item should reach a tile about two steps after the item before it. Sooner, it has to wait.
/// Later, the tile and its sum have left the cache. There are two ways to that distance.
///
/// - A rising column starts with its last block. Each item sweeps its tiles from first to last,
/// once
///   for each head. A causal mask or a window then gives the distance by itself.
/// - A falling column starts with its first block, which under a causal mask is the longest. Each
///   item sweeps once, from last tile to first. All would reach a tile in the same step, so such
///   columns go in sections, block by block, which spaces out the starts of a column's items.
class KeyPlanner {
 public:
  /// `parts` divides the group, and `item_keys` is `kItemKeys` or half of it.
  constexpr KeyPlanner(const Batch& batch, const Visibility& visibility, int tile_queries,
                       int parts, KeyOrder order, int item_keys = kItemKeys)
      : batch_(batch),
        visibility_(visibility),
        order_(order),
        block_bits_(item_keys == kItemKeys ? 7 : 6),
        tile_queries_(tile_queries),
        parts_(parts),
        part_heads_(batch.group / parts),
        sequence_columns_(batch.kv_heads() * parts) {}

  [[nodiscard]] constexpr const Visibility& visibility() const { return visibility_; }
  [[nodiscard]] constexpr int item_keys() const { return 1 << block_bits_; }
  [[nodiscard]] constexpr int tile_queries() const { return tile_queries_; }
  [[nodiscard]] constexpr int parts() const { return parts_; }
  [[nodiscard]] constexpr int part_heads() const { return part_heads_; }

  /// Packed keys have two runs of padding, before the first sequence and after the last.
  [[nodiscard]] constexpr int runs() const { return is_packed() ? batch_.size + 2 : 1; }

  [[nodiscard]] constexpr int items_in(int run) const {
    return blocks_in(rows_of(run)) * columns();
  }

  /// A bound on the items of all runs that reads no length. It is exact for dense keys.
  [[nodiscard]] constexpr int most_items() const {
    if (!is_packed()) return items_in(0);
    const int tokens = batch_.keys.tokens;
    return lesser(block_of(tokens) + runs(), tokens) * columns();
  }

  /// Requires `0 <= index < items_in(run)`.
  [[nodiscard]] constexpr KeyItem item(int run, int index) const {
    const Range rows = rows_of(run);
    const Cell cell = locate(index, rows);
    const int column = sequence_columns_.remainder(cell.column);
    const int begin = cell.block * item_keys();

    KeyItem item;
    if (run < batch_.size) {
      item.sequence = batch_[run + sequence_columns_.quotient(cell.column)];
    } else {
      item.sequence.keys = {.first_row = rows.begin, .capacity = rows.size()};
    }
    item.kv_head = parts_.quotient(column);
    item.part = parts_.remainder(column);
    item.first_head = column * part_heads_;
    item.keys = {.begin = begin, .end = lesser(begin + item_keys(), item.sequence.keys.capacity)};
    item.tiles = tiles_seeing(item.sequence, item.keys).any;
    item.is_rising = cell.is_rising;
    return item;
  }

  [[nodiscard]] constexpr int steps_in(const KeyItem& item) const {
    return item.tiles.size() * part_heads_;
  }

  [[nodiscard]] constexpr int steps_in_sweep(const KeyItem& item) const {
    return item.is_rising ? item.tiles.size() : steps_in(item);
  }

  [[nodiscard]] constexpr KeyStep step(const KeyItem& item, int sweep, int index) const {
    const int tile = item.is_rising ? item.tiles.begin + index
                                    : item.tiles.end - 1 - part_heads_.quotient(index);
    const int begin = tile * tile_queries_;
    return {.head = item.first_head + (item.is_rising ? sweep : part_heads_.remainder(index)),
            .queries = {begin, lesser(begin + tile_queries_, item.sequence.queries.length)}};
  }

  /// `index` counts over all sweeps.
  [[nodiscard]] constexpr KeyStep step(const KeyItem& item, int index) const {
    const int sweep = static_cast<int>(static_cast<unsigned>(index) / steps_in_sweep(item));
    return step(item, sweep, index - sweep * steps_in_sweep(item));
  }

  /// The steps of a sweep in which any query sees any of `keys`, and those in which all see all.
  [[nodiscard]] constexpr Visibility::Reach steps_seeing(const KeyItem& item, Range keys) const {
    const auto steps = [&](Range tiles) -> Range {
      if (tiles.empty()) return {};
      if (item.is_rising) return {tiles.begin - item.tiles.begin, tiles.end - item.tiles.begin};
      return {(item.tiles.end - tiles.end) * part_heads_,
              (item.tiles.end - tiles.begin) * part_heads_};
    };
    const Visibility::Reach tiles = tiles_seeing(item.sequence, keys);
    return {.any = steps(tiles.any), .all = steps(tiles.all)};
  }

  /// The place of `item` in the sum for the dQ of one of its steps.
  [[nodiscard]] constexpr TermPlace place_in_queries(const KeyItem& item,
                                                     const KeyStep& step) const {
    return place_in_queries(item, step, [](Range blocks) { return blocks.end - blocks.begin; });
  }

  /// The same if only `terms_of(blocks)` of a range of key blocks take that step.
  template <typename Count>
  [[nodiscard]] constexpr TermPlace place_in_queries(const KeyItem& item, const KeyStep& step,
                                                     Count terms_of) const {
    const Range seen = visibility_.reach(item.sequence, step.queries).any;
    const int block = block_of(item.keys.begin);
    const int blocks_before = terms_of(Range{block_of(seen.begin), block});
    const int blocks_after = terms_of(Range{block + 1, block_of(seen.end - 1) + 1});
    return {.earlier_terms = item.is_rising ? blocks_after : blocks_before,
            .is_last = (item.is_rising ? blocks_before : blocks_after) == 0};
  }

  /// The place of a part in the sums for dK and dV.
  [[nodiscard]] constexpr TermPlace place_of_part(int part) const {
    return {.earlier_terms = part, .is_last = part == parts_ - 1};
  }

 private:
  struct Cell {
    int column;
    int block;
    bool is_rising;
  };

  [[nodiscard]] constexpr int block_of(int key) const { return key >> block_bits_; }
  [[nodiscard]] constexpr int blocks_in(Range rows) const {
    return block_of(rows.size() + item_keys() - 1);
  }

  [[nodiscard]] constexpr bool is_packed() const { return static_cast<bool>(batch_.keys.starts); }

  [[nodiscard]] constexpr int columns() const {
    return is_packed() ? int{sequence_columns_} : sequence_columns_ * batch_.size;
  }

  /// The run's rows in their batch entry.
  [[nodiscard]] constexpr Range rows_of(int run) const {
    const Sequences& keys = batch_.keys;
    if (!is_packed()) return {.end = keys.tokens};
    if (run == batch_.size) return {.end = keys.start(0)};
    if (run > batch_.size) return {keys.start(batch_.size), keys.tokens};
    return {keys.start(run), keys.start(run + 1)};
  }

  [[nodiscard]] constexpr Cell locate(unsigned index, Range rows) const {
    const unsigned blocks = blocks_in(rows);
    const unsigned all = columns();
    // The runs that follow balance the tail too, if only with items as short as the shortest here.
    const unsigned later_items = block_of(batch_.keys.tokens - rows.end) * all;
    int final_items = order_.final_items - static_cast<int>(2 * later_items / blocks);
    // Among many small runs, none has the columns to space out a section's items.
    const unsigned few_items = order_.final_items / 4;
    if (blocks * all < few_items && block_of(batch_.keys.tokens) * all > 2 * few_items)
      final_items = 0;
    const unsigned final_begin =
        all - lesser(ceil_div<unsigned>(greater(final_items, 0), blocks), all);

    unsigned begin = final_begin;  // The first column of the item's section.
    unsigned width = all - final_begin;
    const bool is_final = index >= final_begin * blocks;
    if (!is_final) {
      width = greater(ceil_div<unsigned>(order_.section_items, blocks), 1U);
      begin = index / blocks / width * width;
      width = lesser(width, final_begin - begin);
    }
    const unsigned place = index - begin * blocks;
    const bool is_rising = !is_final && order_.section_items == 0;
    // NOLINTNEXTLINE(clang-analyzer-core.DivideZero): the section holds the item, so has a width.
    return {.column = static_cast<int>(begin + place % width),
            .block = static_cast<int>(is_rising ? blocks - 1 - place : place / width),
            .is_rising = is_rising};
  }

  /// No query sees a key past the sequence's length, so none sees all of a range that holds one.
  [[nodiscard]] constexpr Visibility::Reach tiles_seeing(const Sequence& sequence,
                                                         Range keys) const {
    const int end = lesser(keys.end, sequence.keys.length);
    if (end <= keys.begin) return {};
    const Range first = visibility_.queries_of(sequence, keys.begin);
    const Range last = visibility_.queries_of(sequence, end - 1);
    if (last.end <= first.begin) return {};

    const Range any{tile_queries_.quotient(first.begin), tile_queries_.pieces(last.end)};
    if (end < keys.end) return {.any = any};
    const bool to_the_end = first.end == sequence.queries.length;
    return {.any = any,
            .all = {tile_queries_.pieces(last.begin),
                    to_the_end ? any.end : tile_queries_.quotient(first.end)}};
  }

  Batch batch_;
  Visibility visibility_;
  KeyOrder order_;
  int block_bits_;
  Divisor tile_queries_;
  Divisor parts_;
  Divisor part_heads_;
  Divisor sequence_columns_;
};

}  // namespace onepass
