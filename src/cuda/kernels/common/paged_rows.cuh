// One warp's copy of a run of keys from a cache, wherever their pages lie.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

inline void prefetch_map(const TensorMap& map) {
  if constexpr (kIsHopper) asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

/// Rows that are unlikely to be read again are the first to leave L2, so that they do not push
/// code, tables and partial results out.
enum class Reuse : unsigned char { kLikely, kUnlikely };

inline unsigned long long eviction_policy(Reuse reuse) {
  unsigned long long normal;

  asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  const unsigned long long first = evict_first_policy();
  return reuse == Reuse::kLikely ? normal : first;
}

template <typename Tile>
struct Destination {
  Tile& tile;
  const CacheSource& source;

  Destination(Tile& to, const CacheSource& from) : tile(to), source(from) {}
};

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
    const bool is_box = kIsHopper && kAligned && has_maps && wanted &&
                        (absent || (run.keys.contains(group) && in_one_page));
    boxes_ = lanes_where(is_box);
    if (is_box) box_ = KeyPlace(pages, run.span, run.keys, key);

    gathered_groups_ = lanes_where(wanted && !is_box);
    if (gathered_groups_ == 0 && !every_row) return;
    unrolled<kRounds>([&](int round) {
      if (round * kWarpThreads >= run.rows) return;
      const int row = lesser(round * kWarpThreads + lane_index(), kRows - 1);
      rows_[round] = KeyPlace(pages, run.span, run.keys, run.first_key + row);
    });
  }

  /// Starts the copy to each tile, from `first_row` on. The caller then has `filled` wait for it.
  template <typename... Tiles>
  void copy(int head, int first_row, Reuse reuse, Barrier& filled,
            const Destination<Tiles>&... to) const {
    constexpr int kBoxBytes = (Tiles::kPanels + ...) * kPageGroupRows * kPanelRowBytes;
    if constexpr (kIsHopper && kAligned) {
      if (elected()) filled.expect(count_bits(boxes_) * kBoxBytes);
      for_each_box([&](int group, Slot slot) {
        (copy_box(to, first_row + group * kPageGroupRows, reuse, filled, slot, head), ...);
      });
    }
    if (gathered_groups_ == 0) return;
#pragma unroll 1
    for (int round = 0; round < kRounds; ++round) {
      const unsigned groups = gathered_groups_ >> 2 * round & 3;
      if (groups == 0) continue;
      KeyPlace place;
      unrolled<kRounds>([&](int index) { place.take_if(index == round, rows_[index]); });
      (gather_groups(to, first_row + round * kWarpThreads, groups, place, head), ...);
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

  /// One lane calls `body(group, slot)` for each box. An absent group's box lies outside the
  /// tensor, for which the copy engine writes zeros.
  template <typename Body>
  void for_each_box(Body body) const {
    const Slot own = box_.is_present() ? box_.slot(pages_) : Slot{.entry = -1};
    const auto slot_of = [&](int group) {
      return Slot{from_lane(own.entry, group), from_lane(own.token, group)};
    };
    if (boxes_ == (1U << kGroups) - 1) {
      // The usual case, in which the shuffles' latencies overlap.
      Slot slots[kGroups];
      unrolled<kGroups>([&](int group) { slots[group] = slot_of(group); });
      if (elected()) unrolled<kGroups>([&](int group) { body(group, slots[group]); });
      return;
    }
#pragma unroll 1
    for (int group = 0; boxes_ >> group != 0; ++group) {
      const Slot slot = slot_of(group);
      if ((boxes_ >> group & 1) != 0 && elected()) body(group, slot);
    }
  }

  /// Each lane has the place of one of 32 rows. `groups` has a bit for each half that is wanted.
  template <typename Tile>
  void gather_groups(const Destination<Tile>& to, int row, unsigned groups, const KeyPlace& place,
                     int head) const {
    const char* own_row = place.row_in<char>(pages_, to.source.rows.bytes, head);
    unrolled<lesser(kGroups, 2)>([&](int half) {
      const int first = half * kPageGroupRows;
      if ((groups >> half & 1) == 0) return;
      gather_rows<kAligned>(to.tile, row + first, own_row, first, to.source.rows);
    });
  }

  template <typename Tile>
  static void copy_box(const Destination<Tile>& to, int row, Reuse reuse, Barrier& filled,
                       Slot slot, int head) {
    unrolled<Tile::kPanels>([&](int panel) {
      asm volatile(
          "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
          ".L2::cache_hint [%0], [%1, {%3, %4, %5, %6}], [%2], %7;" ::"r"(
              shared_address(to.tile.chunks[panel][row])),
          "l"(&to.source.map), "r"(filled.address()), "r"(panel * kPanelColumns), "r"(slot.token),
          "r"(head), "r"(slot.entry), "l"(eviction_policy(reuse))
          : "memory");
    });
  }

  const Pages& pages_;
  unsigned boxes_ = 0;  ///< A bit for each group.
  KeyPlace box_;        ///< Of the group with this lane's number.
  unsigned gathered_groups_ = 0;
  KeyPlace rows_[kRounds];
};

}  // namespace onepass::cuda
