// A variant's mask, score function, bias and dropout, for a warp's accumulator. Patterns and the
// caller's functions come in the same way: as members of `ChosenVariant` that take a `Place`.
//
// `place_of(half, column)` gives the `Place` of an element, so rows may be queries or keys.
#pragma once

#include "cuda/kernels/common/shared_tile.cuh"
#include "cuda/kernels/common/widen.cuh"
#include "cuda/kernels/variant_params.cuh"

namespace onepass::cuda {

using Variant = ChosenVariant<void>;
constexpr VariantConfig kVariant = Variant::kConfig;

/// The pattern and the mask function together.
struct MaskRule {
  const VariantParams& params;

  [[nodiscard]] Variant::Rule pattern() const { return {params.sparsity.pattern}; }

  [[nodiscard]] bool sees(const Place& at) const {
    return pattern().sees(at) && Variant::mask_function(params.mask_tables, at);
  }

  /// Nothing is known of a function, so it is asked about each score.
  [[nodiscard]] Coverage coverage(const Patch& patch) const {
    const Coverage of_pattern = pattern().coverage(patch);
    if (!kVariant.mask_function || of_pattern == Coverage::kHidden) return of_pattern;
    bool any_seen = false;
    bool all_seen = of_pattern == Coverage::kFull;
    Place at = patch.first;
    for (; at.query < patch.queries().end && (all_seen || !any_seen); ++at.query, ++at.position) {
      for (at.key = patch.first.key; at.key < patch.keys().end; ++at.key) {
        const bool is_seen = Variant::mask_function(params.mask_tables, at);
        any_seen |= is_seen;
        all_seen &= is_seen;
      }
    }
    return coverage_of(any_seen, all_seen);
  }
};

/// Which of a thread's elements the mask shows: one word for each row. It starts with none.
template <int kColumns>
class SeenSlots {
 public:
  /// Asks about `kAtOnce` columns at a time. More hide the latency of loads, but take registers.
  template <int kAtOnce = 32, typename PlaceOf>
  void ask(const VariantParams& params, PlaceOf place_of) {
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kAtOnce) {
      unrolled<kAtOnce / 2>([&](int index) {
        const int slot = index / 2;
        const int column = first + Scores::first_column() + Scores::column_offset(slot);
        const bool is_seen = MaskRule{params}.sees(place_of(index % 2, column));
        words_[index % 2] |= (is_seen ? 1U << bit_of(slot) : 0U) << bit_of(first / 4);
      });
    }
  }

  /// The same where columns are keys, from a multiple of 32 on.
  template <typename PlaceOf, typename Rule = Variant::Rule>
  void ask_about_keys(const VariantParams& params, PlaceOf place_of) {
    if constexpr (!kVariant.mask_function && requires(Rule rule) { rule.sees_32_keys(Place{}); }) {
      unrolled<2 * kColumns / 32>([&](int index) {
        const int run = index / 2;
        const Rule rule{params.sparsity.pattern};
        const unsigned keys = rule.sees_32_keys(place_of(index % 2, 32 * run));
        words_[index % 2] |= (keys >> Scores::first_column() & 0x03030303U) << 2 * run;
      });
    } else {
      ask(params, place_of);
    }
  }

  void hide_others(Accumulator<kColumns>& scores, float hidden = -kInfinity) const {
    scores.for_each([&](float& x, int half, int slot) {
      if ((words_[half] & 1U << bit_of(slot)) == 0) x = hidden;
    });
  }

 private:
  using Scores = Accumulator<kColumns>;
  static_assert(Scores::kSlots <= 32);

  /// The order in which a shift and a mask leave a thread's share of 32 columns.
  static constexpr int bit_of(unsigned slot) {
    return static_cast<int>(slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2);
  }

  PerRow<unsigned> words_{};
};

inline float user_score(const VariantParams& params, const Place& at, float score) {
  return Variant::score_function(params.score_tables, at, score);
}

inline float user_derivative(const VariantParams& params, const Place& at, float score) {
  return Variant::derivative(params.score_tables, at, score);
}

/// A bias read straight from global memory, which any type and layout allows.
struct BiasElements {
  const Table& bias;

  [[nodiscard]] float at(const Place& place, int /*half*/, int /*slot*/) const {
    return bias.number<kVariant.bias_dtype>(place.batch, place.head, place.query, place.key);
  }
};

/// A 16-bit bias from a tile in shared memory, whose rows are queries.
template <int kColumns>
struct BiasFragments {
  Operand<kColumns> pairs;

  /// For the queries from `first_query` of the tile on.
  template <typename Tile>
  static BiasFragments of_queries(const Tile& tile, int first_query) {
    BiasFragments bias;
    const auto address = tile.step_address(first_query, 0);
    unrolled<kColumns / kStepDepth>(
        [&](int step) { bias.pairs.step[step] = load_matrices(address.after(0, step)); });
    return bias;
  }

  /// Transposed, for the keys from `first_key` of the tile on.
  template <typename Tile>
  static BiasFragments of_keys(const Tile& tile, int first_key) {
    BiasFragments bias;
    const auto address = tile.right_step_address(0, first_key / kStepDepth);
    unrolled<kColumns / kStepDepth>([&](int step) {
      bias.pairs.step[step] = load_matrices_transposed(address.after(step * kStepDepth, 0));
    });
    return bias;
  }

  [[nodiscard]] float at(const Place& /*place*/, int half, int slot) const {
    return widen<kVariant.bias_dtype>(pairs, half, slot);
  }
};

enum class RowsAre : bool { kQueries, kKeys };

/// Calls `body(half, slot, is_kept)` for each of the thread's elements. The warp's first row and
/// first column are multiples of 16, and its rows are of one head.
template <RowsAre kRows, int kColumns, typename Body>
void for_each_choice(const DropoutStream& stream, int first_row, int first_column, Body body) {
  using Scores = Accumulator<kColumns>;
  constexpr bool kByQuery = kRows == RowsAre::kQueries;
  const int row = first_row + row_in_warp(0);
  unrolled<Scores::kSlots / 2>([&](int index) {
    const int slot = index / 2 * 4 + index % 2;
    const int column = first_column + Scores::first_column() + Scores::column_offset(slot);
    const auto square = kByQuery ? stream.square(row, column) : stream.square(column, row);
    unrolled<4>([&](int corner) {
      const int half = corner / 2;
      const int side = corner % 2;
      body(half, slot + 2 * side,
           kByQuery ? stream.keeps(square, half, side) : stream.keeps(square, side, half));
    });
  });
}

/// The stream of the first head of the first sequence. It reads the seed, so must follow the wait
/// for the kernel before.
inline DropoutStream first_dropout_stream(const VariantParams& params) {
  return kVariant.dropout ? DropoutStream(params.dropout, 0) : DropoutStream();
}

}  // namespace onepass::cuda
