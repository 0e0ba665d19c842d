// Copies rows of a cache to shared memory, wherever their pages lie.
#pragma once

#include "core/portable/batch.hpp"
#include "cuda/kernels/common/shared_tile.cuh"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

/// Starts a copy of `kBytes`, or writes zeros and reads nothing unless `enabled`.
template <int kBytes>
void copy_async(unsigned to, const void* from, bool enabled) {
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.cg.shared.global [%0], [%1], 16, p; }" ::
            "r"(to),
        "l"(from), "r"(static_cast<int>(enabled))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred p; setp.eq.b32 p, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, p; }" ::
            "r"(to),
        "l"(from), "r"(static_cast<int>(enabled)), "n"(kBytes)
        : "memory");
  }
}

/// Waits for the copies that this thread has started.
inline void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

/// Where one key lies. The page number is left as it was loaded until it is needed, so that the
/// warp does not wait for it.
class KeyPlace {
 public:
  KeyPlace() = default;

  /// A key outside `keys` is absent, and its entry of the page table is not read.
  KeyPlace(const Pages& pages, const Span& span, Range keys, int key) {
    if (!keys.contains(key)) return;
    entry_ = span.batch;
    token_ = span.first_row + key;
    if (!pages) return;
    entry_ = pages.row(span.batch).low_word(pages.size.quotient(token_));
    token_ = pages.size.remainder(token_);
  }

  /// A select of registers. An indexed read would move the array that `other` is in to memory.
  void take_if(bool chosen, const KeyPlace& other) {
    entry_ = select(chosen, other.entry_, entry_);
    token_ = select(chosen, other.token_, token_);
  }

  [[nodiscard]] bool is_present() const { return token_ >= 0; }

  [[nodiscard]] Slot slot(const Pages& pages) const {
    return {.entry = pages ? clamped(entry_, 0, pages.count - 1) : entry_, .token = token_};
  }

  /// Null if the key is absent.
  template <typename Element>
  [[nodiscard]] const Element* row_in(const Pages& pages, const HeadsView& view, int head) const {
    if (!is_present()) return nullptr;
    return view.row<const Element>(slot(pages).entry, token_, head);
  }

 private:
  int entry_ = 0;
  int token_ = -1;
};

/// For a cache with odd strides or sizes: the word at `first_byte` of a row.
inline unsigned load_word_by_bytes(const char* row, int first_byte, const CacheRows& cache) {
  unsigned word = 0;
  unrolled<4>([&](int byte) {
    const int offset = first_byte + byte;
    if (row == nullptr || offset >= cache.row_bytes) return;
    const char value = row[(offset >> cache.element_shift) * cache.bytes.dim_stride +
                           (offset & cache.element_shift)];
    word |= unsigned{static_cast<unsigned char>(value)} << 8 * byte;
  });
  return word;
}

/// The warp copies `kRows` rows of any layout.
template <int kRows, int kTileRows, int kColumns>
void gather_bytes(SharedTile<kTileRows, kColumns>& tile, int first_row, const char* own_row,
                  int first_lane, const CacheRows& cache) {
#pragma unroll 1
  for (int row = 0; row < kRows; ++row) {
    const char* from = from_lane(own_row, first_lane + row);
#pragma unroll 1
    for (int word = lane_index(); word < kColumns / 2; word += kWarpThreads) {
      tile.chunk_at(first_row + row, word / 4).word[word % 4] =
          load_word_by_bytes(from, 4 * word, cache);
    }
  }
}

/// The same for rows of aligned pieces of `kBytes`. With small pages a loading warp is bound by
/// these instructions, so all that can be is a constant offset.
template <int kBytes, int kRows, int kTileRows, int kColumns>
void gather_pieces(SharedTile<kTileRows, kColumns>& tile, int first_row, const char* own_row,
                   int first_lane, int row_bytes) {
  using Tile = SharedTile<kTileRows, kColumns>;
  constexpr int kTileBytes = 2 * kColumns;
  constexpr int kSpan = kTileBytes > 64 || kRows < 8 ? kPanelRowBytes : 64;  // Of a row, at once.
  constexpr int kLanes = kSpan / kBytes;
  const int lanes_row = lane_index() / kLanes;
  const int lanes_byte = lane_index() % kLanes * kBytes;
  const unsigned to =
      shared_address(&tile.chunk_at(first_row + lanes_row, lanes_byte / 16)) + lanes_byte % 16;
  // An absent row is marked by its sign, which one instruction tests.
  const Offset own = own_row == nullptr ? -kPanelRowBytes : reinterpret_cast<Offset>(own_row);
#pragma unroll kColumns <= 256 ? kPageGroupRows : 1
  for (int row = 0; row < kRows; row += kWarpThreads / kLanes) {
    const char* from = from_lane(reinterpret_cast<const char*>(own), first_lane + lanes_row + row);
    const bool is_present = static_cast<int>(reinterpret_cast<Offset>(from) >> 32) >= 0;
    unrolled<Tile::kPanels>([&](int panel) {
      const int byte = panel * kPanelRowBytes + lanes_byte;
      if (panel * kPanelRowBytes + kSpan > kTileBytes && byte >= kTileBytes) return;
      copy_async<kBytes>((to ^ row % 8 * 16) + row * kPanelRowBytes + panel * Tile::kPanelBytes,
                         from + lanes_byte + panel * kPanelRowBytes,
                         is_present && byte < row_bytes);
    });
  }
}

/// The warp copies `kRows` rows to `tile`, from `first_row` on, which is a multiple of `kRows`.
/// Their addresses are in the lanes from `first_lane` on. Absent rows, and bytes past a row's end,
/// become zeros.
template <bool kAligned, int kRows = kPageGroupRows, typename Tile>
void gather_rows(Tile& tile, int first_row, const char* own_row, int first_lane,
                 const CacheRows& cache) {
  if (kAligned || cache.is_in_words) {
    gather_pieces<kAligned ? 16 : 4, kRows>(tile, first_row, own_row, first_lane, cache.row_bytes);
  } else {
    gather_bytes<kRows>(tile, first_row, own_row, first_lane, cache);
  }
}

}  // namespace onepass::cuda
