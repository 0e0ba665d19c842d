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
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(from), "n"(kBytes),
                 "r"(enabled ? kBytes : 0)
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

/// For a cache with odd strides or sizes.
inline Words<4> load_chunk_by_bytes(const char* row, int first_byte, const CacheRows& cache) {
  unsigned long long halves[2] = {};
#pragma unroll 1
  for (int byte = lesser(15, cache.row_bytes - 1 - first_byte); row != nullptr && byte >= 0;
       --byte) {
    const int offset = first_byte + byte;
    const auto value =
        static_cast<unsigned char>(row[(offset >> cache.element_shift) * cache.bytes.dim_stride +
                                       (offset & cache.element_shift)]);
    halves[1] = halves[1] << 8 | halves[0] >> 56;
    halves[0] = halves[0] << 8 | value;
  }
  const auto word = [&](int i) { return static_cast<unsigned>(halves[i / 2] >> i % 2 * 32); };
  return {word(0), word(1), word(2), word(3)};
}

/// The warp copies `kRows` rows to `tile`, from `first_row` on. Their addresses are in the lanes
/// from `first_lane` on. Absent rows, and bytes past a row's end, become zeros.
template <bool kAligned, int kRows = kPageGroupRows, int kTileRows, int kColumns>
void gather_rows(SharedTile<kTileRows, kColumns>& tile, int first_row, const char* own_row,
                 int first_lane, const CacheRows& cache) {
  constexpr int kChunks = kColumns / 8;
  constexpr int kLanes = kChunks > 4 || kRows < 8 ? 8 : 4;  // On one row.
#pragma unroll kAligned&& kChunks <= 32 ? kPageGroupRows : 1
  for (int first = 0; first < kRows; first += kWarpThreads / kLanes) {
    const int row = first + lane_index() / kLanes;
    const char* from = from_lane(own_row, first_lane + row);
#pragma unroll kAligned ? kChunks : 1
    for (int step = 0; step < kChunks; step += kLanes) {
      const int chunk = step + lane_index() % kLanes;
      if (step + kLanes > kChunks && chunk >= kChunks) continue;
      Words<4>& to = tile.chunk_at(first_row + row, chunk);
      if constexpr (kAligned) {
        copy_async<16>(shared_address(&to), from + 16 * chunk,
                       from != nullptr && 16 * chunk < cache.row_bytes);
      } else {
        to = load_chunk_by_bytes(from, 16 * chunk, cache);
      }
    }
  }
}

}  // namespace onepass::cuda
