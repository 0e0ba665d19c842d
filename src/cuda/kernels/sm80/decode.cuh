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
  /// A piece's last block makes way for the warps' results.
  union Stage {
    KeyBlock<kConfig> block;
    Handover<kConfig.handed_rows(), kConfig.value_dim> handover;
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

  bool solo;      ///< This warp takes the whole piece.
  bool together;  ///< Each warpgroup takes its steps as one.
  int step_keys;
  int depth = 1;
  int width = kPlaces;  ///< Neighbouring warps that take the same steps, for other rows.
  int part = 0;
  int first_step = 0;
  int first_row = 0;
  int first_entry = 0;  ///< Of the tile's rows, in the block's tables.

  WarpGrid(int rows, int keys, bool is_solo)
      : solo(is_solo),
        together(kConfig.works_together(rows)),
        step_keys(together ? kConfig.warpgroup_keys() : kConfig.step_keys) {
    const int warp = Consumers::warp();
    if (solo) {
      first_entry = warp * kWarpRows;
      return;
    }
    while (!kConfig.invariant && !kConfig.wide && width > 1 &&
           depth * step_keys < lesser(keys, kConfig.key_rows) && 2 * rows <= width * kWarpRows) {
      depth *= 2;
      width /= 2;
    }
    part = kConfig.value_parts() > 1 ? warp / kPlaces : 0;
    first_step = warp % kPlaces * depth / kPlaces;
    first_row = (warp & (width - 1)) * kWarpRows;
  }
};

/// Whether one warp takes the piece alone. The time of a small piece is a chain of latencies, which
/// only other pieces can overlap.
template <DecodeConfig kConfig>
bool is_solo(const DecodeParams& params, const Piece& piece) {
  if (kConfig.value_parts() > 1 || !params.has_many_tasks) return false;
  return any_lane(piece.is_whole() && piece.tile_rows() <= kWarpRows &&
                  piece.keys.end - piece.first_key <= kConfig.key_rows);
}

/// Finds where each of the piece's `rows` comes from and goes to.
template <DecodeConfig kConfig>
void load_rows(DecodeShared<kConfig>& shared, const DecodeParams& params, const Piece& piece,
               int rows, const WarpGrid<kConfig>& grid) {
  const auto sync = [&] { grid.solo ? sync_warp() : Consumers::sync(); };
  sync();
  if (const int index = grid.solo ? lane_index() : Consumers::rank();
      index < round_up(rows, kWarpRows)) {
    const QueryRow row = params.planner.row_of(piece, index);
    shared.row_inputs[grid.first_entry + index] = inputs_of<kConfig>(params, piece, row);
    shared.row_outputs[grid.first_entry + index] = outputs_of(row);
  }
  sync();

  if constexpr (kConfig.wide) {
    if (grid.first_row < rows && grid.part == 0) {
      load_wide_queries<kConfig>(shared.queries, grid.first_row,
                                 shared.row_inputs[grid.first_row + lane_index() % kWarpRows],
                                 params);
    }
    Consumers::sync();
  }
}

/// Stores the sum of the results of the warps that have the same rows, and frees the last block.
template <DecodeConfig kConfig, typename Blocks>
void store_piece(DecodeWarp<kConfig>& warp, const WarpGrid<kConfig>& grid, int rows, Blocks& blocks,
                 const Results<kConfig>& results, float to_bits) {
  if (kConfig.handed_rows() == 1 || grid.depth == 1) {
    sync_warp();
    blocks.release_for(grid.solo ? kDecodeWarps : 1);
    if (grid.first_row < rows)
      warp.store(grid.first_row, [&](auto... row) { results.store(row...); });
    return;
  }
  auto& handover = blocks.slot().handover;
  Consumers::sync();
  warp.store(grid.first_row, [&](int row, auto... parts) {
    if (!any_lane(row < rows)) return;
    handover.at(grid.first_step, grid.depth, row).store(row < rows, parts...);
  });
  Consumers::sync();
  handover.template add_up<Consumers>(
      rows, grid.depth, to_bits, [&](int row, Statistics total, int first, const Floats<4>& sum) {
        results.store(row, total, first, [&](auto body) { body(0, sum); });
      });
  publish_to_async_units();
  sync_warp();
  blocks.release();
}

template <DecodeConfig kConfig, typename Blocks>
void decode_piece(DecodeShared<kConfig>& shared, Blocks& blocks, const DecodeParams& params,
                  const Piece& piece, bool solo) {
  const int rows = uniform(piece.tile_rows());
  const int end_key = uniform(piece.keys.end);
  const WarpGrid<kConfig> grid(rows, end_key - uniform(piece.first_key), solo);
  const bool has_rows = grid.first_row < rows;

  load_rows(shared, params, piece, rows, grid);

  const Results<kConfig> results(params, piece, shared.row_outputs + grid.first_entry);
  if (Consumers::rank() == Consumers::size() - 1) results.look_ahead(shared.completed);
  DecodeWarp<kConfig> warp(
      params, shared.row_inputs + grid.first_entry + (has_rows ? grid.first_row : 0), grid.part);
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

  store_piece(warp, grid, rows, blocks, results, params.scores.to_bits);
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
  if (uniform(thread_index() / kWarpgroupThreads) == 0) {
    shrink_registers<88>();
    shared.stream.produce(params, shared.stages);
  } else {
    grow_registers<208>();
    auto blocks = shared.stream.blocks(shared.stages);
    bool solo = false;
    shared.stream.for_each_piece([&](const Piece& piece) {
      const bool was_solo = solo;
      solo = is_solo<kDecode>(params, piece);
      if (solo && !was_solo) Consumers::sync();  // Others may still read the tables.
      // A warp keeps to one stage, since it must see every lap of a stage that it waits for.
      if (solo && blocks.index() != Consumers::warp()) return blocks.advance();
      decode_piece(shared, blocks, params, piece, solo);
    });
  }
}

}  // namespace onepass::cuda
