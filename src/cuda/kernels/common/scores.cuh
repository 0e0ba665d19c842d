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

/// One block of a work item, as one slab sees it. Under a variant, the slab has one head.
struct SlabBlock {
  const WorkItem& item;
  const Slab& slab;
  int block;
  bool masked;                          ///< By `Visibility`.
  Coverage coverage = Coverage::kFull;  ///< By a sparse mask.

  [[nodiscard]] int warps_first_query() const {
    return slab.queries.begin + row_in_slab(0) - row_in_warp(0);
  }

  /// `row` is one of the warp's. Those not in use copy the last that is.
  [[nodiscard]] Place place_of(const ForwardParams& params, int row, int key) const {
    const int query = lesser(warps_first_query() + row, last_query_of(item, slab));
    return {item.sequence.index, item.first_head, query, key,
            params.planner.visibility.position(item.sequence, query)};
  }
};

/// What a sparse mask shows of a block that it does not show whole. It needs no score, so may come
/// before the product.
template <auto kConfig, int kKeys>
SeenKeys<kKeys> seen_in(const ForwardParams& params, const SlabBlock& at) {
  SeenKeys<kKeys> seen;
  if constexpr (kVariant.sparse) {
    if (at.coverage != Coverage::kPartial) return seen;
    const int first_key = first_key_of<kConfig>(at.item, at.block);
    seen.ask(params.variant,
             [&](int row, int column) { return at.place_of(params, row, first_key + column); });
  }
  return seen;
}

template <auto kConfig, int kKeys, typename Seen>
void apply_masks(Accumulator<kKeys>& scores, const ForwardParams& params, const SlabBlock& at,
                 const Seen& seen, float hidden = -kInfinity) {
  if constexpr (kVariant.sparse) {
    if (at.coverage != Coverage::kFull) seen.hide_others(scores, hidden);
  }
  if (!at.masked) return;
  unrolled<2>([&](int half) {
    const int query = real_row_of(params, at.item, at.slab, half).query;
    hide_outside(scores, half, params.planner.visibility.keys_of(at.item.sequence, query),
                 first_key_of<kConfig>(at.item, at.block), hidden);
  });
}

/// Applies the score options and the masks.
template <auto kConfig, int kKeys, typename Bias, typename Seen>
void finish_scores(Accumulator<kKeys>& scores, const ForwardParams& params, const SlabBlock& at,
                   const Bias& bias, const Seen& seen) {
  const Visibility& visibility = params.planner.visibility;
  const Sequence& sequence = at.item.sequence;
  const auto first_key = [&] { return first_key_of<kConfig>(at.item, at.block); };
  const auto alibi_of_row = [&](int half) {
    const Row row = row_of(params, at.item, at.slab, half);
    return alibi_of(params.scores, visibility, sequence, row.query, row.head);
  };
  const auto place_of = [&](int half, int column) {
    return at.place_of(params, row_in_warp(half), first_key() + column);
  };

  adjust_scores<kConfig>(scores, params, first_key(), place_of, alibi_of_row, bias);
  apply_masks<kConfig>(scores, params, at, seen);
}

template <auto kConfig, int kKeys>
Draws<RowsAre::kQueries, kKeys> draws_for(const ForwardParams& params,
                                          const DropoutStream& first_stream, const SlabBlock& at) {
  const int plane = at.item.sequence.index * params.planner.batch.heads + at.item.first_head;
  return {first_stream.planes_later(plane), at.warps_first_query(),
          first_key_of<kConfig>(at.item, at.block)};
}

}  // namespace onepass::cuda
