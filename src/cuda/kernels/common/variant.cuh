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
// NOLINTBEGIN(readability-static-accessed-through-instance): only some rules' functions are static.
struct MaskRule {
  const VariantParams& params;

  [[nodiscard]] Variant::Rule pattern() const { return {params.sparsity.pattern}; }

  [[nodiscard]] bool sees(const Place& at) const {
    // Both are asked, so that no load waits for a branch.
    const bool by_function = Variant::mask_function(params.mask_tables, at);
    return pattern().sees(at) && by_function;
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
// NOLINTEND(readability-static-accessed-through-instance)

/// Which of a thread's elements the mask shows, when it asks about each itself. It starts with
/// none.
template <int kColumns>
class SeenSlots {
 public:
  /// Asks about `kAtOnce` columns at a time. More hide the latency of loads, but take registers.
  template <int kAtOnce = kColumns, typename PlaceOf>
  void ask(const VariantParams& params, PlaceOf place_of) {
#pragma unroll 1
    for (int first = 0; first < kColumns; first += kAtOnce) {
      unrolled<kAtOnce / 2>([&](int index) {
        const int slot = index / 2;
        const int column = first + Scores::first_column() + Scores::column_offset(slot);
        const bool is_seen = MaskRule{params}.sees(place_of(index % 2, column));
        words_[index % 2] |= (is_seen ? 1U << slot : 0U) << first / 4;
      });
    }
  }

  void hide_others(Accumulator<kColumns>& scores, float hidden = -kInfinity) const {
    scores.for_each([&](float& x, int half, int slot) {
      if ((words_[half] & 1U << slot) == 0) x = hidden;
    });
  }

 private:
  using Scores = Accumulator<kColumns>;
  static_assert(Scores::kSlots <= 32);

  PerRow<unsigned> words_{};
};

/// The same for 16 neighbouring queries, and keys from a multiple of 32 on, with far fewer loads.
/// `place_of(row, column)` counts the warp's rows.
template <int kKeys, typename Rule = Variant::Rule>
class SeenKeys {
 public:
  /// Where the rule has bits, this only starts their loads.
  template <typename PlaceOf>
  void ask(const VariantParams& params, PlaceOf place_of) {
    if constexpr (kHasBits) {
      const Rule rule{params.sparsity.pattern};
      unrolled<2 * kRuns>([&](int index) {
        words_[index] = rule.sees_32_keys(place_of(row_in_warp(index % 2), index / 2 * 32));
      });
    } else {
#pragma unroll 4
      for (int row = 0; row < kWarpRows; ++row) {
        unrolled<kRuns>([&](int run) {
          const bool is_seen = MaskRule{params}.sees(place_of(row, 32 * run + lane_index()));
          words_[run / 2] |= (is_seen ? 1U << run % 2 * kWarpRows : 0U) << row;
        });
      }
    }
  }

  void hide_others(Accumulator<kKeys>& scores, float hidden = -kInfinity) const {
    using Scores = Accumulator<kKeys>;
    if constexpr (kHasBits) {
      // A thread's share of each word fits between its shares of the others.
      PerRow<unsigned> own{};
      unrolled<2 * kRuns>([&](int index) {
        own[index % 2] |= (words_[index] >> Scores::first_column() & 0x03030303U) << index / 2 * 2;
      });
      scores.for_each([&](float& x, int half, int slot) {
        if ((own[half] & 1U << (slot % 8 / 2 * 8 + slot / 8 * 2 + slot % 2)) == 0) x = hidden;
      });
    } else {
      unrolled<8 * ceil_div(kRuns, 2)>([&](int index) {
        const int lane = Scores::first_column() + Scores::column_offset(index % 8);
        const unsigned rows =
            from_lane(static_cast<int>(words_[index / 8]), lane) >> row_in_warp(0);
        unrolled<4>([&](int byte) {
          const int slot = (index / 8 * 2 + byte / 2) * 8 + index % 8;
          if (slot < Scores::kSlots && (rows & 1U << 8 * byte) == 0)
            scores.at(byte % 2, slot) = hidden;
        });
      });
    }
  }

 private:
  static constexpr int kRuns = kKeys / 32;
  static constexpr bool kHasBits =
      !kVariant.mask_function && requires(Rule rule) { rule.sees_32_keys(Place{}); };
  static_assert(!kVariant.sparse || (kKeys % 32 == 0 && kRuns <= 4));

  /// With bits: each run's word for each of the thread's rows. Else each lane asks about one key of
  /// each run, and keeps 16 bits that say which rows see it.
  unsigned words_[2 * greater(kRuns, 1)] = {};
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

/// A 16-bit bias from a tile in shared memory, whose rows are queries. If they all share one row,
/// the tile has only that.
template <int kColumns>
struct BiasFragments {
  Operand<kColumns> pairs;

  /// For the queries from `first_query` of the tile on.
  template <typename Tile>
  static BiasFragments of_queries(const Tile& tile, const Table& table, int first_query) {
    BiasFragments bias;
    const int row = table.size(-2) == 1 ? 0 : first_query + lane_index() % 16;
    const auto address = tile.address_in_row(row, 0, lane_index() / 16);
    unrolled<kColumns / kStepDepth>(
        [&](int step) { bias.pairs.step[step] = load_matrices(address.after(0, step)); });
    return bias;
  }

  /// Transposed, for the keys from `first_key` of the tile on.
  template <typename Tile>
  static BiasFragments of_keys(const Tile& tile, const Table& table, int first_key) {
    BiasFragments bias;
    const int row_step = table.size(-2) == 1 ? 0 : 1;
    const int row = (lane_index() / 16 * 8 + lane_index() % 8) * row_step;
    const auto address = tile.address_in_row(row, first_key / kStepDepth, lane_index() / 8 % 2);
    unrolled<kColumns / kStepDepth>([&](int step) {
      bias.pairs.step[step] =
          load_matrices_transposed(address.after(step * kStepDepth * row_step, 0));
    });
    return bias;
  }

  [[nodiscard]] float at(const Place& /*place*/, int half, int slot) const {
    return widen<kVariant.bias_dtype>(pairs, half, slot);
  }
};

enum class RowsAre : bool { kQueries, kKeys };

/// Dropout's draws for a thread's elements.
template <RowsAre kRows, int kColumns>
class Draws {
 public:
  /// The warp's first row and first column are multiples of 16, and its rows are of one head.
  Draws(const DropoutStream& stream, int first_row, int first_column) : stream_(stream) {
    const int row = first_row + row_in_warp(0);
    unrolled<kSquares>([&](int index) {
      const int column =
          first_column + Scores::first_column() + Scores::column_offset(slot_of(index));
      squares_[index] = kByQuery ? stream.square(row, column) : stream.square(column, row);
    });
  }

  /// Calls `body(half, slot, is_kept)`.
  template <typename Body>
  void for_each(Body body) const {
    unrolled<4 * kSquares>([&](int index) {
      const auto& square = squares_[index / 4];
      const int half = index / 2 % 2;
      const int side = index % 2;
      body(half, slot_of(index / 4) + 2 * side,
           kByQuery ? stream_.keeps(square, half, side) : stream_.keeps(square, side, half));
    });
  }

  void drop_from(Accumulator<kColumns>& probabilities, float kept_weight) const {
    for_each([&](int half, int slot, bool is_kept) {
      float& x = probabilities.at(half, slot);
      x = is_kept ? x * kept_weight : 0;
    });
  }

 private:
  using Scores = Accumulator<kColumns>;
  static constexpr bool kByQuery = kRows == RowsAre::kQueries;
  static constexpr int kSquares = Scores::kSlots / 2;

  static constexpr int slot_of(int square) { return square / 2 * 4 + square % 2; }

  DropoutStream stream_;
  DropoutStream::Square squares_[kSquares];
};

/// The stream of the first head of the first sequence. It reads the seed, so must follow the wait
/// for the kernel before.
inline DropoutStream first_dropout_stream(const VariantParams& params) {
  return kVariant.dropout ? DropoutStream(params.dropout, 0) : DropoutStream();
}

}  // namespace onepass::cuda
