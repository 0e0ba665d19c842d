// Makes a pattern's `TileMap` in three steps, each of which must end before the next starts:
// `paint` packs boolean and listed patterns into bits, `classify` fills in the tiles, and `order`
// sorts the bands by cost.
//
// A `Team` is threads that call a step together. It has `rank()`, `size()` and `sync()`.
#pragma once

#include "core/portable/mask_rules.hpp"
#include "core/portable/tile_map.hpp"
#include "core/portable/visibility.hpp"

namespace onepass {

/// A pattern, and the memory that describes it.
struct Sparsity {
  PatternView pattern;
  TileMap tiles;

  [[nodiscard]] constexpr bool has_memory() const { return static_cast<bool>(tiles); }

  /// In int32.
  [[nodiscard]] constexpr Offset words() const { return map_words() + bit_words(); }

  /// `memory` has `words()` words, at a multiple of 16 bytes.
  void place_at(void* memory) {
    tiles.words = static_cast<TileWord*>(memory);
    pattern.bits.data = static_cast<char*>(memory) + map_words() * sizeof(int);
  }

 private:
  [[nodiscard]] constexpr Offset bit_words() const {
    const int* sizes = pattern.bits.sizes;
    return Offset{sizes[0]} * sizes[1] * sizes[2] * sizes[3];
  }

  [[nodiscard]] constexpr Offset map_words() const {
    return 2 * TileSheet::words_in_band(tiles.row_words) * tiles.planes * tiles.plane_bands;
  }
};

/// Works out one stretch of a row of `PatternView::bits`.
class BitPainter {
 public:
  static constexpr Offset stretches(const PatternView& pattern) {
    const int* sizes = pattern.bits.sizes;
    return Offset{sizes[0]} * sizes[1] * ceil_div(sizes[2], stretch_words(pattern)) * sizes[3];
  }

  /// Neighbouring numbers are neighbouring stretches of one row.
  BitPainter(const PatternView& pattern, Offset number) : pattern_(pattern) {
    const auto take = [&](int count) {
      const Offset rest = number / count;
      const auto index = static_cast<int>(number - rest * count);
      number = rest;
      return index;
    };
    const int* sizes = pattern.bits.sizes;
    word_ = take(ceil_div(sizes[2], stretch_words(pattern))) * stretch_words(pattern);
    row_ = take(sizes[3]);
    head_ = take(sizes[1]);
    batch_ = static_cast<int>(number);
  }

  void paint() const {
    if (pattern_.kind == PatternKind::kBoolean) {
      bits_at(word_) = packed();
      return;
    }
    const Range words{word_, lesser(word_ + stretch_words(pattern_), pattern_.bits.size(-2))};
    for (int word = words.begin; word < words.end; ++word) bits_at(word) = 0;
    add_listed(0, pattern_.run_keys, words);
    add_listed(2, 1, words);
  }

 private:
  /// Each stretch reads its row's whole lists, so those take few.
  static constexpr int stretch_words(const PatternView& pattern) {
    return pattern.kind == PatternKind::kBoolean ? 1 : 256;
  }

  [[nodiscard]] unsigned& bits_at(int word) const {
    return pattern_.bits.at<unsigned>(batch_, head_, word, row_);
  }

  [[nodiscard]] unsigned packed() const {
    using Eight = unsigned long long __attribute__((may_alias));
    const Table& keep = pattern_.tables[0];
    const auto entry = [&](int bit) -> const char& {
      return keep.at<char>(batch_, head_, row_, 32 * word_ + bit);
    };
    unsigned bits = 0;
    if (keep.byte_strides[3] != 1 || 32 * word_ + 32 > keep.size(-1) ||
        reinterpret_cast<Offset>(&entry(0)) % sizeof(Eight) != 0) {
      for (int bit = 0; bit < 32; ++bit) bits |= (entry(bit) != 0 ? 1U : 0U) << bit;
      return bits;
    }
    for (int part = 0; part < 4; ++part) {
      constexpr Eight kLowBits = 0x7f7f7f7f7f7f7f7fULL;
      const Eight bytes = reinterpret_cast<const Eight*>(&entry(0))[part];
      const Eight top_bits = (bytes | ((bytes & kLowBits) + kLowBits)) & ~kLowBits;
      // The product gathers the bytes' top bits in its last byte.
      bits |= static_cast<unsigned>(top_bits * 0x0002040810204081ULL >> 56) << 8 * part;
    }
    return bits;
  }

  /// Each entry of the lists in `tables[first]` and the next sets `run` bits.
  void add_listed(int first, int run, Range words) const {
    const Table& indices = pattern_.tables[first + 1];
    if (!indices) return;
    const auto count =
        lesser<Offset>(pattern_.tables[first].integer(batch_, head_, row_), indices.size(-1));
    for (int entry = 0; entry < count; ++entry) {
      const Offset index = indices.integer(batch_, head_, row_, entry);
      if (index < 0 || index >= kMaxTokens) continue;
      const Range listed{static_cast<int>(index), static_cast<int>(index) + run};
      const int end = lesser(ceil_div(listed.end, 32), words.end);
      for (int word = greater(listed.begin / 32, words.begin); word < end; ++word) {
        bits_at(word) |= listed.bits_from(32 * word);
      }
    }
  }

  const PatternView& pattern_;
  int batch_ = 0;
  int head_ = 0;
  int row_ = 0;
  int word_ = 0;  ///< The first.
};

/// The last two steps, for one sheet.
class SheetBuilder {
 public:
  /// A piece is one word of each of these many rows, which look up the same keys.
  static constexpr int kPieceRows = 8;
  /// A tile's keys are asked about in parts, so that a GPU has threads enough.
  static constexpr int kTileParts = 4;
  static constexpr int kPieceParts = kPieceRows * 32 * kTileParts;

  struct Scratch {
    Coverage parts[32 * kTileParts][kPieceRows];
  };

  static constexpr int sheets(const Batch& batch, const TileMap& tiles) {
    return tiles.planes * (tiles.sequence_bands > 0 ? batch.size : lesser(batch.size, 1));
  }

  SheetBuilder(const Batch& batch, const Visibility& visibility, const TileMap& tiles, int sheet)
      : visibility_(visibility),
        sequence_(batch[sheet / tiles.planes]),
        head_(sheet % tiles.planes * tiles.head_group),
        sheet_(tiles.sheet(sequence_, head_)),
        bands_(ceil_div(sequence_.queries.capacity, kBandQueries)),
        queries_(tiles.sequence_bands > 0 ? sequence_.queries.length : batch.queries.tokens),
        keys_(tiles.sequence_bands > 0 ? sequence_.keys.length : batch.keys.tokens),
        words_(ceil_div(keys_, 32 * kTileKeys)) {}

  [[nodiscard]] Offset pieces() const {
    return Offset{ceil_div(bands_ * kBandRows, kPieceRows)} * words_;
  }

  template <typename Rule, typename Team>
  void classify(Offset piece, const Rule& rule, Scratch& scratch, const Team& team) const {
    const auto word = static_cast<int>(piece % words_);
    const int first_row = static_cast<int>(piece / words_) * kPieceRows;
    for (int index = team.rank(); index < kPieceParts; index += team.size()) {
      const int row = index % kPieceRows;
      const int part = index / kPieceRows;
      const Patch patch = patch_at(first_row + row, 32 * kTileParts * word + part);
      scratch.parts[part][row] =
          patch.query_count > 0 && patch.key_count > 0 ? rule.coverage(patch) : Coverage::kHidden;
    }
    team.sync();
    const int rows = lesser(bands_ * kBandRows - first_row, int{kPieceRows});
    for (int row = team.rank(); row < rows; row += team.size()) {
      TileWord bits{.visited = 0, .full = ~0U};
      // Parts past the last key do not keep a tile from being full.
      const int parts =
          lesser(ceil_div(keys_, kPartKeys) - 32 * kTileParts * word, 32 * kTileParts);
      for (int part = 0; part < parts; ++part) {
        const unsigned tile = 1U << part / kTileParts;
        bits.visited |= scratch.parts[part][row] != Coverage::kHidden ? tile : 0U;
        bits.full &= scratch.parts[part][row] != Coverage::kFull ? ~tile : ~0U;
      }
      bits.full &= bits.visited;
      sheet_.row(first_row + row).words[word] = bits;
    }
    team.sync();
  }

  template <typename Team>
  void order(const Team& team) const {
    for (int band = team.rank(); band < bands_; band += team.size()) {
      sheet_.header(band).cost = cost_of(band);
    }
    team.sync();
    for (int band = team.rank(); band < bands_; band += team.size()) {
      const int cost = sheet_.header(band).cost;
      int cheaper = 0;
      for (int other = 0; other < bands_; ++other) {
        cheaper += sheet_.header(other).cost < cost + (other < band ? 1 : 0) ? 1 : 0;
      }
      sheet_.header(cheaper).in_turn = band;
    }
  }

 private:
  static constexpr int kPartKeys = kTileKeys / kTileParts;

  [[nodiscard]] Patch patch_at(int row, int part) const {
    const int query = row * kTileQueries;
    const int key = part * kPartKeys;
    return {.first = {sequence_.index, head_, query, key, visibility_.position(sequence_, query)},
            .query_count = lesser(queries_ - query, int{kTileQueries}),
            .key_count = lesser(keys_ - key, int{kPartKeys})};
  }

  /// Only the order depends on the causal mask and the window, so other layers may differ in them.
  [[nodiscard]] int cost_of(int band) const {
    const Range queries{band * kBandQueries, (band + 1) * kBandQueries};
    const Range tiles = tiles_of(visibility_.reach(sequence_, queries).any);
    int cost = 0;
    for (int row = 0; row < kBandRows; ++row) {
      cost += sheet_.row(band * kBandRows + row).count_visited(tiles);
    }
    return cost;
  }

  const Visibility& visibility_;
  Sequence sequence_;
  int head_;
  TileSheet sheet_;
  int bands_;
  int queries_;
  int keys_;
  int words_;
};

}  // namespace onepass
