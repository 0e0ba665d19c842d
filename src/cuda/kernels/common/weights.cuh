// From k · q to probabilities, given each query's LSE, and from there to the scores' gradients.
// Rows are keys here, and columns queries.
#pragma once

#include "cuda/kernels/common/key_rows.cuh"
#include "cuda/kernels/common/query_statistics.cuh"
#include "cuda/kernels/common/scores.cuh"

namespace onepass::cuda {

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

/// Turns `scores` into probabilities, or if the kernel needs only the weights of dS, into those:
/// the probabilities times the scores' slopes. With `two_weights`, returns those of dS. All
/// count in `weight_unit()`s.
template <BackwardConfig kConfig, int kQueries, typename Bias>
Operand<kQueries> weigh(Accumulator<kQueries>& scores,
                        const typename PerQuery<kQueries>::Held& lses, const Bias& bias,
                        const SeenSlots<kQueries>& seen, const BackwardParams& params,
                        const KeyRows& rows) {
  const GradientScales& scales = params.scales;
  const AlibiBias<kQueries> alibi(params, rows);
  const StepPlaces places(params.planner, rows);
  Accumulator<kQueries> sloped{};
  lses.for_each(scores, [&](float& x, float lse, int half, int slot) {
    const float score = kConfig.softcap ? hyperbolic_tangent(x * scales.to_tanh) : x;
    float slope = kConfig.softcap ? 1 - score * score : 1;
    float exponent = score * scales.to_bits - lse;
    if constexpr (kVariant.in_nats()) {
      const Place place = places.of_slot(half, slot);
      float nats = score * scales.to_nats;
      slope *= user_derivative(params.variant, place, nats);
      nats = user_score(params.variant, place, nats);
      if constexpr (kVariant.bias) nats += bias.at(place, half, slot);
      exponent = (nats - lse) * (1 / kLn2) + kConfig.weight_bits();
    }
    x = power_of_two(kConfig.alibi ? exponent + alibi.at(half, slot) : exponent);
    if constexpr (kConfig.is_sloped() && kConfig.sums_dk) {
      (kConfig.two_weights() ? sloped.at(half, slot) : x) = x * slope;
    }
  });
  // Masking last also keeps ptxas from putting the exponentials off until they are used.
  if (rows.masked) {
    hide_unseen(scores, params.planner, rows);
    if constexpr (kConfig.two_weights()) hide_unseen(sloped, params.planner, rows);
  }
  if (kVariant.sparse && rows.is_partial) {
    seen.hide_others(scores, /*hidden=*/0);
    if constexpr (kConfig.two_weights()) seen.hide_others(sloped, /*hidden=*/0);
  }
  return narrow<kConfig.dtype>(sloped);
}

/// From a narrowed probability that dropout keeps to the weight that the forward pass gave V.
template <BackwardConfig kConfig>
float weight_scale(const BackwardParams& params) {
  return (kVariant.dropout ? params.variant.dropout.scale : 1) * kConfig.weight_unit();
}

/// Turns `gradients` from dP into dS, and writes the bias's share. `factors` are dS's weights.
template <BackwardConfig kConfig, int kQueries>
void differentiate(Accumulator<kQueries>& gradients,
                   const typename PerQuery<kQueries>::Held& deltas,
                   const Operand<kQueries>& probabilities, const Operand<kQueries>& factors,
                   const KeptSlots<kQueries>& kept, const BackwardParams& params,
                   const KeyRows& rows) {
  const BiasGradient<kConfig> dbias(params, rows);
  deltas.for_each(gradients, [&](float& x, float delta, int half, int slot) {
    x = kept.has(half, slot) ? x * weight_scale<kConfig>(params) : 0;
    dbias.write(half, slot, (x - delta) * widen<kConfig.dtype>(probabilities, half, slot));
    x = (x - delta) * widen<kConfig.dtype>(factors, half, slot);
  });
}

}  // namespace onepass::cuda
