// The CPU kernel's loop over one tile.
#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <memory>
#include <new>
#include <span>
#include <utility>

#include "cpu/kernel.hpp"
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/slab.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// Blocks start at multiples of their size whatever the tile, so a row's result does not depend on
/// which others share it.
class TileLoop {
 public:
  TileLoop(const Call& call, const Tile& tile)
      : block_(call),
        call_(call),
        tile_(tile),
        k_(call.k, call.key_dtype, call.head_dim, call.scales.k_scale),
        v_(call.v, call.value_dtype, call.value_dim, call.scales.v_scale),
        block_keys_(tile.is_decoding ? kDecodingKeys : kBlockKeys) {}

  void run(const Partials& partials) {
    const std::size_t slab_rows = tile_.slab_rows;
    const std::span slabs(slabs_, ceil_div(tile_.rows.size(), slab_rows));
    std::ranges::uninitialized_default_construct(slabs);
    for (auto rows = tile_.rows; Slab& slab : slabs) {
      const std::size_t count = lesser(rows.size(), slab_rows);
      slab.start(call_, tile_, rows.first(count), block_);
      rows = rows.subspan(count);
    }

    const int start = tile_.keys.begin / block_keys_ * block_keys_;
    for (int first = start; first < tile_.keys.end; first += block_keys_) {
      KeySet seen = 0;
      for (Slab& slab : slabs) seen |= slab.look_at(first, keys_from(first));
      if (seen != 0) load(first, seen);
      const bool settles = (first / block_keys_ + 1) % kBlocksInFloat32 == 0;
      for (Slab& slab : slabs) {
        slab.attend(block_);
        if (settles) slab.settle();
      }
    }

    for (Slab& slab : slabs) {
      if (tile_.piece) {
        slab.save(partials, *tile_.piece);
      } else {
        slab.finish(partials);
      }
    }
  }

 private:
  /// Longer sums go on in float64, so the error does not grow with the number of keys.
  static constexpr int kBlocksInFloat32 = 16;

  [[nodiscard]] Range keys_from(int first) const {
    return {greater(first, tile_.keys.begin), lesser(first + block_keys_, tile_.keys.end)};
  }

  void locate(Range keys, RowIndex* to) const {
    const Pages pages = call_.batch.pages;
    const Span source = tile_.source;
    const int head = tile_.kv_head;
    for (int i = 0; i < keys.size(); ++i) {
      const Slot slot = pages.locate(source.batch, source.first_row + keys.begin + i);
      to[i] = {slot.entry, slot.token, head};
    }
  }

  /// Keys that no row sees become zeros, since a weight of 0 would not hide an Inf or a NaN.
  void load(int first, KeySet seen) {
    const bool is_narrow = slabs_[0].is_narrow();  // It is then the only slab with work.
    const Range keys = hull_of(seen, slabs_[0].key_step());
    // This block's places, and then the next one's.
    const Range known{keys_from(first).begin, keys_from(first + block_keys_).end};
    locate(known, places_ + (known.begin - first));
    for (const int start : {0, block_keys_}) {
      for (int i = greater(known.end - first, start); i < start + keys.end; ++i)
        places_[i] = kNoRow;
    }
    const KeySet located = key_set({first, keys_from(first).end}, first);
    for (KeySet hidden = ~seen & located; hidden != 0; hidden &= hidden - 1) {
      places_[std::countr_zero(hidden)] = kNoRow;
    }
    const std::span<const RowIndex> rows(places_ + keys.begin, keys.size());
    const std::span<const RowIndex> upcoming(places_ + block_keys_, block_keys_);

    const bool is_latent = call_.qv.data != nullptr;
    if (is_narrow && !is_latent && k_.can_locate()) {
      k_.locate(places_, keys, block_.k_rows);
    } else {
      const Matrix k{block_.k[keys.begin], block_.k.pitch};
      k_.read(rows, k, upcoming);
      if (is_latent) v_.read(rows, {k.data + k_.width() / kWordValues, k.pitch});
      if (is_narrow) block_.k_rows.point_to(block_.k, product_width(call_));
    }
    if (is_narrow && v_.can_locate()) {
      v_.locate(places_, keys, block_.v_rows);
    } else {
      const Matrix v{block_.v[keys.begin], block_.v.pitch};
      v_.read(rows, v, upcoming);
      repack_by_rows(v, keys.size(), v_.width(), block_.v[keys.begin / kWordValues]);
      if (is_narrow) block_.v_rows.point_to(block_.v, round_up(call_.value_dim, kLanes));
    }
  }

  KeyBlock block_;
  union {  // Only those in use are constructed.
    Slab slabs_[kMaxSlabs];
  };
  RowIndex places_[2 * kBlockKeys];
  const Call& call_;
  const Tile& tile_;
  Rows k_;
  Rows v_;
  int block_keys_;
};
static_assert(sizeof(TileLoop) <= sizeof(Scratch) && alignof(TileLoop) <= alignof(Scratch));

inline void forward(const Call& call, const Tile& tile, const Partials& partials,
                    Scratch& scratch) {
  [[maybe_unused]] const Multiplier multiplier;
  (new (scratch.bytes) TileLoop(call, tile))->run(partials);
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
