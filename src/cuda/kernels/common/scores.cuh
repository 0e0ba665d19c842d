// From q · k to the scores that the softmax takes: softcap, ALiBi and the mask.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

/// Sets to `hidden` each score whose column is outside its row's range. It selects and does not
/// add, so a hidden score may be anything.
template <int kKeys>
void hide_outside(Accumulator<kKeys>& scores, int half, Range columns, float hidden = -kInfinity) {
  using Scores = Accumulator<kKeys>;
  const int begin = Scores::slots_before(columns.begin);
  const int end = Scores::slots_before(columns.end);
  // One instruction turns a byte of this word into predicates, which halves the cost of comparing.
  unrolled<ceil_div(Scores::kSlots, 32)>([&](int word) {
    const unsigned visible = low_bits(end - 32 * word) & ~low_bits(begin - 32 * word);
    unrolled<32>([&](int bit) {
      const int slot = 32 * word + bit;
      if (slot < Scores::kSlots && (visible & 1U << bit) == 0) scores.at(half, slot) = hidden;
    });
  });
}

/// scores = scale * scores - slope * |position - column|.
template <int kKeys>
void add_alibi(Accumulator<kKeys>& scores, int half, float scale, float slope, int position) {
  using Scores = Accumulator<kKeys>;
  const auto distance = static_cast<float>(position - Scores::first_column());
  unrolled<Scores::kSlots>([&](int slot) {
    const float bias =
        slope * magnitude(distance - static_cast<float>(Scores::column_offset(slot)));
    scores.at(half, slot) = scores.at(half, slot) * scale - bias;
  });
}

/// Applies the score options, and the mask if `masked`, to one block of a work item.
template <ForwardConfig kConfig, int kKeys>
void finish_scores(Accumulator<kKeys>& scores, const ForwardParams& params, const WorkItem& item,
                   const Slab& slab, int block, bool masked) {
  const ScoreParams& options = params.scores;
  const Visibility& visibility = params.planner.visibility;

  if constexpr (kConfig.softcap) {
    scores.for_each([&](float& x, int, int) { x = hyperbolic_tangent(x * options.tanh_scale); });
  }
  if constexpr (kConfig.alibi) {
    unrolled<2>([&](int half) {
      const Row row = row_of(params, item, slab, half);
      const float slope = options.alibi_slopes && !item.keys.empty()
                              ? options.alibi_slopes.at(item.sequence.index, row.head)
                              : 0.0F;
      add_alibi(scores, half, options.bias_scale, slope,
                visibility.position(item.sequence, row.query) - item.keys.begin -
                    block * kConfig.key_rows);
    });
  }
  if (masked) {
    const int first_key = item.keys.begin + block * kConfig.key_rows;
    // Spare and padding rows copy the last real row. Their results are dropped, and a row without
    // keys would hold its whole warp to true maxima.
    const int last_query = lesser(slab.queries.end, item.sequence.queries.length) - 1;
    unrolled<2>([&](int half) {
      const int query = lesser(row_of(params, item, slab, half).query, last_query);
      const Range keys = visibility.keys_of(item.sequence, query);
      hide_outside(scores, half, {.begin = keys.begin - first_key, .end = keys.end - first_key});
    });
  }
}

}  // namespace onepass::cuda
