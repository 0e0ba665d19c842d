// The LSE and the deltas of a backward step's queries.
#pragma once

#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/variant.cuh"

namespace onepass::cuda {

/// One number for each query of a step. Those that a thread needs for 16 queries are neighbours.
template <int kQueries>
class PerQuery {
 public:
  struct alignas(16) Four {
    float of_slot[4];
  };

  void set(int query, float value) {
    numbers_[query / 16][query / 2 % 4].of_slot[query / 8 % 2 * 2 + query % 2] = value;
  }

  /// A thread's share. That for the first 64 queries is in its registers.
  class Held {
   public:
    explicit Held(const PerQuery& all) : all_(all) {
      unrolled<kHeldGroups>([&](int group) { held_[group] = all.numbers_[group][lane_in_quad()]; });
    }

    /// Calls `body(value, number, half, slot)`, where the columns of `matrix` are the queries.
    template <typename Body>
    void for_each(Accumulator<kQueries>& matrix, Body body) const {
      unrolled<kQueries / 16>([&](int group) {
        const Four four = group < kHeldGroups ? held_[group] : all_.numbers_[group][lane_in_quad()];
        unrolled<8>([&](int index) {
          const int half = index / 4;
          const int slot = 4 * group + index % 4;
          body(matrix.at(half, slot), four.of_slot[index % 4], half, slot);
        });
      });
    }

   private:
    static constexpr int kHeldGroups = lesser(kQueries / 16, 4);

    const PerQuery& all_;
    Four held_[kHeldGroups];
  };

 private:
  Four numbers_[kQueries / 16][4];
};

/// Those of a step's first query, in global memory.
struct StatisticsRows {
  const float* lse;
  const float* deltas;

  static StatisticsRows of(const BackwardParams& params, const Span& span, const KeyStep& step) {
    const int first = step.queries.begin;
    return {params.lse.row<float>(span.batch, span.first_row + first, step.head),
            params.deltas + params.query_sums.numbers.row(span, step.head, first)};
  }
};

/// A step's LSE and deltas on their way to shared memory, dealt over a warp's lanes. The
/// deltas get there in `weight_unit()`s.
template <BackwardConfig kConfig>
class StepStatistics {
 public:
  StepStatistics(const BackwardParams& params, StatisticsRows rows, int queries) {
    const float* lse = rows.lse + lane_index() * params.lse.token_stride;
    unrolled<kRounds>([&](int round) {
      const int offset = round * kWarpThreads;
      const bool exists = lane_index() + offset < queries;
      lse_[round] = exists ? lse[offset * params.lse.token_stride] : -kInfinity;
      deltas_[round] = exists ? rows.deltas[lane_index() + offset] : 0;
    });
  }

  template <typename Slot>
  void write_to(Slot& slot) const {
    unrolled<kRounds>([&](int round) {
      const int query = round * kWarpThreads + lane_index();
      if (kQueries < kWarpThreads && query >= kQueries) return;
      const bool is_blind = lse_[round] == -kInfinity;
      slot.lse.set(query, is_blind ? kInfinity : offset_for(lse_[round]));
      // A blind query's dLSE may be NaN.
      slot.deltas.set(query, is_blind ? 0 : deltas_[round] * kConfig.weight_unit());
    });
    sync_warp();
  }

 private:
  static constexpr int kQueries = kConfig.query_rows;
  static constexpr int kRounds = ceil_div(kQueries, kWarpThreads);

  /// What `weigh` subtracts from a score. It stays in nats where a bias could make bits overflow.
  static float offset_for(float lse) {
    return kVariant.in_nats() ? lse : lse * (1 / kLn2) - kConfig.weight_bits();
  }

  float lse_[kRounds];
  float deltas_[kRounds];
};

}  // namespace onepass::cuda
