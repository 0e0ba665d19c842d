// The running softmax of one slab, a block of keys at a time.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <limits>

#include "core/call.hpp"
#include "core/portable/range.hpp"
#include "core/portable/score_options.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/block_mask.hpp"
#include "cpu/kernel/float64_products.hpp"
#include "cpu/kernel/vector.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// Scores lie as (key, row), so a lane always serves the same row and no step but the maximum looks
/// across lanes. With fewer rows than lanes, as in decoding, one vector holds several keys and a
/// row has several lanes.
class Softmax {
 public:
  /// Unless it `is_narrow`, the order of a row's sums does not depend on how many rows there are.
  void start(const Call& call, const BlockMask& mask, bool is_narrow) {
    const int rows = mask.rows();
    call_ = &call;
    mask_ = &mask;
    width_ = is_narrow ? static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows)))
                       : round_up(rows, kLanes);
    keys_per_vector_ = lanes() / width_;
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      store(peak_ + lane, broadcast(kNoPeak));
      store(excess_ + lane, Floats{});
      store(sum_ + lane, Floats{});
    }
    const PerHeadView& slopes = call.scores.alibi_slopes;
    for (int lane = 0; slopes && lane < lanes(); ++lane) {
      const Place& place = mask.place(lesser(lane % width_, rows - 1));
      position_[lane] = place.position - call.visibility.rank;
      slope_[lane] = slopes.at(place.batch, place.head);
    }
  }

  /// Scores for each key: the rows, and padding.
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] int keys_per_vector() const { return keys_per_vector_; }

  /// Turns the products q · k into weights, exp(score - peak), in place. `keys` count from the
  /// start of the mask's block, as the scores do, and fill whole vectors. Given `products`,
  /// it refines the scores that decide a row.
  void exponentiate(float* scores, Range keys, const Float64Products* products) {
    const ScoreOptions& options = call_->scores;
    alignas(64) float bias[kBlockKeys * kSlabRows];
    if (mask_->has_bias()) read_bias(keys, bias);
    const bool needs_mask = mask_->hides_any_of(keys);
    const bool is_plain =
        !needs_mask && !mask_->has_bias() && options.softcap == 0 && !options.alibi_slopes;
    const Block block{products, scores, bias, keys};
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Column column = column_of(scores, keys, lane);
      const Floats peaks =
          is_plain ? scale(column, options.scale)
                   : adjust(column, column_of(bias, keys, lane), lane, keys.begin, needs_mask);
      const Floats block_peak = peak_across(peaks, width_, EveryLane{});
      const Floats old_peak = load(peak_ + lane);
      const Floats peak = raise_to(old_peak, block_peak);
      const Floats old_excess = load(excess_ + lane);
      store(peak_ + lane, peak);
      store(excess_ + lane, peak == old_peak ? old_excess : Floats{});
      const bool is_subtracted = products != nullptr && refine(block, lane, block_peak, old_peak);
      const Floats correction = exp(old_peak - peak + (old_excess - load(excess_ + lane)));
      store(correction_ + lane, correction);
      store(sum_ + lane,
            load(sum_ + lane) * correction + weigh(column, is_subtracted ? Floats{} : peak));
    }
    if (call_->dropout) drop(scores, keys);
  }

  /// The row's greatest score so far.
  [[nodiscard]] double peak(int row) const { return double{peak_[row]} + excess_[row]; }

  /// The factor that brings the row's earlier sums to the peak of the latest block.
  [[nodiscard]] float correction(int row) const { return correction_[row]; }

  /// The rows for which that is not 1, as bits.
  [[nodiscard]] std::uint64_t rows_to_correct() const {
    std::uint64_t rows = 0;
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      rows |= std::uint64_t{lanes_where(load(correction_ + lane) != 1)} << lane;
    }
    return rows & row_bits();
  }

  /// The sum of the row's weights since the sums were cleared.
  [[nodiscard]] double sum(int row) const {
    double total = sum_[row];
    for (int lane = row + width_; lane < kLanes; lane += width_) total += sum_[lane];
    return total;
  }

  void clear_sums() { std::fill_n(sum_, lanes(), 0.0F); }

 private:
  /// Not -inf, so that a row with no key yet never computes -inf minus -inf.
  static constexpr float kNoPeak = std::numeric_limits<float>::lowest();

  /// The vectors of a block that serve the same rows.
  struct Column {
    float* scores;
    Offset stride;
    int vectors;

    float* operator[](int index) const { return scores + index * stride; }
  };

  /// A block's scores, and what they were made from.
  struct Block {
    const Float64Products* products;
    float* scores;
    const float* bias;
    Range keys;
  };

  /// A set of keys for each lane, moved down by the place of the lane's key in its vector.
  struct LaneSets {
    Bits halves[2];

    /// `key` is the first of a vector.
    [[nodiscard]] Ints contain(int key) const { return (halves[key / 32] & 1U << key % 32) != 0; }
  };

  [[nodiscard]] int lanes() const { return greater(width_, kLanes); }

  [[nodiscard]] std::uint64_t row_bits() const { return key_set({.end = mask_->rows()}, 0); }

  [[nodiscard]] Column column_of(float* numbers, Range keys, int lane) const {
    return {.scores = numbers + Offset{keys.begin} * width_ + lane,
            .stride = lanes(),
            .vectors = keys.size() / keys_per_vector_};
  }

  template <KeySet (BlockMask::*kSetOf)(int) const>
  [[nodiscard]] LaneSets lane_sets(int first_lane) const {
    unsigned halves[2][kLanes] = {};
    for (int i = 0; i < lesser(mask_->rows() - first_lane, kLanes); ++i) {
      KeySet set = (mask_->*kSetOf)(first_lane + i);
      for (int lane = i; lane < kLanes; lane += width_, set >>= 1) {
        halves[0][lane] = static_cast<unsigned>(set);
        halves[1][lane] = static_cast<unsigned>(set >> 32);
      }
    }
    return {{load<Bits>(halves[0]), load<Bits>(halves[1])}};
  }

  /// Lays it out as the scores are.
  void read_bias(Range keys, float* to) const {
    alignas(64) float by_row[kSlabRows][kBlockKeys];
    const Range whole = hull_of(key_set(keys, 0), kLanes);
    for (int row = 0; row < width_; ++row) {
      mask_->read_bias(lesser(row, mask_->rows() - 1), whole, by_row[row]);
    }
    if (width_ >= kLanes) {
      return transpose(by_row[0] + whole.begin, kBlockKeys, width_, whole.size(),
                       to + Offset{whole.begin} * width_, width_);
    }
    for (int key = keys.begin; key < keys.end; ++key) {
      for (int row = 0; row < width_; ++row) to[key * width_ + row] = by_row[row][key];
    }
  }

  /// Before the bias. The key lies `ahead` of the query.
  template <typename Real>
  [[gnu::always_inline]] static Real score_of(const ScoreOptions& options, Real product, Real slope,
                                              Real ahead) {
    Real score = product * options.scale;
    if (options.softcap > 0) score = options.softcap * tanh(score / options.softcap);
    if (options.alibi_slopes) score -= slope * (ahead < 0 ? -ahead : ahead);
    return score;
  }

  // This and `adjust` store the scores and return their peak. Subtracting it from the very same
  // rounded numbers makes the ruling weight exactly 1, however large its score.
  static Floats scale(Column column, float factor) {
    // Two maxima take turns, so that neither waits for its last step.
    Floats peaks[2] = {broadcast(-kInfinity), broadcast(-kInfinity)};
#pragma GCC unroll 2
    for (int i = 0; i < column.vectors; ++i) {
      const Floats score = load(column[i]) * factor;
      store(column[i], score);
      const Floats raised = raise_to(peaks[1], score);
      peaks[1] = peaks[0];
      peaks[0] = raised;
    }
    return raise_to(peaks[0], peaks[1]);
  }

  [[nodiscard]] Floats adjust(Column column, Column bias, int lane, int key,
                              bool needs_mask) const {
    const ScoreOptions options = call_->scores;
    const bool has_bias = mask_->has_bias();
    const int key_step = keys_per_vector_;
    const int spacing = call_->visibility.world_size;
    const LaneSets seen =
        needs_mask ? lane_sets<&BlockMask::seen>(lane) : LaneSets{~Bits{}, ~Bits{}};
    Floats slope{};
    Ints origin{};  // The position of the lane's key in the block's first vector, from its query's.
    if (options.alibi_slopes) {
      const Ints keys = mask_->first_key() + lane_numbers(EveryLane{}) / width_;
      origin = keys * spacing - load<Ints>(position_ + lane);
      slope = load(slope_ + lane);
    }
    Floats peak = broadcast(-kInfinity);
    for (int i = 0; i < column.vectors; ++i, key += key_step) {
      Floats score = score_of(options, load(column[i]), slope, to_floats(origin + key * spacing));
      if (has_bias) score += load(bias[i]);
      score = seen.contain(key) ? score : broadcast(-kInfinity);
      store(column[i], score);
      peak = raise_to(peak, score);
    }
    return peak;
  }

  /// A score's rounding error grows with its size, and is its weight's relative error. That shows
  /// in a float32 result where a few large scores decide the row, so those are found again in
  /// float64. Returns true if it subtracted the peaks from the scores, which leaves room for the
  /// new digits.
  bool refine(const Block& block, int first_lane, Floats block_peak, Floats old_peak) {
    constexpr float kHarmlessScore = 8;
    constexpr float kLeastShare = 1.0F / 32;  // It bounds the work on a row of many large scores.
    const Floats peak = load(peak_ + first_lane);
    Floats size = peak > kNoPeak ? raise_to(peak, -peak) : Floats{};
    if (!call_->dropout && lanes_where(size > kHarmlessScore) == 0) return false;
    // A small score may be a sum of large terms, which the peaks of other rows betray.
    if (!call_->batch_invariant) size = peak_across(size, 1, EveryLane{});
    // The share of its row above which a key matters. Dropout may leave a row to any of its keys.
    const Floats shares =
        call_->dropout ? Floats{} : raise_to(broadcast(kLeastShare), kHarmlessScore / size);
    std::uint64_t rows = lanes_where(exp(block_peak - peak) > shares) & (row_bits() >> first_lane);
    if (rows == 0) return false;

    const Column column = column_of(block.scores, block.keys, first_lane);
    for (int i = 0; i < column.vectors; ++i) store(column[i], load(column[i]) - peak);
    const Floats correction = exp(old_peak - peak);
    for (; rows != 0; rows &= rows - 1) {
      const int i = std::countr_zero(rows);
      const float earlier = static_cast<float>(sum(first_lane + i)) * correction[i];
      const float least = std::log(shares[i] * greater(earlier, 1.0F));
      refine_row(block, first_lane + i, least, /*has_new_peak=*/peak[i] != old_peak[i]);
    }
    return true;
  }

  /// Takes the scores above `least`. The peak's error becomes the row's excess, so that its weight
  /// is still exactly 1.
  void refine_row(const Block& block, int row, float least, bool has_new_peak) {
    const Matrix scores{block.scores + row, width_};
    float errors[kBlockKeys];
    KeySet chosen = 0;
    for (int key = block.keys.begin; key < block.keys.end; ++key) {
      chosen |= KeySet{*scores[key] > least} << key;
    }
    for (KeySet rest = chosen; rest != 0; rest &= rest - 1) {
      const int key = std::countr_zero(rest);
      const double error = float64_score(block, row, key) - peak_[row] - *scores[key];
      // Where float32 misses by more, a weight could pass 1 by far.
      errors[key] = std::abs(error) < 0.125 ? static_cast<float>(error) : 0;
      if (!has_new_peak || *scores[key] != 0) continue;
      for (int lane = row; lane < lanes(); lane += width_) excess_[lane] = errors[key];
    }
    for (KeySet rest = chosen; rest != 0; rest &= rest - 1) {
      const int key = std::countr_zero(rest);
      *scores[key] += errors[key] - excess_[row];
    }
  }

  [[nodiscard]] double float64_score(const Block& block, int row, int key) const {
    const ScoreOptions& options = call_->scores;
    const bool has_slope = static_cast<bool>(options.alibi_slopes);
    const int position = (mask_->first_key() + key) * call_->visibility.world_size;
    const auto score =
        score_of<double>(options, block.products->at(key, row), has_slope ? slope_[row] : 0,
                         has_slope ? position - position_[row] : 0);
    return mask_->has_bias() ? score + block.bias[key * width_ + row] : score;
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

  void drop(float* weights, Range keys) const {
    for (int lane = 0; lane < lanes(); lane += kLanes) {
      const Column column = column_of(weights, keys, lane);
      const LaneSets kept = lane_sets<&BlockMask::kept>(lane);
      for (int i = 0; i < column.vectors; ++i) {
        store(column[i],
              kept.contain(keys.begin + i * keys_per_vector_) ? load(column[i]) : Floats{});
      }
    }
  }

  // One entry for each lane.
  alignas(64) float peak_[kSlabRows];
  float excess_[kSlabRows];  ///< What the peak lacks of its score in float64, where that is known.
  float sum_[kSlabRows];
  float correction_[kSlabRows];
  float slope_[kSlabRows];
  int position_[kSlabRows];  ///< From that of key 0.

  const Call* call_;
  const BlockMask* mask_;
  int width_;
  int keys_per_vector_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
