// One warp of the decode kernel: 16 query rows against a few keys at a time.
//
// A narrow cache is widened in registers. `ldmatrix` deals out units of 16 bits whatever they hold,
// so a unit's values reach the tensor cores in another order than they lie in. For K, the queries
// are put in the same order. For V, the output's columns are put back when they are stored.
#pragma once

#include "cuda/kernels/common/narrow_types.cuh"
#include "cuda/kernels/common/partials.cuh"
#include "cuda/kernels/common/piece_stream.cuh"
#include "cuda/kernels/common/softmax.cuh"
#include "cuda/kernels/sm80/products.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

template <DecodeConfig kConfig>
class DecodeWarp {
 public:
  static constexpr int kOwnColumns = kConfig.value_dim / kConfig.value_parts();

  /// `rows` are the warp's 16, and `part` says which of the output's columns it has.
  DecodeWarp(const DecodeParams& params, const RowInputs* rows, int part)
      : params_(params),
        part_(part),
        rows_(rows + row_in_warp(0)),
        softmax_(params.scores.to_bits) {
    if constexpr (!kConfig.wide) unrolled<2>([&](int half) { load_queries(half); });
  }

  /// Takes the keys from `row` of the block on. The first of them is `first_key`.
  void attend(const KeyBlock<kConfig>& block, int row, int first_key) {
    Scores scores = multiply_keys(block, row);
    absorb(scores, block, row, first_key);
  }

  /// Takes a whole block, for queries that lie in shared memory from `first_row` on.
  template <typename Queries>
  void attend_wide(const KeyBlock<kConfig>& block, const Queries& queries, int first_row,
                   int first_key) {
    Scores scores[1];
    multiply_transposed<kType>(scores, queries, first_row, block.scored());
    absorb(scores[0], block, 0, first_key);
  }

  /// Takes 64 keys, with the other warps of the warpgroup. A tile of many rows is bound by
  /// arithmetic, and Hopper's `wgmma` is four times as fast on the same registers.
  void attend_together(const KeyBlock<kConfig>& block, int row, int first_key) {
    Accumulator<kConfig.warpgroup_keys()> scores;
    publish_to_async_units();
    multiply_transposed_async(scores, queries_, block.keys.from_row(row));
    wait_for<0>(scores);
    finish_scores<kConfig>(scores, params_, {{rows_[0], rows_[8]}}, first_key);
    correct(softmax_.follow(scores));
    auto probabilities = narrow<kType>(scores);
    accumulate_async(output_, probabilities, block.values.from_row(row));
    wait_for<0>(output_);
  }

  /// Calls `store(row, statistics, first_column, for_each_four)` for the thread's two rows, with
  /// the arguments of `Record::store`. The warp's first row is `first_row`.
  template <typename Store>
  void store(int first_row, Store store) {
    output_ *= weight_unit_;
    unrolled<2>([&](int half) {
      const int first =
          part_ * kOwnColumns + (kPer == 1 ? first_of_four() : 2 * kPer * lane_in_quad());
      const Statistics statistics{softmax_.references()[half], softmax_.row_sum(half)};
      store(first_row + row_in_warp(half), statistics, first, [&](auto body) {
        unrolled<kOwnColumns / 16>([&](int i) {
          if constexpr (kPer == 1) {
            body(16 * i, four_columns(output_, half, 16 * i));
          } else {
            // Of every 8 * kPer columns, the lane has 2 * kPer neighbours.
            const int chunk = 2 * i / kPer;
            const int offset = 4 * i % (2 * kPer);
            const auto at = [&](int j) {
              return output_.at(half,
                                2 * (chunk * kPer + (offset + j) % kPer) + (offset + j) / kPer);
            };
            body(chunk * 8 * kPer + offset, Floats<4>{at(0), at(1), at(2), at(3)});
          }
        });
      });
    });
  }

 private:
  static constexpr DType kType = kConfig.dtype;
  static constexpr int kPer = values_per_unit(kConfig.cache_dtype);
  static constexpr int kKeys = kConfig.step_keys;
  static constexpr int kKeySteps = kConfig.key_units() / kStepDepth;
  static constexpr int kValueSteps = kConfig.value_units() / kConfig.value_parts() / kStepDepth;
  /// A probability times a value's scale may lie outside float16's range.
  static constexpr bool kTracksWeights = kConfig.has_token_scales() && kType == DType::kFloat16;

  using Scores = Accumulator<kKeys>;
  using Output = Accumulator<kOwnColumns>;

  void absorb(Scores& scores, const KeyBlock<kConfig>& block, int row, int first_key) {
    if constexpr (kConfig.has_token_scales()) scale_columns(scores, block.key_scales + row);
    finish_scores<kConfig>(scores, params_, {{rows_[0], rows_[8]}}, first_key);

    PerRow<float> correction = softmax_.follow(scores);
    if constexpr (kConfig.has_token_scales()) scale_columns(scores, block.value_scales + row);
    if constexpr (kTracksWeights) normalise_weights(scores, correction);
    correct(correction);
    multiply_values(narrow<kType>(scores), block, row);
  }

  void correct(const PerRow<float>& factor) {
    if (any_lane(factor[0] != 1 || factor[1] != 1)) output_ *= factor;
  }

  void load_queries(int half) {
    const auto* row = rows_[8 * half].template row_in<QueryElement<kConfig>>(params_.q);
    unrolled<2 * kKeySteps>([&](int chunk) {
      // The lane's two units of this chunk of K meet these values.
      const int column = (4 * chunk + lane_in_quad()) * 2 * kPer;
      Words<kPer> values{};
      if (row != nullptr && column < params_.head_dim) {
        if constexpr (kConfig.float8_queries) {
          const auto bytes = reinterpret_cast<const Words<kPer / 2>&>(row[column]);
          unrolled<kPer>([&](int i) {
            values.word[i] = widen_float8_pair<kType>(bytes.word[i / 2] >> i % 2 * 16);
          });
        } else {
          values = reinterpret_cast<const Words<kPer>&>(row[column]);
        }
      }
      unrolled<kPer>([&](int j) {
        const unsigned first = values.word[j / 2];
        const unsigned second = values.word[(kPer + j) / 2];
        unsigned& pair = queries_.step[chunk / 2 * kPer + j].word[chunk % 2 * 2 + half];
        pair = pick_bytes(first, second, j % 2 == 0 ? 0x5410 : 0x7632);
        if (kPer == 1) pair = first;
      });
    });
  }

  /// product[column + 8 j] += left[j * kLeftStride] · the j-th values of two words of the cache.
  template <int kLeftStride, int kProductStride>
  static void multiply_units(float* product, const Words<4>* left, unsigned low, unsigned high) {
    const auto lows = widen<kConfig.cache_dtype, kType>(low);
    const auto highs = widen<kConfig.cache_dtype, kType>(high);
    unrolled<kPer>([&](int j) {
      mma<kType>(product + 4 * j * kProductStride, left[j * kLeftStride], lows.word[j],
                 highs.word[j]);
    });
  }

  [[nodiscard]] Scores multiply_keys(const KeyBlock<kConfig>& block, int row) const {
    Scores scores{};
    const auto keys = block.keys.right_step_address(row, 0);
    unrolled<kKeySteps>([&](int step) {
      unrolled<kKeys / 16>([&](int piece) {
        const Words<4> k = load_matrices(keys.after(16 * piece, step));
        unrolled<2>([&](int i) {
          multiply_units<1, 0>(&scores.value[8 * piece + 4 * i], &queries_.step[step * kPer],
                               k.word[2 * i], k.word[2 * i + 1]);
        });
      });
    });
    return scores;
  }

  void multiply_values(const Operand<kKeys>& weights, const KeyBlock<kConfig>& block, int row) {
    const auto values = block.values.step_address(row, part_ * kValueSteps);
    unrolled<kKeys / 16>([&](int piece) {
      unrolled<kValueSteps>([&](int step) {
        const Words<4> v = load_matrices_transposed(values.after(16 * piece, step));
        unrolled<2>([&](int i) {
          multiply_units<0, 1>(&output_.value[4 * kPer * (2 * step + i)], &weights.step[piece],
                               v.word[2 * i], v.word[2 * i + 1]);
        });
      });
    });
  }

  static void scale_columns(Scores& scores, const float* scales) {
    scores.for_each([&](float& x, int, int slot) {
      x *= scales[Scores::first_column() + Scores::column_offset(slot)];
    });
  }

  /// Keeps each row's output in units of its largest weight so far.
  void normalise_weights(Scores& weights, PerRow<float>& correction) {
    constexpr float kSmallest = 0x1p-120F;
    Scores sizes = weights;
    sizes.for_each([](float& x, int, int) { x = magnitude(x); });
    const PerRow<float> largest = sizes.row_maxima();
    PerRow<float> inverse;
    unrolled<2>([&](int half) {
      const float before = weight_unit_[half] * correction[half];
      weight_unit_[half] = maximum(maximum(before, largest[half]), kSmallest);
      inverse[half] = reciprocal(weight_unit_[half]);
      correction[half] = before == weight_unit_[half] ? 1 : before * inverse[half];
    });
    weights *= inverse;
  }

  const DecodeParams& params_;
  int part_;
  Operand<kConfig.head_dim> queries_;
  const RowInputs* rows_;  ///< The thread's upper row, in shared memory.
  Softmax softmax_;
  PerRow<float> weight_unit_{{1, 1}};
  Output output_{};
};

}  // namespace onepass::cuda
