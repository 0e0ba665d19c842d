// What the two kernels that split keys have in common: one warpgroup finds the block's pieces and
// loads their keys, as far ahead as the rings allow, and the others consume them.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/paged_rows.cuh"
#include "cuda/kernels/common/share.cuh"

namespace onepass::cuda {

/// A block of K and V as the cache holds them, in units of 16 bits.
template <DecodeConfig kConfig, bool kScaled = kConfig.has_token_scales()>
struct KeyBlock {
  SharedTile<kConfig.key_rows, kConfig.key_units()> keys;
  SharedTile<kConfig.key_rows, kConfig.value_units()> values;
};

template <DecodeConfig kConfig>
struct KeyBlock<kConfig, true> : KeyBlock<kConfig, false> {
  float key_scales[kConfig.key_rows];
  float value_scales[kConfig.key_rows];
};

/// Calls `body(first_key)` for each block of the piece. A piece without keys has one empty block.
template <int kKeys, typename Body>
void for_each_block(const Piece& piece, Body body) {
  const int end = uniform(piece.keys.end);
  int first_key = uniform(piece.first_key);
#pragma unroll 1
  do {
    body(first_key);
  } while ((first_key += kKeys) < end);
}

/// The small part of the shared memory. A `Stage` has the key tiles as its `block`.
template <DecodeConfig kConfig>
class PieceStream {
 public:
  /// The whole block calls this.
  void init(const DecodeParams& params, int block_readers) {
    if (thread_index() < kWarpThreads && elected()) {
      list_barriers_.init(kConfig.threads() / kWarpThreads - kWarpgroupWarps);
      block_barriers_.init(block_readers, kLoadingWarps * kWarpThreads);
    }
    if (thread_index() == kWarpThreads && params.k.has_map) {
      prefetch_map(params.k.map);
      prefetch_map(params.v.map);
    }
    sync_block();
  }

  template <typename Stage>
  auto blocks(Stage (&stages)[kConfig.stages]) {
    return RingCursor(stages, block_barriers_);
  }

  /// For the first warpgroup.
  template <typename Stage>
  void produce(const DecodeParams& params, Stage (&stages)[kConfig.stages]) {
    auto lists = RingCursor(lists_, list_barriers_);
    auto ring = blocks(stages);
    Phase phase = params.planner.plan.has_groups() ? Phase::kSharedKeys : Phase::kOwnKeys;
    Share share(params, phase);
#pragma unroll 1
    for (bool is_last = false; !is_last; lists.advance()) {
      Barrier& listed = lists.reserve();
      List& list = lists.slot();
      const int count = share.fill(list.pieces, loaders_);
      is_last = share.is_done() && phase == Phase::kOwnKeys;
      if (share.is_done()) share.restart(phase = Phase::kOwnKeys);
      if (loaders_.warp() == kWarpgroupWarps - 1) {
        list.count = count;
        list.is_last = is_last;
        sync_warp();
        listed.arrive();
      }
#pragma unroll 1
      for (int index = 0; index < count && loaders_.warp() < kLoadingWarps; ++index) {
        const Piece& piece = list.pieces.at[index];
        for_each_block<kKeys>(piece, [&](int first_key) { load(params, ring, piece, first_key); });
      }
    }
  }

  /// For the other warpgroups. Calls `body` with each piece.
  template <typename Body>
  void for_each_piece(Body body) {
#pragma unroll 1
    for (auto lists = RingCursor(lists_, list_barriers_);; lists.release()) {
      const List& list = lists.acquire();
#pragma unroll 1
      for (int index = 0; index < uniform(list.count); ++index) body(list.pieces.at[index]);
      if (uniform(list.is_last) != 0) return;
    }
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kLoadingWarps = lesser(kKeys / kPageGroupRows, kWarpgroupWarps);
  static constexpr int kWarpKeys = kKeys / kLoadingWarps;

  struct List {
    PieceList<kConfig.wide ? 3 : 16> pieces;
    int count;
    int is_last;
  };

  template <typename Ring>
  static void load(const DecodeParams& params, Ring& ring, const Piece& piece, int first_key) {
    const int first_row = uniform(thread_index() / kWarpThreads) * kWarpKeys;
    const int read_rows = round_up(greater(piece.keys.end - first_key, 1), kConfig.step_keys);
    const PagedRows<kWarpKeys, kConfig.aligned> rows(
        params.planner.batch.pages,
        {piece.sequence.keys, piece.keys, first_key + first_row, read_rows - first_row},
        params.k.has_map, /*every_row=*/kConfig.has_token_scales());
    Barrier& filled = ring.reserve();
    auto& block = ring.slot().block;
    rows.copy(block.keys, first_row, filled, params.k, piece.kv_head);
    rows.copy(block.values, first_row, filled, params.v, piece.kv_head);
    if constexpr (kConfig.has_token_scales()) {
      rows.copy_numbers(block.key_scales + first_row, params.scales.k_scale, piece.kv_head);
      rows.copy_numbers(block.value_scales + first_row, params.scales.v_scale, piece.kv_head);
    }
    filled.arrive_after_copies();
    ring.advance();
  }

  List lists_[2];
  RingBarriers<2> list_barriers_;
  RingBarriers<kConfig.stages> block_barriers_;
  Team<kWarpgroupThreads, 1> loaders_;
};

}  // namespace onepass::cuda
