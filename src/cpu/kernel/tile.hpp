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

struct TileState {
  KeyBlock block;
  Slab slabs[kMaxSlabs];
};
static_assert(sizeof(TileState) <= sizeof(Scratch) && alignof(TileState) <= alignof(Scratch));

/// Longer sums go on in float64, so the error does not grow with the number of keys.
constexpr int kBlocksInFloat32 = 16;

/// The keys of one block, and where they lie.
struct LocatedKeys {
  Range keys;
  Slot places[kBlockKeys];

  /// Blocks start at multiples of `size` whatever the tile, so a row's result does not depend on
  /// which others share it.
  void locate(const Pages& pages, const Tile& tile, int first_key, int size) {
    keys = {.begin = first_key, .end = lesser(round_up(first_key + 1, size), tile.keys.end)};
    for (int i = 0; i < keys.size(); ++i) {
      places[i] = pages.locate(tile.source.batch, tile.source.first_row + first_key + i);
    }
  }

  [[nodiscard]] std::span<const Slot> slots() const { return std::span(places).first(keys.size()); }
};

inline void forward(const Call& call, const Tile& tile, const Partials& partials,
                    Scratch& scratch) {
  TileState& state = *new (scratch.bytes) TileState;
  KeyBlock& block = state.block;
  const std::size_t slab_rows = tile.slab_rows;
  const std::span slabs(state.slabs, ceil_div(tile.rows.size(), slab_rows));
  for (auto rows = tile.rows; Slab& slab : slabs) {
    const std::size_t count = lesser(rows.size(), slab_rows);
    slab.start(call, tile, rows.first(count), block);
    rows = rows.subspan(count);
  }

  const Rows k(call.k, call.key_dtype, call.head_dim, call.scales.k_scale);
  const Rows v(call.v, call.value_dtype, call.value_dim, call.scales.v_scale);
  const int key_width = product_width(call);
  // Short blocks spread the prefetches of decoding among its arithmetic.
  const int size = tile.is_decoding && !call.batch_invariant ? 16 : kBlockKeys;
  LocatedKeys located[2];
  LocatedKeys* now = &located[0];
  LocatedKeys* next = &located[1];
  for (now->locate(call.batch.pages, tile, tile.keys.begin, size); !now->keys.empty();
       std::swap(now, next)) {
    next->locate(call.batch.pages, tile, now->keys.end, size);
    k.read(now->slots(), tile.kv_head, block.k, key_width, next->slots());
    v.read(now->slots(), tile.kv_head, block.v, v.width(), next->slots());
    if (call.qv.data != nullptr) v.read(now->slots(), tile.kv_head, block.k + k.width(), key_width);
    block.keys = now->keys;
    const bool settles = block.keys.end % (kBlocksInFloat32 * size) == 0;
    for (Slab& slab : slabs) {
      slab.attend(block);
      if (settles) slab.settle();
    }
  }

  for (Slab& slab : slabs) {
    slab.settle();
    if (tile.piece) {
      slab.save(partials, *tile.piece);
    } else {
      slab.finish(partials);
    }
  }
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
