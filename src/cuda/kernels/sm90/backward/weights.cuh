// From k · q to probabilities, given each query's LSE. Rows are keys here, and columns queries.
#pragma once

#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/sm90/backward/state.cuh"

namespace onepass::cuda {

/// One warpgroup's keys in one step.
struct KeyRows {
  const KeyItem& item;
  int slab;
  int sweep;
  int step;
  bool masked;

  [[nodiscard]] int key(int half) const {
    return item.keys.begin + slab * kSlabRows + row_in_slab(half);
  }
};

/// A key past the sequence's length is hidden too: its score of 0 may lie far above LSE.
template <int kQueries>
void hide_unseen(Accumulator<kQueries>& weights, const KeyPlanner& planner, const KeyRows& rows) {
  const Sequence& sequence = rows.item.sequence;
  const int first_query = planner.step(rows.item, rows.sweep, rows.step).queries.begin;
  unrolled<2>([&](int half) {
    const Range queries = planner.visibility().queries_of(sequence, rows.key(half));
    const int end = rows.key(half) < sequence.keys.length ? queries.end : 0;
    hide_outside(weights, half, {.begin = queries.begin, .end = end}, first_query, /*hidden=*/0);
  });
}

/// ALiBi's bias in one step, as a binary exponent.
template <int kQueries>
class AlibiBias {
 public:
  AlibiBias(const BackwardParams& params, const KeyRows& rows) {
    const Sequence& sequence = rows.item.sequence;
    const KeyStep step = params.planner.step(rows.item, rows.sweep, rows.step);
    const int query = step.queries.begin + Accumulator<kQueries>::first_column();
    if (params.alibi_slopes) slope_ = params.alibi_slopes.at(sequence.index, step.head) / -kLn2;
    distance_ =
        static_cast<float>(params.planner.visibility().position(sequence, query) - rows.key(0));
  }

  [[nodiscard]] float at(int half, int slot) const {
    const int further = Accumulator<kQueries>::column_offset(slot) - 8 * half;
    return slope_ * magnitude(distance_ + static_cast<float>(further));
  }

 private:
  float slope_ = 0;
  float distance_ = 0;  ///< Of the thread's first query from its first key.
};

/// Turns `scores` into the weights of dV if the kernel sums it, and else into those of dS. With
/// `two_weights`, returns those of dS.
template <BackwardConfig kConfig, int kQueries>
Operand<kQueries> weigh(Accumulator<kQueries>& scores,
                        const typename PerQuery<kQueries>::Held& lse_bits,
                        const BackwardParams& params, const KeyRows& rows) {
  const GradientScales& scales = params.scales;
  const AlibiBias<kQueries> bias(params, rows);
  Accumulator<kQueries> capped{};
  lse_bits.for_each(scores, [&](float& x, float lse, int half, int slot) {
    const float score = kConfig.softcap ? hyperbolic_tangent(x * scales.to_tanh) : x;
    const float exponent = score * scales.to_bits - lse;
    x = power_of_two(kConfig.alibi ? exponent + bias.at(half, slot) : exponent);
    if constexpr (kConfig.softcap) {
      (kConfig.sums_dv ? capped.at(half, slot) : x) = x * (1 - score * score);
    }
  });
  // Masking last also keeps ptxas from putting the exponentials off until they are used.
  if (rows.masked) {
    hide_unseen(scores, params.planner, rows);
    if constexpr (kConfig.two_weights()) hide_unseen(capped, params.planner, rows);
  }
  return narrow<kConfig.dtype>(capped);
}

}  // namespace onepass::cuda
