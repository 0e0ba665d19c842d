// The latent kernel: decode for outputs of up to 512 columns, which no warpgroup can hold alone.
//
// One warpgroup loads, one turns a block of keys into probabilities, and two multiply those with
// half of V each. It splits and merges keys as the decode kernel does. docs/decode.md gives its
// bounds. The host defines `kDecode` and the `wgmma` overloads before it includes this file.
#pragma once

#include "cuda/kernels/common/gather.cuh"
#include "cuda/kernels/common/partials.cuh"
#include "cuda/kernels/common/share.cuh"
#include "cuda/kernels/sm90/sync.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

template <DecodeConfig kConfig>
struct LatentShared {
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepth = kConfig.head_dim + (kConfig.latent ? kConfig.value_dim : 0);

  using Queries = SharedTile<kSlabRows, kDepth>;                         // q, then qv.
  using Keys = SharedTile<kKeys, kConfig.head_dim + kConfig.value_dim>;  // k, then v.

  /// One block's result, in the register layout that its writer and its readers share.
  struct Weights {
    Words<4> probabilities[kKeys / kStepDepth][kWarpgroupThreads];
    float correction[kSlabRows];
    Partial::Statistics statistics[kSlabRows];
  };

  Queries queries;
  Keys key_tiles[kConfig.stages];
  Weights weight_slots[1];
  Piece piece_slots[2];  ///< A piece without teams is the end.
  RingBarriers<kConfig.stages> key_barriers;
  RingBarriers<1> weight_barriers;
  RingBarriers<2> piece_barriers;

  PieceList<4> list;
  RowOutputs row_outputs[kSlabRows];
  Team<kWarpgroupThreads, 1> loaders;
  Team<2 * kWarpgroupThreads, 2> accumulators;
  typename Partials<kConfig>::Completed completed;

  auto keys() { return RingCursor(key_tiles, key_barriers); }
  auto weights() { return RingCursor(weight_slots, weight_barriers); }
  auto pieces() { return RingCursor(piece_slots, piece_barriers); }

  void init() {
    if (thread_index() < kWarpThreads && elected()) {
      key_barriers.init(2 * kWarpgroupWarps, kWarpgroupThreads);
      weight_barriers.init(2 * kWarpgroupWarps, kWarpgroupWarps);
      piece_barriers.init(3 * kWarpgroupWarps);
    }
    sync_block();
  }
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

/// Calls `body` with each piece that the loaders publish.
template <typename Shared, typename Body>
void for_each_piece(Shared& shared, Body body) {
#pragma unroll 1
  for (auto pieces = shared.pieces();; pieces.release()) {
    const Piece& piece = pieces.acquire();
    if (uniform(piece.teams.end) == 0) return;
    body(piece);
    sync_warp();
  }
}

template <DecodeConfig kConfig>
void load_pieces(LatentShared<kConfig>& shared, const DecodeParams& params) {
  constexpr int kKeys = kConfig.key_rows;
  constexpr int kWarpKeys = kKeys / kWarpgroupWarps;
  constexpr int kKeyChunks = kConfig.head_dim / 8;
  constexpr int kValueChunks = kConfig.value_dim / 8;
  const int warp = uniform(thread_index() / kWarpThreads);
  const Pages& pages = params.planner.batch.pages;
  auto pieces = shared.pieces();
  auto keys = shared.keys();

  const auto publish = [&](const Piece& piece) {
    if (warp != 0) return;
    Barrier& filled = pieces.reserve();
    pieces.slot() = piece;
    sync_warp();
    filled.arrive();
    pieces.advance();
  };

  const auto load_block = [&](const Piece& piece, int first_key) {
    const KeyPlace place(pages, piece.sequence.keys, piece.keys,
                         first_key + warp * kWarpKeys + lane_index() % kWarpKeys);
    const char* k = place.row_in<char>(pages, params.k.bytes, piece.kv_head);
    const char* v = place.row_in<char>(pages, params.v.bytes, piece.kv_head);
    if constexpr (kConfig.aligned) {
      // Two blocks are too few to cover the way from memory, so the next one waits in L2.
      prefetch_row<kWarpThreads / kWarpKeys, 2 * kConfig.head_dim>(k, params.k);
      prefetch_row<kWarpThreads / kWarpKeys, 2 * kConfig.value_dim>(v, params.v);
    }
    Barrier& filled = keys.reserve();
    gather_rows<kWarpKeys, 0, kKeyChunks, kConfig.aligned>(keys.slot(), warp * kWarpKeys, k,
                                                           params.k);
    gather_rows<kWarpKeys, kKeyChunks, kValueChunks, kConfig.aligned>(keys.slot(), warp * kWarpKeys,
                                                                      v, params.v);
    if constexpr (!kConfig.aligned) publish_to_async_units();
    filled.arrive_after_copies();
    keys.advance();
  };

  for_each_piece_list(params, shared.list, shared.loaders, [&](int count) {
#pragma unroll 1
    for (int index = 0; index < count; ++index) {
      const Piece& piece = shared.list.pieces[index];
      publish(piece);
      for_each_block<kKeys>(piece, [&](int first_key) { load_block(piece, first_key); });
    }
  });
  publish(Piece{});
}

/// The scoring warpgroup fills the query tile, and each thread learns its two rows.
template <DecodeConfig kConfig>
PerRow<RowInputs> load_queries(LatentShared<kConfig>& shared, const DecodeParams& params,
                               const Piece& piece) {
  using Scorers = Team<kWarpgroupThreads, 3>;
  constexpr int kKeyChunks = kConfig.head_dim / 8;
  const int first_row = Scorers::warp() * kWarpRows;
  const RowInputs own = inputs_of<kConfig>(
      params, piece, params.planner.row_of(piece, first_row + lane_index() % kWarpRows));
  const auto bytes_of_row = [&](const HeadsView& view) {
    return reinterpret_cast<const char*>(own.row_in<unsigned short>(view));
  };
  Scorers::sync();
  gather_rows<kWarpRows, 0, kKeyChunks, true>(shared.queries, first_row, bytes_of_row(params.q),
                                              {.row_bytes = 2 * params.head_dim});
  if constexpr (kConfig.latent) {
    gather_rows<kWarpRows, kKeyChunks, kConfig.value_dim / 8, true>(
        shared.queries, first_row, bytes_of_row(params.qv), {.row_bytes = 2 * params.value_dim});
  }
  end_copy_group();
  wait_for_copies<0>();
  publish_to_async_units();
  Scorers::sync();
  return per_row([&](int half) {
    const auto of_row = [&](auto value) {
      return __builtin_bit_cast(decltype(value),
                                from_lane(__builtin_bit_cast(int, value), row_in_warp(half)));
    };
    return RowInputs{.keys = {of_row(own.keys.begin), of_row(own.keys.end)},
                     .alibi = {of_row(own.alibi.slope), of_row(own.alibi.position)}};
  });
}

template <DecodeConfig kConfig>
void score_pieces(LatentShared<kConfig>& shared, const DecodeParams& params) {
  constexpr int kKeys = kConfig.key_rows;
  auto keys = shared.keys();
  auto weights = shared.weights();
  for_each_piece(shared, [&](const Piece& piece) {
    const PerRow<RowInputs> rows = load_queries(shared, params, piece);
    Softmax softmax(params.scores.to_bits);
    for_each_block<kKeys>(piece, [&](int first_key) {
      Accumulator<kKeys> scores;
      keys.acquire();
      publish_to_async_units();
      multiply_transposed_async(scores, shared.queries,
                                keys.slot().template columns<LatentShared<kConfig>::kDepth>(0));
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
    const auto& tile = keys.acquire();
    publish_to_async_units();
    unrolled<kParts>([&](int part) {
      accumulate_async(
          parts_[part], probabilities,
          tile.template columns<kPart>(kConfig.head_dim + first_column_ + part * kPart));
    });
    for (auto& part : parts_) wait_for<0>(part);
    keys.release();
  }

  void store(const DecodeParams& params, const Piece& piece, const RowOutputs* rows,
             const Partials<kConfig>& partials) {
    unrolled<2>([&](int half) {
      const RowOutputs& row = rows[row_in_slab(half)];
      if (!row.exists()) return;
      const auto [reference, sum] = statistics_[half];
      const int first = first_column_ + Accumulator<kPart>::first_column();
      if (piece.is_whole()) {
        const float factor = row.close(params, reference, sum, first == 0);
        unsigned short* to = row.out(params) + first;
        for_each_pair(half, [&](int offset, float x, float y) {
          if (first + offset >= params.value_dim) return;
          reinterpret_cast<unsigned&>(to[offset]) =
              narrow_pair<kConfig.dtype>(x * factor, y * factor);
        });
      } else {
        float* record = partials.record(row_in_slab(half));
        if (first == 0) Partial::store_statistics(record, kConfig.value_dim, reference, sum);
        for_each_pair(half, [&](int offset, float x, float y) {
          reinterpret_cast<Floats<2>&>(record[first + offset]) = {x, y};
        });
      }
    });
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kColumns = kConfig.value_dim / 2;
  static constexpr int kPart = kConfig.product_columns();
  static constexpr int kParts = kColumns / kPart;

  template <typename Body>
  void for_each_pair(int half, Body body) {
    unrolled<kColumns / 8>([&](int pair) {
      auto& part = parts_[pair / (kPart / 8)];
      const int slot = pair % (kPart / 8) * 2;
      body(8 * pair, part.at(half, slot), part.at(half, slot + 1));
    });
  }

  int first_column_;
  Accumulator<kPart> parts_[kParts]{};
  PerRow<Partial::Statistics> statistics_{};
};

template <DecodeConfig kConfig>
void accumulate_pieces(LatentShared<kConfig>& shared, const DecodeParams& params, int side) {
  auto keys = shared.keys();
  auto weights = shared.weights();
  for_each_piece(shared, [&](const Piece& piece) {
    shared.accumulators.sync();
    if (const int row = shared.accumulators.rank(); row < kSlabRows) {
      shared.row_outputs[row] = outputs_of(params.planner.row_of(piece, row));
    }
    shared.accumulators.sync();
    HalfOutput<kConfig> output(side);
    for_each_block<kConfig.key_rows>(piece, [&](int) { output.accumulate(weights, keys); });
    const Partials<kConfig> partials(params, piece, shared.row_outputs);
    output.store(params, piece, shared.row_outputs, partials);
    if (!piece.is_whole()) partials.arrive_and_merge(shared.completed, shared.accumulators);
  });
}

extern "C" __global__ __launch_bounds__(kDecode.threads(), 1) void onepass_decode(
    const __grid_constant__ DecodeParams params) {
  extern __shared__ LatentShared<kDecode> dynamic_shared[];
  LatentShared<kDecode>& shared = dynamic_shared[0];
  static_assert(sizeof(shared) <= kSharedBytes, "the tiles must fit in shared memory");

  let_next_kernel_start();
  shared.init();
  wait_for_previous_kernel();

  const int warpgroup = uniform(thread_index() / kWarpgroupThreads);
  if (warpgroup == 0) {
    shrink_registers<80>();
    load_pieces(shared, params);
  } else if (warpgroup == 1) {
    shrink_registers<80>();
    score_pieces(shared, params);
  } else {
    grow_registers<176>();
    accumulate_pieces(shared, params, warpgroup - 2);
  }
}

}  // namespace onepass::cuda
