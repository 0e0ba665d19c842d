// What the warp that finds a prefill block's work items tells the others.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

/// A work item, with all that the other warps would otherwise each work out from it.
template <int kSlabs>
struct alignas(16) Assignment {
  Slab slabs[kSlabs];
  WorkItem item;
  /// The item's key blocks, which are visited last to first. An item
  /// without keys has one empty block. 0 means that no item is left.
  int blocks;
  int in_turns;  ///< Nonzero if Hopper's warpgroups take `Turns`.
};

/// The next item is drawn when this many blocks of the current one are left to load. One drawn
/// sooner could wait behind a long item while other multiprocessors run dry.
constexpr int kDrawAheadBlocks = 2;

/// Fills in the rest of an assignment from its item. The first slab goes to `warpgroup`, which is
/// moved on past the last, so that small items spread over all warpgroups.
template <ForwardConfig kConfig>
void divide_among_slabs(Assignment<kConfig.slabs>& work, const Planner& planner,
                        unsigned& warpgroup) {
  constexpr unsigned kKeys = kConfig.key_rows;
  const WorkItem& item = work.item;
  const int slabs = planner.tile.slab_tokens.pieces(item.queries.size());
  work.in_turns = slabs == kConfig.slabs && work.blocks > kDrawAheadBlocks;

  const Range queries = planner.slab_of(item, lane_index());
  const Visibility::Reach reach = planner.visibility.reach(item.sequence, queries);
  const auto keys_before = [&](int key) -> unsigned {
    return greater(key - first_key_of<kConfig>(item, 0), 0);
  };
  const Slab slab{
      .queries = queries,
      .keys = queries.empty() ? 0 : greater<int>(keys_before(reach.any.end), 1),
      .unmasked_blocks = {static_cast<int>(ceil_div(keys_before(reach.all.begin), kKeys)),
                          static_cast<int>(keys_before(reach.all.end) / kKeys)}};
  if (lane_index() < kConfig.slabs) work.slabs[(warpgroup + lane_index()) % kConfig.slabs] = slab;
  warpgroup = (warpgroup + slabs) % kConfig.slabs;
}

}  // namespace onepass::cuda
