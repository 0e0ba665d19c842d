// Moves rows between global memory and a block's tiles or registers, with no copy engine.
#pragma once

#include "cuda/kernels/common/gather.cuh"

namespace onepass::cuda {

/// One thread's part in copying rows of a dense tensor to a tile, among `kThreads`. Making it takes
/// far longer than using it, so make it ahead of the barrier that frees the tile.
template <int kThreads>
class RowLoader {
 public:
  RowLoader() = default;

  RowLoader(const CacheRows& source, const Span& span, int head, Range tokens)
      : from_(source.bytes.row<char>(span.batch, span.first_row + tokens.begin + row(), head) +
              16 * chunk()),
        rows_(tokens.end - tokens.begin - row()) {}

  /// Starts the copy of the tokens from the `first`th on. Rows past the last, and bytes past a
  /// row's end, become zeros and are not read.
  template <int kRows, int kColumns>
  void load(SharedTile<kRows, kColumns>& tile, const CacheRows& source, int first = 0) const {
    using Tile = SharedTile<kRows, kColumns>;
    constexpr int kPassRows = kThreads / 8;
    constexpr int kLastPanel = Tile::kPanels - 1;
    static_assert(kRows % kPassRows == 0);
    const unsigned to = shared_address(&tile.chunk_at(row(), chunk()));
    const bool in_last_panel = kLastPanel * kPanelRowBytes + 16 * chunk() < source.row_bytes;
    const char* from = from_ + first * source.bytes.token_stride;
    unrolled<kRows / kPassRows>([&](int pass) {
      unrolled<Tile::kPanels>([&](int panel) {
        copy_async<16>(to + panel * Tile::kPanelBytes + pass * kPassRows * kPanelRowBytes,
                       from + panel * kPanelRowBytes,
                       pass * kPassRows < rows_ - first && (panel < kLastPanel || in_last_panel));
      });
      from += kPassRows * source.bytes.token_stride;
    });
  }

 private:
  static int row() { return thread_index() % kThreads / 8; }
  static int chunk() { return thread_index() % 8; }

  const char* from_ = nullptr;
  int rows_ = 0;
};

/// Regroups accumulator columns for wide stores, as Hopper's `QuadExchange` does. It takes shuffles
/// instead of shared memory, of which the smaller cards have none to spare.
struct QuadShuffle {
  static constexpr int kWords = 4;

  static Words<4> transpose(Words<4> words) {
    unrolled<4>([&](int index) {
      const int distance = 1 + index / 2;
      unsigned& low = words.word[index % 2 * (2 / distance)];
      unsigned& high = words.word[index % 2 * (2 / distance) + distance];
      const bool is_upper = (lane_index() & distance) != 0;
      const auto others = __builtin_bit_cast(
          unsigned, from_lane_xor(__builtin_bit_cast(float, is_upper ? low : high), distance));
      low = is_upper ? others : low;
      high = is_upper ? high : others;
    });
    return words;
  }
};

}  // namespace onepass::cuda
