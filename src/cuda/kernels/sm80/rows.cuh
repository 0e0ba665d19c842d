// Moves rows between global memory and a block's tiles or registers, with no copy engine.
#pragma once

#include "cuda/kernels/common/gather.cuh"

namespace onepass::cuda {

/// Neighbouring rows of a dense tensor.
struct alignas(16) DenseRows {
  const char* first;
  int count;

  static DenseRows of(const CacheRows& source, const Span& span, int head, Range tokens) {
    return {source.bytes.row<char>(span.batch, span.first_row + tokens.begin, head),
            tokens.end - tokens.begin};
  }
};

/// One thread's part in a copy of rows to a tile, among `kThreads`. Make it ahead of the barrier
/// that frees the tile, so that the copy starts at once.
template <int kThreads>
class DenseCopy {
 public:
  /// Of the rows from the `first`th on.
  DenseCopy(const CacheRows& source, DenseRows rows, int first = 0)
      : source_(source),
        from_(rows.first + (first + row()) * source.bytes.token_stride + 16 * chunk()),
        rows_(rows.count - first - row()) {}

  /// Rows past the last, and bytes past a row's end, become zeros and are not read.
  template <int kRows, int kColumns>
  void start(SharedTile<kRows, kColumns>& tile) const {
    using Tile = SharedTile<kRows, kColumns>;
    constexpr int kPassRows = kThreads / 8;
    constexpr int kLastPanel = Tile::kPanels - 1;
    static_assert(kRows % kPassRows == 0);
    const unsigned to = shared_address(&tile.chunk_at(row(), chunk()));
    const bool in_last_panel = kLastPanel * kPanelRowBytes + 16 * chunk() < source_.row_bytes;
    const char* from = from_;
    unrolled<kRows / kPassRows>([&](int pass) {
      unrolled<Tile::kPanels>([&](int panel) {
        copy_async<16>(to + panel * Tile::kPanelBytes + pass * kPassRows * kPanelRowBytes,
                       from + panel * kPanelRowBytes,
                       pass * kPassRows < rows_ && (panel < kLastPanel || in_last_panel));
      });
      from += kPassRows * source_.bytes.token_stride;
    });
  }

 private:
  static int row() { return thread_index() % kThreads / 8; }
  static int chunk() { return thread_index() % 8; }

  const CacheRows& source_;
  const char* from_;
  int rows_;
};

/// The same for rows that lie anywhere. Each warp takes `kRows`, whose addresses its lanes hold.
template <int kRows>
struct GatheredCopy {
  const CacheRows& source;
  const char* own_row;

  static int first_row() { return thread_index() / kWarpThreads * kRows; }

  template <typename Tile>
  void start(Tile& tile) const {
    gather_rows<true, kRows>(tile, first_row(), own_row, 0, source);
  }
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
