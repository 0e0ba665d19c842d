// Which query each of a thread's rows is.
#pragma once

#include "cuda/kernels/common/variant.cuh"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

/// One warpgroup's share of a work item.
struct Slab {
  Range queries;
  /// How many keys, from the item's first block on, it must visit. It is at least 1 unless there
  /// are no queries, so that rows without keys are written too.
  int keys = 0;
  Range unmasked_blocks;  ///< All rows see all keys of these.
};

/// An item's blocks start at its first key, or just before it: level with the pages, or on a fixed
/// grid if its bits must not depend on it, or tiles or scales lie on one. A sparse mask's blocks
/// are counted from key 0.
template <ForwardConfig kConfig>
int first_key_of(const WorkItem& item, int block) {
  constexpr unsigned kPageGrid = kConfig.gather ? kPageGroupRows : 1;
  constexpr bool kIsFixed =
      kConfig.invariant || !kVariant.is_plain() || kConfig.key_dtype == DType::kInt8;
  constexpr unsigned kGrid = kIsFixed ? kConfig.key_rows : kPageGrid;
  if constexpr (kVariant.sparse) return block * kConfig.key_rows;
  return static_cast<int>(item.keys.begin / kGrid * kGrid) + block * kConfig.key_rows;
}

struct Row {
  int query;  ///< Past the slab's last if the row is spare.
  int head;
};

/// A slab's rows are its tokens in order, each with all of the tile's heads.
inline Row row_at(const ForwardParams& params, const WorkItem& item, const Slab& slab, int row) {
  const int token = params.planner.tile.heads.quotient(row);
  return {.query = slab.queries.begin + token,
          .head = item.first_head + row - token * params.planner.tile.heads};
}

inline Row row_of(const ForwardParams& params, const WorkItem& item, const Slab& slab, int half) {
  return row_at(params, item, slab, row_in_slab(half));
}

/// The slab's last query that is in use.
inline int last_query_of(const WorkItem& item, const Slab& slab) {
  return lesser(slab.queries.end, item.sequence.queries.length) - 1;
}

/// Spare and padding rows copy the last real row. Their results are dropped, and a row without keys
/// would hold its whole warp to true maxima.
inline Row real_row_of(const ForwardParams& params, const WorkItem& item, const Slab& slab,
                       int half) {
  const Row row = row_of(params, item, slab, half);
  return {.query = lesser(row.query, last_query_of(item, slab)), .head = row.head};
}

}  // namespace onepass::cuda
