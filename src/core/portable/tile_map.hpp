// The one description that every sparse mask becomes: two bits for each tile of 64 queries by 128
// keys, which say whether it is hidden, partial or full.
//
// It knows nothing of causal masks, windows or the ends of sequences, which `Visibility` adds.
// Whatever its memory holds, no reader leaves its tensors.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/mask_rules.hpp"

namespace onepass {

constexpr int kTileQueries = 64;
constexpr int kTileKeys = 128;
/// A band is the rows of tiles that make one work item of the forward pass.
constexpr int kBandRows = 2;
constexpr int kBandQueries = kBandRows * kTileQueries;

/// The tiles of a row that hold `keys`.
constexpr Range tiles_of(Range keys) {
  return keys.empty() ? Range{} : Range{keys.begin / kTileKeys, ceil_div(keys.end, kTileKeys)};
}

constexpr int set_bits(unsigned word) {
  word -= word >> 1 & 0x55555555U;
  word = (word & 0x33333333U) + (word >> 2 & 0x33333333U);
  return static_cast<int>(((word + (word >> 4)) & 0x0f0f0f0fU) * 0x01010101U >> 24);
}

/// 32 neighbouring tiles of a row.
struct alignas(8) TileWord {
  unsigned visited;  ///< Those that are not hidden.
  unsigned full;

  [[nodiscard]] constexpr Coverage operator[](int bit) const {
    return coverage_of((visited >> bit & 1) != 0, (full >> bit & 1) != 0);
  }
};

struct TileRow {
  TileWord* words;

  [[nodiscard]] constexpr Coverage operator[](unsigned tile) const {
    return words[tile / 32][static_cast<int>(tile % 32)];
  }

  [[nodiscard]] constexpr bool any_visited(Range tiles) const {
    for (int tile = tiles.begin; tile < tiles.end; tile = (tile | 31) + 1) {
      if ((words[tile >> 5].visited & tiles.bits_from(tile & ~31)) != 0) return true;
    }
    return false;
  }

  [[nodiscard]] constexpr int count_visited(Range tiles) const {
    int count = 0;
    for (int tile = tiles.begin; tile < tiles.end; tile = (tile | 31) + 1) {
      count += set_bits(words[tile >> 5].visited & tiles.bits_from(tile & ~31));
    }
    return count;
  }
};

/// The tiles of one sequence and head.
class TileSheet {
 public:
  /// What comes before each band's rows.
  struct BandHeader {
    int cost;     ///< Its visited tiles.
    int in_turn;  ///< The band that is this many places from the cheapest.
  };

  static constexpr Offset words_in_band(int row_words) { return 1 + Offset{kBandRows} * row_words; }

  constexpr TileSheet(TileWord* words, int row_words) : words_(words), row_words_(row_words) {}

  [[nodiscard]] BandHeader& header(int band) const {
    return *reinterpret_cast<BandHeader*>(words_ + band * words_in_band(row_words_));
  }

  [[nodiscard]] constexpr TileRow row(unsigned row) const {
    return {words_ + row / kBandRows * words_in_band(row_words_) + 1 +
            Offset{row % kBandRows} * row_words_};
  }

 private:
  TileWord* words_;
  int row_words_;
};

struct TileMap {
  TileWord* words = nullptr;
  Divisor head_group = 1;  ///< Query heads for each plane.
  int planes = 0;
  int plane_bands = 0;
  /// From one sequence's first band to the next one's: 0 if they share their tiles. Packed
  /// sequences are further apart by the bands before their first row.
  int sequence_bands = 0;
  int row_words = 0;

  constexpr explicit operator bool() const { return words != nullptr; }

  /// `sequence` is no padding segment.
  [[nodiscard]] constexpr TileSheet sheet(const Sequence& sequence, int head) const {
    const Offset band = Offset{head_group.quotient(head)} * plane_bands +
                        Offset{sequence.index} * sequence_bands +
                        sequence.queries.first_row / kBandQueries;
    return {words + band * TileSheet::words_in_band(row_words), row_words};
  }

  [[nodiscard]] constexpr TileRow row_at(const Sequence& sequence, int head, unsigned query) const {
    return sheet(sequence, head).row(query / kTileQueries);
  }
};

}  // namespace onepass
