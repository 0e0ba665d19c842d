// The CPU kernel's loop over one tile.
#pragma once

#include <cstddef>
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
      slab.settle();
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
  /// Short blocks spread the prefetches of decoding among its arithmetic.
  static constexpr int kDecodingKeys = 32;

  [[nodiscard]] Range keys_from(int first) const {
    return {greater(first, tile_.keys.begin), lesser(first + block_keys_, tile_.keys.end)};
  }

  [[nodiscard]] Slot slot_of(int key) const {
    return call_.batch.pages.locate(tile_.source.batch, tile_.source.first_row + key);
  }

  /// Keys that no row sees become zeros, since a weight of 0 would not hide an Inf or a NaN.
  void load(int first, KeySet seen) {
    const Range keys = hull_of(seen, kVectorValues);
    Slot places[kBlockKeys];
    Slot next_places[kBlockKeys];
    for (int i = keys.begin; i < keys.end; ++i) {
      places[i] = (seen >> i & 1) != 0 ? slot_of(first + i) : kNoSlot;
    }
    const Range next = keys_from(first + block_keys_);
    for (int i = 0; i < next.size(); ++i) next_places[i] = slot_of(next.begin + i);
    const std::span<const Slot> slots(places + keys.begin, keys.size());
    const std::span<const Slot> upcoming(next_places, next.size());

    const Matrix k{block_.k[keys.begin], block_.k.pitch};
    k_.read(slots, tile_.kv_head, k, upcoming);
    if (call_.qv.data != nullptr) v_.read(slots, tile_.kv_head, {k.data + k_.width(), k.pitch});
    pack_columns(k, keys.size(), product_width(call_), k.data);

    const Matrix v{block_.v[keys.begin], block_.v.pitch};
    v_.read(slots, tile_.kv_head, v, upcoming);
    pack_rows(v, keys.size(), v_.width(), block_.v[keys.begin / kWordValues]);
  }

  KeyBlock block_;
  Slab slabs_[kMaxSlabs];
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
