// From q · k to the scores that the softmax takes: softcap, ALiBi and the mask.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

/// Sets to `hidden` each score of one row whose key is not in `keys`. It selects and does not add,
/// so a hidden score may be anything.
template <int kKeys>
void hide_outside(Accumulator<kKeys>& scores, int half, Range keys, int first_key,
                  float hidden = -kInfinity) {
  using Scores = Accumulator<kKeys>;
  const int begin = Scores::slots_before(keys.begin - first_key);
  const int end = Scores::slots_before(keys.end - first_key);
  // One instruction turns a byte of this word into predicates, which halves the cost of comparing.
  unrolled<ceil_div(Scores::kSlots, 32)>([&](int word) {
    const unsigned visible = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
    unrolled<32>([&](int bit) {
      const int slot = 32 * word + bit;
      if (slot < Scores::kSlots && (visible & 1U << bit) == 0) scores.at(half, slot) = hidden;
    });
  });
}

template <int kKeys>
void cap(Accumulator<kKeys>& scores, const ScoreParams& options) {
  scores.for_each([&](float& x, int, int) { x = hyperbolic_tangent(x * options.tanh_scale); });
}

struct AlibiRow {
  float slope = 0;
  int position = 0;
};

inline AlibiRow alibi_of(const ScoreParams& options, const Visibility& visibility,
                         const Sequence& sequence, int query, int head) {
  const bool has_slope = options.alibi_slopes && sequence.keys.length > 0;
  return {.slope = has_slope ? options.alibi_slopes.at(sequence.index, head) : 0.0F,
          .position = visibility.position(sequence, query)};
}

/// Takes one row's scores to nats, and subtracts the slope times each key's distance.
template <int kKeys>
void add_alibi(Accumulator<kKeys>& scores, int half, const ScoreParams& options,
               const Visibility& visibility, AlibiRow row, int first_key) {
  using Scores = Accumulator<kKeys>;
  const auto spacing = static_cast<float>(visibility.world_size);
  const auto first_distance =
      static_cast<float>(row.position - visibility.rank -
                         Offset{first_key + Scores::first_column()} * visibility.world_size);
  unrolled<Scores::kSlots>([&](int slot) {
    const float distance =
        first_distance - static_cast<float>(Scores::column_offset(slot)) * spacing;
    scores.at(half, slot) = fused(scores.at(half, slot), options.bias_scale,
                                  -rounded_product(row.slope, magnitude(distance)));
  });
}

/// Applies the score options, and the mask if `masked`, to one block of a work item.
template <ForwardConfig kConfig, int kKeys>
void finish_scores(Accumulator<kKeys>& scores, const ForwardParams& params, const WorkItem& item,
                   const Slab& slab, int block, bool masked) {
  const Visibility& visibility = params.planner.visibility;
  if constexpr (kConfig.softcap) cap(scores, params.scores);
  if constexpr (kConfig.alibi) {
    unrolled<2>([&](int half) {
      const Row row = row_of(params, item, slab, half);
      add_alibi(scores, half, params.scores, visibility,
                alibi_of(params.scores, visibility, item.sequence, row.query, row.head),
                first_key_of<kConfig>(item, block));
    });
  }
  if (masked) {
    // Spare and padding rows copy the last real row. Their results are dropped, and a row without
    // keys would hold its whole warp to true maxima.
    const int last_query = lesser(slab.queries.end, item.sequence.queries.length) - 1;
    unrolled<2>([&](int half) {
      const int query = lesser(row_of(params, item, slab, half).query, last_query);
      hide_outside(scores, half, visibility.keys_of(item.sequence, query),
                   first_key_of<kConfig>(item, block));
    });
  }
}

}  // namespace onepass::cuda
