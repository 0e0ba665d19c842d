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

  [[nodiscard]] Range keys_from(int first) const {
    return {greater(first, tile_.keys.begin), lesser(first + block_keys_, tile_.keys.end)};
  }

  void locate(Range keys, Slot* to) const {
    const Pages pages = call_.batch.pages;
    const Span source = tile_.source;
    for (int i = 0; i < keys.size(); ++i) {
      to[i] = pages.locate(source.batch, source.first_row + keys.begin + i);
    }
  }

  /// Keys that no row sees become zeros, since a weight of 0 would not hide an Inf or a NaN.
  void load(int first, KeySet seen) {
    const Range keys = hull_of(seen, kLineValues);
    // This block's places, and then the next one's.
    const Range known{keys_from(first).begin, keys_from(first + block_keys_).end};
    locate(known, places_ + (known.begin - first));
    std::fill(places_ + (known.end - first), places_ + Offset{2} * block_keys_, kNoSlot);
    for (KeySet hidden = ~seen & key_set({.end = block_keys_}, 0); hidden != 0;
         hidden &= hidden - 1) {
      places_[std::countr_zero(hidden)] = kNoSlot;
    }
    const std::span<const Slot> slots(places_ + keys.begin, keys.size());
    const std::span<const Slot> upcoming(places_ + block_keys_, block_keys_);

    const bool is_latent = call_.qv.data != nullptr;
    if (!finds_in_cache(k_, !is_latent, block_.k, block_.k_rows)) {
      const Matrix k{block_.k[keys.begin], block_.k.pitch};
      k_.read(slots, tile_.kv_head, k, upcoming);
      if (is_latent) v_.read(slots, tile_.kv_head, {k.data + k_.width() / kWordValues, k.pitch});
    }
    if (!finds_in_cache(v_, true, block_.v, block_.v_rows)) {
      const Matrix v{block_.v[keys.begin], block_.v.pitch};
      v_.read(slots, tile_.kv_head, v, upcoming);
      repack_by_rows(v, keys.size(), v_.width(), block_.v[keys.begin / kWordValues]);
    }
  }

  /// Tells a narrow slab, which is then the only one with work, where it will find the rows.
  bool finds_in_cache(const Rows& rows, bool is_whole, Matrix widened,
                      RowAddresses& addresses) const {
    if (!slabs_[0].is_narrow()) return false;
    if (is_whole && rows.can_locate()) {
      rows.locate(places_, tile_.kv_head, addresses);
      return true;
    }
    addresses.dtype = DType::kFloat32;
    for (int i = 0; i < 2 * kDecodingKeys; ++i) {
      addresses.rows[i] = reinterpret_cast<const std::byte*>(widened[i % kDecodingKeys]);
    }
    return false;
  }

  KeyBlock block_;
  union {  // Only those in use are constructed.
    Slab slabs_[kMaxSlabs];
  };
  Slot places_[2 * kBlockKeys];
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
