// The running softmax of one slab, a block of keys at a time.
#pragma once

#include <bit>
#include <limits>
#include <utility>

#include "core/call.hpp"
#include "core/portable/range.hpp"
#include "core/portable/score_options.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/vector.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// Scores lie as (key, row), so a lane always serves the same row and no step but the maximum looks
/// across lanes. With fewer rows than lanes, as in decoding, one vector holds several keys and a
/// row has several lanes.
class Softmax {
 public:
  struct Row {
    Range keys;        ///< Those that it sees.
    int position = 0;  ///< From that of key 0.
    float slope = 0;
  };

  /// With `one_lane_each`, the order of a row's sums does not depend on how many rows there are.
  void start(int rows, bool one_lane_each) {
    width_ = rows < kLanes && !one_lane_each
                 ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))
                 : round_up(rows, kLanes);
    for (int row = rows; row < width_; ++row) describe(row, {});
    for (int lane = 0; lane < lanes(); ++lane) {
      // Not -inf, so that a row with no key yet never computes -inf minus -inf.
      peak_[lane] = std::numeric_limits<float>::lowest();
      sum_[lane] = 0;
      key_offset_[lane] = lane / width_;
    }
  }

  void describe(int row, const Row& description) {
    for (int lane = row; lane < lanes(); lane += width_) {
      begin_[lane] = description.keys.begin;
      end_[lane] = description.keys.end;
      position_[lane] = description.position;
      slope_[lane] = description.slope;
    }
  }

  /// Scores for each key: the rows, and padding.
  [[nodiscard]] int width() const { return width_; }

  /// Turns the products q · k for `keys` into weights, exp(score - peak), in place.
  void exponentiate(float* scores, Range keys, bool needs_mask, const Call& call) {
    const ScoreOptions& options = call.scores;
    const int keys_per_vector = lanes() / width_;
    needs_mask = needs_mask || keys.size() % keys_per_vector != 0;
    const bool is_plain = !needs_mask && options.softcap == 0 && !options.alibi_slopes;
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Column column{.scores = scores + lane,
                          .stride = lanes(),
                          .vectors = ceil_div(keys.size(), keys_per_vector)};
      const Floats block_peak =
          is_plain ? scale(column, options.scale)
                   : adjust(column, lane, keys, options, call.visibility.world_size);
      const Floats old_peak = load(peak_ + lane);
      const Floats peak = raise_to(old_peak, peak_across(block_peak, width_, EveryLane{}));
      const Floats correction = exp(old_peak - peak);
      store(peak_ + lane, peak);
      store(correction_ + lane, correction);
      store(sum_ + lane, load(sum_ + lane) * correction + weigh(column, peak));
    }
  }

  /// The row's greatest score so far.
  [[nodiscard]] float peak(int row) const { return peak_[row]; }

  /// The factor that brings the row's earlier sums to the peak of the latest block.
  [[nodiscard]] float correction(int row) const { return correction_[row]; }

  /// The sum of the row's weights since this was last called.
  double take_sum(int row) {
    double sum = 0;
    for (int lane = row; lane < lanes(); lane += width_) sum += std::exchange(sum_[lane], 0.0F);
    return sum;
  }

 private:
  static constexpr float kHidden = -std::numeric_limits<float>::infinity();

  /// The vectors of a block that serve the same rows.
  struct Column {
    float* scores;
    Offset stride;
    int vectors;

    float* operator[](int index) const { return scores + index * stride; }
  };

  [[nodiscard]] int lanes() const { return greater(width_, kLanes); }

  // This and `adjust` store the scores and return their peak. Subtracting it from the very same
  // rounded numbers makes the ruling weight exactly 1, however large its score.
  static Floats scale(Column column, float factor) {
    Floats peak = broadcast(kHidden);
    for (int i = 0; i < column.vectors; ++i) {
      const Floats score = load(column[i]) * factor;
      store(column[i], score);
      peak = raise_to(peak, score);
    }
    return peak;
  }

  [[nodiscard]] Floats adjust(Column column, int lane, Range keys, ScoreOptions options,
                              int key_spacing) const {
    const int keys_per_vector = lanes() / width_;
    const auto begin = load<Ints>(begin_ + lane);
    const auto row_end = load<Ints>(end_ + lane);
    const Ints end = row_end < keys.end ? row_end : keys.end + Ints{};
    const auto position = load<Ints>(position_ + lane);
    const Floats slope = load(slope_ + lane);
    Ints key = keys.begin + load<Ints>(key_offset_ + lane);
    Floats peak = broadcast(kHidden);
    for (int i = 0; i < column.vectors; ++i, key += keys_per_vector) {
      Floats score = load(column[i]) * options.scale;
      if (options.softcap > 0) score = options.softcap * tanh(score / options.softcap);
      if (options.alibi_slopes) {
        const Ints ahead = key * key_spacing - position;
        const Ints distance = ahead < 0 ? -ahead : ahead;
        score -= slope * __builtin_convertvector(distance, Floats);
      }
      score = key < begin ? broadcast(kHidden) : score;
      score = key < end ? score : broadcast(kHidden);
      store(column[i], score);
      peak = raise_to(peak, score);
    }
    return peak;
  }

  /// Returns the sum of the weights.
  static Floats weigh(Column column, Floats peak) {
    Floats sum{};
    for (int i = 0; i < column.vectors; ++i) {
      const Floats weight = exp(load(column[i]) - peak);
      store(column[i], weight);
      sum += weight;
    }
    return sum;
  }

  // One entry for each lane.
  alignas(64) float peak_[kSlabRows];
  float sum_[kSlabRows];
  float correction_[kSlabRows];
  float slope_[kSlabRows];
  int begin_[kSlabRows];
  int end_[kSlabRows];
  int position_[kSlabRows];
  int key_offset_[kSlabRows];  ///< Which of its vector's keys the lane holds.
  int width_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
