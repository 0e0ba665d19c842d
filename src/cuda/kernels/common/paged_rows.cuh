// One warp's copy of a run of keys from a cache, wherever their pages lie.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

inline void prefetch_map(const TensorMap& map) {
  if constexpr (kIsHopper) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// The rows go in groups of 16. Hopper's copy engine takes each group that lies in one page, or
/// that is wholly absent. Other groups are gathered row by row, which is slower: the loads in
/// flight are limited by the little that shared memory leaves of L1.
///
/// Constructing it starts the reads of the page table, so do that before waiting for a free tile.
template <int kRows, bool kAligned>
class PagedRows {
 public:
  struct Run {
    const Span& span;
    Range keys;  ///< Other keys are absent, and become zeros.
    int first_key;
    int rows = kRows;  ///< Later groups are left as they are.
  };

  /// `every_row` asks for each row's place even if no group is gathered.
  PagedRows(const Pages& pages, const Run& run, bool has_maps, bool every_row = false)
      : pages_(pages) {
    const int key = run.first_key + lane_index() * kPageGroupRows;
    const Range group{.begin = key, .end = key + kPageGroupRows};
    const bool wanted = lane_index() < kGroups && lane_index() * kPageGroupRows < run.rows;
    const bool in_one_page =
        !pages || pages.size.remainder(run.span.first_row + key) + kPageGroupRows <= pages.size;
    const bool absent = group.end <= run.keys.begin || key >= run.keys.end;
    is_box_ = kIsHopper && kAligned && has_maps && wanted &&
              (absent || (run.keys.contains(group) && in_one_page));
    if (is_box_) box_ = KeyPlace(pages, run.span, run.keys, key);

    gathered_groups_ = lanes_where(wanted && !is_box_);
    if (gathered_groups_ == 0 && !every_row) return;
    unrolled<kRounds>([&](int round) {
      const int row = lesser(round * kWarpThreads + lane_index(), kRows - 1);
      rows_[round] = KeyPlace(pages, run.span, run.keys, run.first_key + row);
    });
  }

  /// Starts the copy to `tile`, from `first_row` on. The caller then has `filled` wait for it.
  template <int kTileRows, int kColumns>
  void copy(SharedTile<kTileRows, kColumns>& tile, int first_row, Barrier& filled,
            const CacheSource& source, int head) const {
    if constexpr (kIsHopper && kAligned) {
      if (is_box_) copy_box(tile, first_row + lane_index() * kPageGroupRows, filled, source, head);
      sync_warp();
    }
    if (gathered_groups_ == 0) return;
#pragma unroll 1
    for (int group = 0; group < kGroups; ++group) {
      if ((gathered_groups_ >> group & 1) == 0) continue;
      KeyPlace place;
      unrolled<kRounds>([&](int round) { place.take_if(group / 2 == round, rows_[round]); });
      gather_rows<kColumns, kAligned>(tile, first_row + group * kPageGroupRows,
                                      place.row_in<char>(pages_, source.rows.bytes, head),
                                      group % 2 * kPageGroupRows, source.rows);
    }
    if constexpr (!kAligned) publish_to_async_units();
  }

  /// Starts the copy of one number for each row. Requires `every_row`.
  void copy_numbers(float* to, const HeadsView& view, int head) const {
    unrolled<kRounds>([&](int round) {
      const int row = round * kWarpThreads + lane_index();
      const float* from = rows_[round].template row_in<float>(pages_, view, head);
      if (row < kRows) copy_async<4>(shared_address(to + row), from, from != nullptr);
    });
  }

 private:
  static constexpr int kGroups = kRows / kPageGroupRows;
  static constexpr int kRounds = ceil_div(kRows, kWarpThreads);

  /// An absent group's box lies outside the tensor, for which the copy engine writes zeros.
  template <typename Tile>
  void copy_box(Tile& tile, int row, Barrier& filled, const CacheSource& source, int head) const {
    const Slot slot = box_.is_present() ? box_.slot(pages_) : Slot{.entry = -1};
    filled.expect(Tile::kPanels * kPageGroupRows * kPanelRowBytes);
    unrolled<Tile::kPanels>([&](int panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(shared_address(tile.chunks[panel][row])),
          "l"(&source.map), "r"(filled.address()), "r"(panel * kPanelColumns), "r"(slot.token),
          "r"(head), "r"(slot.entry)
          : "memory");
    });
  }

  const Pages& pages_;
  bool is_box_ = false;  ///< Of the group with this lane's number.
  KeyPlace box_;
  unsigned gathered_groups_ = 0;
  KeyPlace rows_[kRounds];
};

}  // namespace onepass::cuda
