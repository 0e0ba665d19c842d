// The decode kernel: one block on each multiprocessor streams its equal share of the batch's keys.
// It needs nothing that Ampere lacks, and takes Hopper's copy engine and `wgmma` where they help.
// docs/decode.md gives its bound and schedule.
//
// The host defines `kDecode` before it includes this file.
#pragma once

#include "cuda/kernels/sm80/decode_warp.cuh"

namespace onepass::cuda {

constexpr int kDecodeWarps = kDecode.slabs() * kWarpgroupWarps;
using Consumers = Team<kDecodeWarps * kWarpThreads, 2, /*kFirstThread=*/kWarpgroupThreads>;

template <DecodeConfig kConfig>
struct DecodeShared {
  /// A piece's last block makes way for the results of the warps that do not store.
  union Stage {
    KeyBlock<kConfig> block;
    typename DecodeWarp<kConfig>::Handover handovers[kConfig.wide ? 1 : kDecodeWarps - 1];
  };

  Stage stages[kConfig.stages];
  SharedTile<kConfig.wide ? kConfig.tile_rows() : 1, kConfig.query_columns()>
      queries;  ///< If wide.
  PieceStream<kConfig> stream;
  RowInputs row_inputs[kConfig.tile_rows()];
  RowOutputs row_outputs[kConfig.tile_rows()];
  Completed<kConfig.tile_rows()> completed;
};

/// A warp's job: 16 rows of the tile, one part of their output, and every `depth`-th step of keys.
template <DecodeConfig kConfig>
struct WarpGrid {
  static constexpr int kPlaces = kDecodeWarps / kConfig.value_parts();
  static constexpr bool kHasWarpgroups = kIsHopper && kConfig.warpgroup_keys() > 0;

  bool together;  ///< Each warpgroup takes its steps as one.
  int step_keys;
  int depth = 1;
  int width = kPlaces;  ///< Neighbouring warps that take the same steps, for other rows.
  int part;
  int first_step;
  int first_row;

  explicit WarpGrid(int rows)
      : together(kHasWarpgroups && rows > kSlabRows / 2),
        step_keys(together ? kConfig.warpgroup_keys() : kConfig.step_keys) {
    while (!kConfig.invariant && !kConfig.wide && width > 1 &&
           2 * depth * step_keys <= kConfig.key_rows && 2 * rows <= width * kWarpRows) {
      depth *= 2;
      width /= 2;
    }
    const int warp = Consumers::warp();
    part = kConfig.value_parts() > 1 ? warp / kPlaces : 0;
    first_step = warp % kPlaces * depth / kPlaces;
    first_row = (warp & (width - 1)) * kWarpRows;
  }
};

/// Finds where each of the piece's `rows` comes from and goes to. All consumers call this.
template <DecodeConfig kConfig>
void load_rows(DecodeShared<kConfig>& shared, const DecodeParams& params, const Piece& piece,
               int rows, const WarpGrid<kConfig>& grid) {
  Consumers::sync();
  if (const int index = Consumers::rank(); index < round_up(rows, kWarpRows)) {
    const QueryRow row = params.planner.row_of(piece, index);
    shared.row_inputs[index] = inputs_of<kConfig>(params, piece, row);
    shared.row_outputs[index] = outputs_of(row);
  }
  Consumers::sync();

  if constexpr (kConfig.wide) {
    if (grid.first_row < rows && grid.part == 0) {
      load_wide_queries<kConfig>(shared.queries, grid.first_row,
                                 shared.row_inputs[grid.first_row + lane_index() % kWarpRows],
                                 params);
    }
    Consumers::sync();
  }
}

template <DecodeConfig kConfig, typename Blocks>
void decode_piece(DecodeShared<kConfig>& shared, Blocks& blocks, const DecodeParams& params,
                  const Piece& piece) {
  const int rows = uniform(piece.tile_rows());
  const int end_key = uniform(piece.keys.end);
  const WarpGrid<kConfig> grid(rows);
  const bool has_rows = grid.first_row < rows;

  load_rows(shared, params, piece, rows, grid);

  const Results<kConfig> results(params, piece, shared.row_outputs);
  if (Consumers::rank() == Consumers::size() - 1) results.look_ahead(shared.completed);
  DecodeWarp<kConfig> warp(params, shared.row_inputs + (has_rows ? grid.first_row : 0), grid.part);
  for_each_block<kConfig.key_rows>(piece, [&](int first_key) {
    const auto& block = blocks.acquire().block;
    const int keys = lesser(end_key - first_key, kConfig.key_rows);
#pragma unroll 1
    for (int row = grid.first_step * grid.step_keys; row < keys;
         row += grid.depth * grid.step_keys) {
      if constexpr (kConfig.wide) {
        if (has_rows) warp.attend_wide(block, shared.queries, grid.first_row, first_key);
      } else if (!grid.together) {
        if (has_rows) warp.attend(block, row, first_key + row);
      } else if constexpr (WarpGrid<kConfig>::kHasWarpgroups) {
        warp.attend_together(block, row, first_key + row);
      }
    }
    if (first_key + kConfig.key_rows < end_key) blocks.release();
  });

  // The first of the warps that have the same rows adds the others' results to its own.
  auto* handovers = blocks.slot().handovers + Consumers::warp();
  const bool stores = grid.first_step == 0;
  if (grid.depth > 1) {
    Consumers::sync();
    if (!stores && has_rows) warp.hand_over(handovers[-grid.width]);
    Consumers::sync();
  }
  if (stores && has_rows) {
    warp.store(results, grid.first_row, handovers, grid.depth - 1, grid.width);
  }
  publish_to_async_units();
  sync_warp();
  blocks.release();
  results.template merge_if_last<Consumers>(shared.completed);
}

extern "C" __global__ __launch_bounds__(kDecode.threads(), 1) void onepass_decode(
    const __grid_constant__ DecodeParams params) {
  using Shared = DecodeShared<kDecode>;
  extern __shared__ Shared dynamic_shared[];
  Shared& shared = dynamic_shared[0];
  static_assert(sizeof(shared) <= kDecode.shared_bytes());
  static_assert(kDecode.shared_bytes() <= kTarget.shared_bytes(), "the blocks must fit");

  shared.stream.init(params, kDecodeWarps);
  // In this order, because a prefill kernel that runs beside this one does not wait for itself.
  wait_for_previous_kernel();
  let_next_kernel_start();

  if (uniform(thread_index() / kWarpgroupThreads) == 0) {
    shrink_registers<88>();
    shared.stream.produce(params, shared.stages);
  } else {
    grow_registers<208>();
    auto blocks = shared.stream.blocks(shared.stages);
    shared.stream.for_each_piece(
        [&](const Piece& piece) { decode_piece(shared, blocks, params, piece); });
  }
}

}  // namespace onepass::cuda
