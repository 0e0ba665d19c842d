// The CPU kernel's loop over one work item.
#pragma once

#include <new>
#include <span>

#include "cpu/kernel.hpp"
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/slab.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

struct Tile {
  KeyBlock block;
  Slab slabs[kMaxSlabs];
};
static_assert(sizeof(Tile) <= sizeof(Scratch) && alignof(Tile) <= alignof(Scratch));

/// Decoding waits on memory, and short blocks spread its prefetches among the arithmetic.
inline int block_size(const WorkItem& item, int heads) {
  const bool is_decoding = item.sequence.queries.length <= 8 / heads;
  return is_decoding ? 16 : kBlockKeys;
}

/// Blocks start at multiples of `size` whatever the item, so a slab's result does not depend on
/// which others share its tile.
inline Range block_from(int key, int size, Range keys) {
  return {.begin = key, .end = lesser(round_up(key + 1, size), keys.end)};
}

inline void forward(const Call& call, const Planner& planner, const WorkItem& item,
                    Scratch& scratch) {
  Tile& tile = *new (scratch.bytes) Tile;
  const std::span slabs(tile.slabs, ceil_div<int>(item.queries.size(), planner.tile.slab_tokens));
  for (int index = 0; Slab& slab : slabs) {
    slab.start(call, item, planner.tile.heads, planner.slab_of(item, index++));
  }

  const Rows k(call.k, call.dtype, call.head_dim, item.sequence.keys);
  const Rows v(call.v, call.dtype, call.value_dim, item.sequence.keys);
  const int size = block_size(item, planner.tile.heads);
  KeyBlock& block = tile.block;
  block.keys = block_from(item.keys.begin, size, item.keys);
  while (!block.keys.empty()) {
    const Range next = block_from(block.keys.end, size, item.keys);
    k.read(block.keys, item.kv_head, block.k, next);
    v.read(block.keys, item.kv_head, block.v, next);
    for (Slab& slab : slabs) slab.attend(block);
    block.keys = next;
  }

  for (Slab& slab : slabs) slab.finish();
}

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
