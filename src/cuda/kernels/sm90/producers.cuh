// The four warps that feed the consumers. One finds work items, and three load their Q, K and V.
// With float8, one loads both K and V, and the other two transpose V.
// Each runs as far ahead as its ring allows, across the ends of items.
#pragma once

#include "cuda/kernels/common/paged_rows.cuh"
#include "cuda/kernels/common/schedule.cuh"
#include "cuda/kernels/sm90/shared_state.cuh"
#include "cuda/kernels/sm90/transpose_bytes.cuh"

namespace onepass::cuda {

/// Of each block of small pages, the warp that loads Q gathers so many rows of K and of V.
constexpr int kHelpersRows = kWarpThreads;

/// The part of a tensor that fills one tile.
struct Box {
  const Span& span;
  int head;
  Range tokens;    ///< Of the span. Rows past these become zeros, and their memory is not read.
  int max_tokens;  ///< What the tensor map was made for.
  /// A bias's keys. Panels past their end get other columns, which the mask hides.
  Range columns{.end = kMaxTokens};
};

template <typename Tile>
void fill_with_zeros(Tile& tile, Barrier& filled) {
  tile.clear();
  publish_to_async_units();
  sync_warp();
  filled.arrive();
}

/// Starts the copy engine on `box`, and tells `filled` to expect `rows` rows. `encode_tensor_map`
/// explains the coordinates.
template <typename Tile>
void load_async(Tile& tile, Barrier& filled, const TensorMap& map, const Box& box, int rows) {
  const int count = uniform(lesser(box.tokens.size(), box.max_tokens));
  // For a box wholly outside its tensor, the copy engine would touch the tensor map's base.
  if (count == 0) return fill_with_zeros(tile, filled);
  const int end = box.span.first_row + box.tokens.begin + count;
  const int batch = box.span.batch;
  if (!elected()) return;
  filled.arrive_expecting(rows * Tile::kPanels * kPanelRowBytes);
  unrolled<Tile::kPanels>([&](int panel) {
    const int column = box.columns.begin + panel * kPanelColumns;
    asm volatile(
        "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
        " [%0], [%1, {%3, %4, %5, %6, %7}], [%2];" ::"r"(shared_address(tile.chunks[panel])),
        "l"(&map), "r"(filled.address()), "r"(column < box.columns.end ? column : 0), "r"(box.head),
        "r"(box.max_tokens - count), "r"(end), "r"(batch)
        : "memory");
  });
}

/// Starts the copy of the bias from `first` on. Rows from `end_query` on become zeros.
template <int kRows, int kKeys>
void load_bias_async(SharedTile<kRows, kKeys>& tile, Barrier& filled, const TensorMap& map,
                     const Table& bias, const Place& first, int end_query) {
  const Span rows{.batch = first.batch};
  const bool is_one_row = bias.size(-2) == 1;
  const int box_rows = is_one_row ? 1 : kRows;
  const Range queries =
      is_one_row ? Range{0, 1} : Range{first.query, lesser(end_query, bias.size(-2))};
  load_async(tile, filled, map, {rows, first.head, queries, box_rows, {first.key, bias.size(-1)}},
             box_rows);
}

/// Calls `body` with each assignment of this block.
template <typename Shared, typename Body>
void for_each_assignment(Shared& shared, Body body) {
#pragma unroll 1
  for (auto assignments = shared.assignments();; assignments.release()) {
    const auto& work = assignments.acquire();
    if (uniform(work.blocks) == 0) return;
    body(work);
    sync_warp();
  }
}

template <ForwardConfig kConfig>
void find_items(SharedState<kConfig>& shared, const ForwardParams& params) {
  if (params.planner.batch.has_lengths() || kVariant.sparse)
    follow_previous_kernel(params.runs_beside);
  Schedule schedule(params);
  auto assignments = shared.assignments();
  [[maybe_unused]] auto notes = shared.notes();
  unsigned warpgroup = 0;
  int wanted_parity = 0;
  const auto draw = [&] {
    follow_previous_kernel(params.runs_beside);
    schedule.draw();
  };
#pragma unroll 1
  while (schedule.seek()) {
    Barrier& filled = assignments.reserve();
    auto& work = assignments.slot();
    WorkItem item = schedule.item();
    const auto blocks = blocks_of<kConfig>(item, params);
    work.item = item;
    work.blocks = blocks.count();
    const bool is_short = work.blocks <= kDrawAheadBlocks;
    if (is_short) draw();
    sync_warp();
    if (kConfig.splits && any_lane(work.item.queries.empty())) continue;
    divide_among_slabs<kConfig>(work, params.planner, warpgroup);
    sync_warp();
    filled.arrive();
    if constexpr (kVariant.sparse) {
      BandCursor cursor;
#pragma unroll 1
      for (int later = blocks.count() - 1; later >= 0; --later) {
        const BlockNote note = blocks.next(cursor, later);
        notes.await_empty();
        notes.slot() = note;
        sync_warp();
        notes.filled().arrive();
        notes.advance();
      }
    }
    if (!is_short) {
      shared.item_wanted.wait(wanted_parity);
      wanted_parity ^= 1;
      draw();
    }
    assignments.advance();
  }
  Barrier& filled = assignments.reserve();
  assignments.slot().blocks = 0;
  sync_warp();
  filled.arrive();
  schedule.finish();
  wait_for_previous_kernel();  // So that whatever waits for this kernel waits for that one too.
}

template <ForwardConfig kConfig, typename Notes, typename Cursor>
void load_biases(const ForwardParams& params, const Assignment<kConfig.slabs>& work, Notes& notes,
                 Cursor& tiles) {
  const WorkItem& item = work.item;
#pragma unroll 1
  for (int later = uniform(work.blocks) - 1; later >= 0; --later, tiles.advance()) {
    const int block = SharedState<kConfig>::take_note(notes, later).block;
    Barrier& filled = tiles.reserve();
#pragma unroll 1
    for (int index = 0; index < kConfig.slabs; ++index) {
      const Place first{item.sequence.index, item.first_head, work.slabs[index].queries.begin,
                        first_key_of<kConfig>(item, block)};
      if (uniform(work.slabs[index].keys) == 0) {
        filled.arrive();
      } else {
        load_bias_async(tiles.slot()[index], filled, params.bias, params.variant.bias, first,
                        item.sequence.queries.length);
      }
    }
  }
}

/// One warp's share of turning the blocks of an 8-bit V.
template <ForwardConfig kConfig>
class ValueTransposer {
 public:
  using Shared = SharedState<kConfig>;

  ValueTransposer(Shared& shared, int share)
      : from_(shared.raw_values()), to_(shared.values()), share_(share) {}

  void run(int blocks) {
#pragma unroll 1
    for (; blocks > 0; --blocks, to_.advance()) {
      Barrier& filled = to_.reserve();
      transpose_bytes<Shared::kTransposingWarps>(from_.acquire(), to_.slot(), share_);
      publish_to_async_units();
      sync_warp();
      filled.arrive();
      from_.release();
    }
  }

 private:
  typename Shared::RawValues::Cursor from_;
  typename Shared::ValueCursor to_;
  int share_;
};

template <ForwardConfig kConfig>
void transpose_values(SharedState<kConfig>& shared) {
  ValueTransposer<kConfig> transposer(shared, 1);
  for_each_assignment(shared, [&](const auto& work) { transposer.run(uniform(work.blocks)); });
}

/// K or V, and the ring that it goes to.
template <typename Cursor>
struct Feed {
  Cursor tiles;
  const CacheSource& source;

  Feed(Cursor cursor, const CacheSource& from) : tiles(cursor), source(from) {
    if (source.has_map) prefetch_map(source.map);
  }

  template <int kRows>
  void gather(const PagedRows<kRows, /*kAligned=*/true>& rows, int head, int first_row = 0) {
    Barrier& filled = tiles.reserve();
    rows.copy(head, first_row, Reuse::kLikely, filled, Destination{tiles.slot(), source});
    filled.arrive_after_copies();
    tiles.advance();
  }

  void load(const Box& box) {
    load_async(tiles.slot(), tiles.reserve(), source.map, box, box.max_tokens);
    tiles.advance();
  }
};

/// Gathers the last rows of each of an item's blocks.
template <ForwardConfig kConfig, typename... Cursors>
void help_to_gather(const ForwardParams& params, const Assignment<kConfig.slabs>& work,
                    Feed<Cursors>&... feeds) {
  constexpr int kFirstRow = kConfig.key_rows - kHelpersRows;
  const WorkItem& item = work.item;
#pragma unroll 1
  for (int block = uniform(work.blocks) - 1; block >= 0; --block) {
    const PagedRows<kHelpersRows, /*kAligned=*/true> rows(
        params.planner.batch.pages,
        {item.sequence.keys, item.keys, first_key_of<kConfig>(item, block) + kFirstRow},
        /*has_maps=*/false);
    (feeds.gather(rows, item.kv_head, kFirstRow), ...);
  }
}

/// Loads Q. Then it loads the bias if that comes in tiles, or helps with small pages or an 8-bit V.
template <ForwardConfig kConfig>
void load_queries(SharedState<kConfig>& shared, const ForwardParams& params) {
  const TileShape& shape = params.planner.tile;
  auto tiles = shared.queries();
  [[maybe_unused]] auto notes = shared.notes();
  [[maybe_unused]] auto biases = shared.biases();
  [[maybe_unused]] ValueTransposer<kConfig> transposer(shared, 0);
  Feed keys(shared.keys(), params.k);
  Feed values(shared.values(), params.v);
  prefetch_map(params.q);
  follow_previous_kernel(params.runs_beside);
  for_each_assignment(shared, [&](const auto& work) {
    const Span& span = work.item.sequence.queries;
#pragma unroll 1
    for (const Slab& slab : work.slabs) {
      Barrier& filled = tiles.reserve();
      const auto load = [&](auto& tile, const TensorMap& map) {
        if (uniform(slab.keys) == 0) return filled.arrive();
        const Range tokens{.begin = slab.queries.begin, .end = span.length};
        load_async(tile, filled, map, {span, work.item.first_head, tokens, shape.slab_tokens},
                   shape.slab_tokens * shape.heads);
      };
      load(shared.q_in(tiles.slot()), params.q);
      if constexpr (kConfig.sums_dq) load(shared.dout_in(tiles.slot()), params.dq_pass.dout);
      tiles.advance();
    }
    if constexpr (kConfig.bias_stages > 0) load_biases<kConfig>(params, work, notes, biases);
    if constexpr (kConfig.transposes()) transposer.run(uniform(work.blocks));
    if constexpr (SharedState<kConfig>::kMayHelp) {
      if (params.has_small_pages()) help_to_gather<kConfig>(params, work, keys, values);
    }
  });
}

/// Loads K, V or both. `wanted`, if given, is told when a long item nears its end.
template <ForwardConfig kConfig, typename... Cursors>
void load_blocks(SharedState<kConfig>& shared, const ForwardParams& params, Barrier* wanted,
                 Feed<Cursors>... feeds) {
  constexpr int kRows = kConfig.key_rows;
  const int own_rows =
      SharedState<kConfig>::kMayHelp && params.has_small_pages() ? kRows - kHelpersRows : kRows;
  auto notes = shared.notes();
  follow_previous_kernel(params.runs_beside);
  for_each_assignment(shared, [&](const auto& work) {
    const WorkItem& item = work.item;
    const int blocks = uniform(work.blocks);
#pragma unroll 1
    for (int later = blocks - 1; later >= 0; --later) {
      if (wanted != nullptr && blocks > kDrawAheadBlocks && later + 1 == kDrawAheadBlocks) {
        wanted->arrive();
      }
      const int block = shared.take_note(notes, later).block;
      const Range tokens{.begin = first_key_of<kConfig>(item, block), .end = item.keys.end};
      if constexpr (kConfig.gather) {
        const PagedRows<kRows, /*kAligned=*/true> rows(
            params.planner.batch.pages, {item.sequence.keys, item.keys, tokens.begin, own_rows},
            (feeds.source.has_map && ...));
        (feeds.gather(rows, item.kv_head), ...);
      } else {
        (feeds.load({item.sequence.keys, item.kv_head, tokens, kRows}), ...);
      }
    }
  });
}

/// The fast mode's first pass has left each block of V as it must lie in shared memory.
template <ForwardConfig kConfig>
void load_quantized_values(SharedState<kConfig>& shared, const ForwardParams& params) {
  using Columns = SharedTile<2 * kConfig.value_units(), kConfig.key_rows / 2>;
  auto tiles = shared.values();
  auto notes = shared.notes();
  follow_previous_kernel(params.runs_beside);
  for_each_assignment(shared, [&](const auto& work) {
    const WorkItem& item = work.item;
#pragma unroll 1
    for (int later = uniform(work.blocks) - 1; later >= 0; --later, tiles.advance()) {
      const int key = first_key_of<kConfig>(item, shared.take_note(notes, later).block);
      Barrier& filled = tiles.reserve();
      auto& columns = reinterpret_cast<Columns&>(tiles.slot());
      if (uniform(item.keys.size()) == 0) {
        fill_with_zeros(columns, filled);
      } else if (elected()) {
        filled.arrive_expecting(sizeof(columns));
        asm volatile(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
            "[%3];" ::"r"(shared_address(&columns)),
            "l"(params.quantized.values_of(item.sequence, item.kv_head, key)), "n"(sizeof(columns)),
            "r"(filled.address())
            : "memory");
      }
    }
  });
}

}  // namespace onepass::cuda
