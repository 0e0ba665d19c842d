// From q · k to the scores that the softmax takes: softcap, the score function, ALiBi, the bias
// and the masks.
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
void add_alibi(Accumulator<kKeys>& scores, int half, float to_nats, const Visibility& visibility,
               AlibiRow row, int first_key) {
  using Scores = Accumulator<kKeys>;
  const auto spacing = static_cast<float>(visibility.world_size);
  const auto first_distance =
      static_cast<float>(row.position - visibility.rank -
                         Offset{first_key + Scores::first_column()} * visibility.world_size);
  unrolled<Scores::kSlots>([&](int slot) {
    const float distance =
        first_distance - static_cast<float>(Scores::column_offset(slot)) * spacing;
    scores.at(half, slot) =
        fused(scores.at(half, slot), to_nats, -rounded_product(row.slope, magnitude(distance)));
  });
}

/// Applies all that changes a score's value, for rows of queries. `alibi_of_row(half)` is called
/// only under ALiBi, and `bias.at(place, half, slot)` only if there is a bias.
template <auto kConfig, int kKeys, typename Params, typename PlaceOf, typename Alibi, typename Bias>
void adjust_scores(Accumulator<kKeys>& scores, const Params& params, int first_key,
                   PlaceOf place_of, Alibi alibi_of_row, const Bias& bias) {
  using Scores = Accumulator<kKeys>;
  const auto place_at = [&](int half, int slot) {
    return place_of(half, Scores::first_column() + Scores::column_offset(slot));
  };
  if constexpr (kConfig.softcap) cap(scores, params.scores);
  float to_nats = params.scores.bias_scale;
  if constexpr (kVariant.score_function) {
    scores.for_each([&](float& x, int half, int slot) {
      x = user_score(params.variant, place_at(half, slot), x * to_nats);
    });
    to_nats = 1;
  }
  if constexpr (kConfig.alibi) {
    unrolled<2>([&](int half) {
      add_alibi(scores, half, to_nats, params.planner.visibility, alibi_of_row(half), first_key);
    });
    to_nats = 1;
  }
  if constexpr (kVariant.bias) {
    scores.for_each([&](float& x, int half, int slot) {
      x = fused(x, to_nats, bias.at(place_at(half, slot), half, slot));
    });
  }
}

/// One block of a work item, as one slab sees it.
struct SlabBlock {
  const WorkItem& item;
  const Slab& slab;
  int block;
  bool masked;                          ///< By `Visibility`.
  Coverage coverage = Coverage::kFull;  ///< By a sparse mask.
};

/// Applies the score options and the masks.
template <auto kConfig, int kKeys, typename Bias>
void finish_scores(Accumulator<kKeys>& scores, const ForwardParams& params, const SlabBlock& at,
                   const Bias& bias) {
  const Visibility& visibility = params.planner.visibility;
  const Sequence& sequence = at.item.sequence;
  // Spare and padding rows copy the last real row. Their results are dropped, and a row without
  // keys would hold its whole warp to true maxima.
  const auto real_row = [&](int half) {
    const Row row = row_of(params, at.item, at.slab, half);
    return Row{lesser(row.query, lesser(at.slab.queries.end, sequence.queries.length) - 1),
               row.head};
  };
  const auto first_key = [&] { return first_key_of<kConfig>(at.item, at.block); };
  const auto alibi_of_row = [&](int half) {
    const Row row = row_of(params, at.item, at.slab, half);
    return alibi_of(params.scores, visibility, sequence, row.query, row.head);
  };
  const auto place_of = [&](int half, int column) {
    const Row row = real_row(half);
    return Place{sequence.index, row.head, row.query, first_key() + column,
                 visibility.position(sequence, row.query)};
  };

  adjust_scores<kConfig>(scores, params, first_key(), place_of, alibi_of_row, bias);
  if constexpr (kVariant.sparse) {
    if (at.coverage != Coverage::kFull) {
      SeenSlots<kKeys> seen;
      if (at.coverage == Coverage::kPartial) seen.ask_about_keys(params.variant, place_of);
      seen.hide_others(scores);
    }
  }
  if (at.masked) {
    unrolled<2>([&](int half) {
      hide_outside(scores, half, visibility.keys_of(sequence, real_row(half).query), first_key());
    });
  }
}

/// Zeroes the probabilities that dropout drops. The tile has one head.
template <auto kConfig, int kKeys>
void drop(Accumulator<kKeys>& probabilities, const ForwardParams& params,
          const DropoutStream& first_stream, const SlabBlock& at) {
  const int plane = at.item.sequence.index * params.planner.batch.heads + at.item.first_head;
  for_each_choice<RowsAre::kQueries, kKeys>(
      first_stream.planes_later(plane), at.slab.queries.begin + row_in_slab(0) - row_in_warp(0),
      first_key_of<kConfig>(at.item, at.block), [&](int half, int slot, bool is_kept) {
        if (!is_kept) probabilities.at(half, slot) = 0;
      });
}

}  // namespace onepass::cuda
