// The latent kernel: decode for outputs of up to 512 columns, which no warpgroup can hold alone.
//
// One warpgroup loads, one turns a block of keys into probabilities, and two multiply those with
// half of V each. It splits and merges keys as the decode kernel does. docs/decode.md gives its
// bounds and schedule.
//
// The host defines `kDecode` and the `wgmma` overloads before it includes this file.
#pragma once

#include "cuda/kernels/common/partials.cuh"
#include "cuda/kernels/common/piece_stream.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

using Scorers = Team<kWarpgroupThreads, 2, /*kFirstThread=*/kWarpgroupThreads>;
using Accumulators = Team<2 * kWarpgroupThreads, 3, /*kFirstThread=*/2 * kWarpgroupThreads>;

template <DecodeConfig kConfig>
struct LatentShared {
  struct Stage {
    KeyBlock<kConfig> block;
  };

  /// One block's result, in the register layout that its writer and its readers share.
  struct Weights {
    Words<4> probabilities[kConfig.key_rows / kStepDepth][kWarpgroupThreads];
    float correction[kSlabRows];
    Statistics statistics[kSlabRows];
  };

  Stage stages[kConfig.stages];
  /// q, and then qv.
  SharedTile<kSlabRows, kConfig.query_columns()> queries;
  Weights weight_slots[1];
  RingBarriers<1> weight_barriers;
  PieceStream<kConfig> stream;
  RowOutputs row_outputs[kSlabRows];
  Completed<kSlabRows> completed;

  auto weights() { return RingCursor(weight_slots, weight_barriers); }
};

/// The scoring warpgroup fills the query tile, and each thread learns its two rows.
template <DecodeConfig kConfig>
PerRow<RowInputs> load_queries(LatentShared<kConfig>& shared, const DecodeParams& params,
                               const Piece& piece) {
  const int first_row = Scorers::warp() * kWarpRows;
  const RowInputs own = inputs_of<kConfig>(
      params, piece, params.planner.row_of(piece, first_row + lane_index() % kWarpRows));
  Scorers::sync();
  load_wide_queries<kConfig>(shared.queries, first_row, own, params);
  publish_to_async_units();
  Scorers::sync();
  return per_row([&](int half) {
    const auto of_row = [&](auto value) { return from_lane(value, row_in_warp(half)); };
    RowInputs row{.keys = {of_row(own.keys.begin), of_row(own.keys.end)},
                  .alibi = {of_row(own.alibi.slope), of_row(own.alibi.position)}};
    if constexpr (!kVariant.is_plain()) {
      row.head = of_row(own.head);
      row.sequence = of_row(own.sequence);
      row.token = of_row(own.token);
    }
    return row;
  });
}

template <DecodeConfig kConfig>
void score_pieces(LatentShared<kConfig>& shared, const DecodeParams& params) {
  constexpr int kKeys = kConfig.key_rows;
  auto keys = shared.stream.blocks(shared.stages);
  auto weights = shared.weights();
  shared.stream.for_each_piece([&](const Piece& piece) {
    const PerRow<RowInputs> rows = load_queries(shared, params, piece);
    Softmax softmax(params.scores.to_bits);
    for_each_block<kKeys>(piece, [&](int first_key) {
      Accumulator<kKeys> scores;
      const auto& block = keys.acquire().block;
      publish_to_async_units();
      multiply_transposed_async(scores, shared.queries, block.scored());
      wait_for<0>(scores);
      keys.advance();  // The accumulators release it.
      finish_scores<kConfig>(scores, params, rows, first_key);
      const PerRow<float> correction = softmax.follow(scores);
      const Operand<kKeys> probabilities = narrow<kConfig.dtype>(scores);

      Barrier& filled = weights.reserve();
      auto& slot = weights.slot();
      unrolled<kKeys / kStepDepth>([&](int step) {
        slot.probabilities[step][thread_index() % kWarpgroupThreads] = probabilities.step[step];
      });
      unrolled<2>([&](int half) {
        slot.correction[row_in_slab(half)] = correction[half];
        slot.statistics[row_in_slab(half)] = {softmax.references()[half], softmax.row_sum(half)};
      });
      sync_warp();
      filled.arrive();
      weights.advance();
    });
  });
}

/// One warpgroup's half of the output's columns.
template <DecodeConfig kConfig>
class HalfOutput {
 public:
  explicit HalfOutput(int side) : first_column_(side * kColumns) {}

  template <typename Weights, typename Keys>
  void accumulate(Weights& weights, Keys& keys) {
    const auto& slot = weights.acquire();
    Operand<kKeys> probabilities;
    unrolled<kKeys / kStepDepth>([&](int step) {
      probabilities.step[step] = slot.probabilities[step][thread_index() % kWarpgroupThreads];
    });
    const auto correction = per_row([&](int half) { return slot.correction[row_in_slab(half)]; });
    statistics_ = per_row([&](int half) { return slot.statistics[row_in_slab(half)]; });
    sync_warp();
    weights.release();

    if (any_lane(correction[0] != 1 || correction[1] != 1)) {
      for (auto& part : parts_) part *= correction;
    }
    const auto& values = keys.acquire().block.values;
    publish_to_async_units();
    unrolled<kParts>([&](int part) {
      accumulate_async(parts_[part], probabilities,
                       values.template columns<kPart>(first_column_ + part * kPart));
    });
    for (auto& part : parts_) wait_for<0>(part);
    keys.release();
  }

  void store(const Results<kConfig>& results) {
    unrolled<2>([&](int half) {
      results.store(row_in_slab(half), statistics_[half], first_column_ + first_of_four(),
                    [&](auto body) {
                      unrolled<kColumns / 16>([&](int i) {
                        body(16 * i, four_columns(parts_[16 * i / kPart], half, 16 * i % kPart));
                      });
                    });
    });
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kColumns = kConfig.value_dim / 2;
  static constexpr int kPart = kConfig.product_columns();
  static constexpr int kParts = kColumns / kPart;

  int first_column_;
  Accumulator<kPart> parts_[kParts]{};
  PerRow<Statistics> statistics_{};
};

template <DecodeConfig kConfig>
void accumulate_pieces(LatentShared<kConfig>& shared, const DecodeParams& params, int side) {
  auto keys = shared.stream.blocks(shared.stages);
  auto weights = shared.weights();
  shared.stream.for_each_piece([&](const Piece& piece) {
    Accumulators::sync();
    if (const int row = Accumulators::rank(); row < kSlabRows) {
      shared.row_outputs[row] = outputs_of(params.planner.row_of(piece, row));
    }
    Accumulators::sync();
    const Results<kConfig> results(params, piece, shared.row_outputs);
    if (Accumulators::rank() == 0) results.look_ahead(shared.completed);
    HalfOutput<kConfig> output(side);
    for_each_block<kConfig.key_rows>(piece, [&](int) { output.accumulate(weights, keys); });
    output.store(results);
    results.template merge_if_last<Accumulators>(shared.completed);
  });
}

extern "C" __global__ __launch_bounds__(kDecode.threads(), 1) void onepass_latent(
    const __grid_constant__ DecodeParams params) {
  extern __shared__ LatentShared<kDecode> dynamic_shared[];
  LatentShared<kDecode>& shared = dynamic_shared[0];
  static_assert(sizeof(shared) <= kSharedBytes, "the tiles must fit in shared memory");

  if (thread_index() == 2 * kWarpThreads)
    shared.weight_barriers.init(2 * kWarpgroupWarps, kWarpgroupWarps);
  shared.stream.init(params, 2 * kWarpgroupWarps);

  const int warpgroup = uniform(thread_index() / kWarpgroupThreads);
  if (warpgroup == 0) {
    shrink_registers<80>();
    shared.stream.produce(params, shared.stages);
  } else if (warpgroup == 1) {
    shrink_registers<64>();
    score_pieces(shared, params);
  } else {
    grow_registers<184>();
    accumulate_pieces(shared, params, warpgroup - 2);
  }
}

}  // namespace onepass::cuda
