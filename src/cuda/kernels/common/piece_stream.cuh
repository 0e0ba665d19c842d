// What the two kernels that split keys have in common: one warpgroup finds the block's pieces and
// loads their keys, as far ahead as the rings allow, and the others consume them.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/paged_rows.cuh"
#include "cuda/kernels/common/records.cuh"
#include "cuda/kernels/common/share.cuh"

namespace onepass::cuda {

/// A block of K and V as the cache holds them, in units of 16 bits.
template <DecodeConfig kConfig, bool kScaled = kConfig.has_token_scales()>
struct KeyBlock {
  SharedTile<kConfig.key_rows, kConfig.key_units()> keys;
  SharedTile<kConfig.key_rows, kConfig.value_units()> values;

  /// What wide queries are multiplied by. V's panels follow K's, so q · k + qv · v is one product.
  [[nodiscard]] const auto& scored() const {
    return reinterpret_cast<const SharedTile<kConfig.key_rows, kConfig.query_columns()>&>(*this);
  }
};

template <DecodeConfig kConfig>
struct KeyBlock<kConfig, true> : KeyBlock<kConfig, false> {
  float key_scales[kConfig.key_rows];
  float value_scales[kConfig.key_rows];
};

template <DecodeConfig kConfig>
struct QueryElement {
  char bytes[kConfig.float8_queries ? 1 : 2];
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
  using Loaders = Team<kWarpgroupThreads, 1>;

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
    if (thread_index() == 2 * kWarpThreads && params.ready != nullptr) {
      const ReadyShares::OfBlock& ready = params.ready->blocks[block_index()];
      prefetch(&params.ready->signature);
      prefetch(&ready.pieces);
      prefetch(&ready.count);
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
    const bool loads = Loaders::warp() < kLoadingWarps;
    Share share(params.planner, params.prefill_cost);
    int ready_taken = 0;
    if (params.looks_up_pieces()) follow_previous_kernel();
#pragma unroll 1
    for (bool is_first = true, is_last = false; !is_last; is_first = false, lists.advance()) {
      Barrier& listed = lists.reserve();
      List& list = lists.slot();
      int count = take_ready(params, list, ready_taken, is_last);
      if (count < 0) {
        count = share.fill(list.pieces, loaders_);
        is_last = share.is_done();
      }
      follow_previous_kernel();
      if (Loaders::warp() == kWarpgroupWarps - 1) {
        if (is_first && params.partials.left_pieces != nullptr && lane_index() < 2) {
          left_piece(params.partials, /*is_first=*/lane_index() == 0).rows = {};
        }
        list.count = count;
        list.is_last = is_last;
        sync_warp();
        listed.arrive();
      }
#pragma unroll 1
      for (int index = 0; loads && index < count; ++index) {
        const Piece& piece = list.pieces.at[index];
        if (index > 0) prefetch_queries(params, piece);
        for_each_block<kKeys>(piece, [&](int first_key) {
          load(params, ring, piece, first_key);
          ring.advance();
        });
      }
    }
  }

  /// For the other warpgroups. Calls `body` with each piece.
  template <typename Body>
  void for_each_piece(Body body) {
    follow_previous_kernel();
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
  static constexpr int kListPieces = kConfig.wide ? 3 : 14;
  static constexpr int kLoadingWarps = lesser(kWarpgroupWarps, kKeys / kPageGroupRows);
  static constexpr int kWarpKeys = kKeys / kLoadingWarps;
  static_assert(ReadyShares::kMaxPieces >= kListPieces);

  struct List {
    PieceList<kListPieces> pieces;
    int count;
    int is_last;
  };

  /// The consumers load a piece's queries only once they have stored the piece before it.
  static void prefetch_queries(const DecodeParams& params, const Piece& piece) {
    constexpr int kLineElements = 128 / sizeof(QueryElement<kConfig>);
    // Counted from the last warp, which a small piece gives no keys to load.
    const int index = Loaders::size() - 1 - Loaders::rank();
    if (!any_lane(index < piece.rows.size() && piece.member_rows == 0)) return;
    const QueryRow row = params.planner.row_of(piece, index);
    if (!row.is_used()) return;
    const Span& span = row.sequence.queries;
    const auto* first =
        params.q.row<QueryElement<kConfig>>(span.batch, span.first_row + row.query, row.head);
    unrolled<ceil_div(kConfig.head_dim, kLineElements)>([&](int line) {
      if (line * kLineElements < params.head_dim) prefetch(first + line * kLineElements);
    });
  }

  /// Copies the plan's next pieces for this block. Returns how many, or -1 if it has none for this
  /// layer. All its loads are under way at once.
  int take_ready(const DecodeParams& params, List& list, int& taken, bool& is_last) {
    constexpr int kChunks = sizeof(Piece) / 16;
    if (params.ready == nullptr) return -1;
    const ReadyShares::OfBlock& ready = params.ready->blocks[block_index()];
    const int chunk =
        lesser(taken * kChunks + Loaders::rank(), ReadyShares::kMaxPieces * kChunks - 1);
    const Words<4> words = reinterpret_cast<const Words<4>*>(ready.pieces)[chunk];
    const int left = lesser(ready.count, ReadyShares::kMaxPieces) - taken;
    const bool suits = params.ready->signature == params.signature;
    if (Loaders::rank() < kListPieces * kChunks) list.pieces.chunks[Loaders::rank()] = words;
    Loaders::sync();
    if (!any_lane(suits)) return -1;
    taken += kListPieces;
    is_last = any_lane(left <= kListPieces);
    return uniform(clamped(left, 0, kListPieces));
  }

  template <typename Ring>
  static void load(const DecodeParams& params, const Ring& ring, const Piece& piece,
                   int first_key) {
    const int first_row = Loaders::warp() * kWarpKeys;
    const int keys = greater(piece.keys.end - first_key, 1);
    const int read_rows = kConfig.works_together(piece.tile_rows())
                              ? round_up(keys, greater(kConfig.warpgroup_keys(), 1))
                              : round_up(keys, kConfig.step_keys);
    const PagedRows<kWarpKeys, kConfig.aligned> rows(
        params.planner.batch.pages,
        {piece.sequence.keys, piece.keys, first_key + first_row, read_rows - first_row},
        params.k.has_map, /*every_row=*/kConfig.has_token_scales());
    auto& block = ring.slot().block;
    Barrier& filled = ring.reserve();
    // Beside prefill the hint costs more than it gains.
    const Reuse reuse = params.prefill_cost > 0 ? Reuse::kLikely : Reuse::kUnlikely;
    rows.copy(piece.kv_head, first_row, reuse, filled, Destination{block.keys, params.k},
              Destination{block.values, params.v});
    if constexpr (kConfig.has_token_scales()) {
      rows.copy_numbers(block.key_scales + first_row, params.scales.k_scale, piece.kv_head);
      rows.copy_numbers(block.value_scales + first_row, params.scales.v_scale, piece.kv_head);
    }
    filled.arrive_after_copies();
  }

  List lists_[2];
  RingBarriers<2> list_barriers_;
  RingBarriers<kConfig.stages> block_barriers_;
  Loaders loaders_;
};

}  // namespace onepass::cuda
