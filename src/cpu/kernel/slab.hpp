// Attention for up to `kSlabRows` query rows: some tokens, each with heads that share one KV head.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/call.hpp"
#include "core/portable/planner.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/softmax.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kBlockKeys = 64;

/// Widened rows of K and V, and room for one slab's scores against them.
struct KeyBlock {
  alignas(64) float k[(kBlockKeys + kLanes) * kMaxHeadDim];  // `dot_products` reads past the end.
  float v[kBlockKeys * kMaxHeadDim];
  float scores[kBlockKeys * kSlabRows];
  Range keys;
};

class Slab {
 public:
  void start(const Call& call, const WorkItem& item, int heads, Range tokens) {
    call_ = &call;
    item_ = &item;
    heads_ = heads;
    tokens_ = tokens;
    reach_ = call.visibility.reach(item.sequence, tokens);
    const Range used{.begin = tokens.begin,
                     .end = lesser(tokens.end, item.sequence.queries.length)};
    rows_ = reach_.any.empty() ? 0 : used.size() * heads;
    key_width_ = round_up(call.head_dim, kLanes);
    value_width_ = round_up(call.value_dim, kLanes);
    unsettled_blocks_ = 0;
    has_totals_ = false;
    if (rows_ == 0) return;
    softmax_.start(rows_);
    describe_rows();
    load_queries();
  }

  void attend(KeyBlock& block) {
    const Range keys{.begin = greater(block.keys.begin, reach_.any.begin),
                     .end = lesser(block.keys.end, reach_.any.end)};
    if (keys.empty()) return;
    const int skipped = keys.begin - block.keys.begin;
    multiply_queries(block.k + skipped * key_width_, keys.size(), block.scores);
    softmax_.exponentiate(block.scores, keys, !reach_.all.contains(keys), call_->scores);
    if (unsettled_blocks_ > 0) correct_partial();
    multiply({.a = block.scores,
              .a_row_stride = 1,
              .a_depth_stride = softmax_.width(),
              .b = block.v + skipped * value_width_,
              .c = partial_,
              .rows = rows_,
              .depth = keys.size(),
              .width = value_width_,
              .accumulate = unsettled_blocks_ > 0});
    if (++unsettled_blocks_ == kBlocksInFloat32) settle();
  }

  /// Writes every row, padding included.
  void finish() {
    static constexpr double kZeros[kMaxHeadDim] = {};
    if (unsettled_blocks_ > 0) settle();
    const Span& span = item_->sequence.queries;
    const Rows out(call_->out, call_->dtype, call_->value_dim, span);
    for (int row = 0; row < tokens_.size() * heads_; ++row) {
      const int head = head_of(row);
      const double sink = call_->scores.sinks ? call_->scores.sinks.at(0, head) : kNoSink;
      double lse = sink;
      if (row >= rows_ || total_sum_[row] == 0) {
        out.write(token_of(row), head, kZeros, 0);
      } else {
        const double peak = total_peak_[row];
        const double top = greater(peak, sink);
        const double key_share = relative_weight(peak, top);
        const double sum = total_sum_[row] * key_share + relative_weight(sink, top);
        out.write(token_of(row), head, total_ + row * value_width_, key_share / sum);
        lse = top + std::log(sum);
      }
      if (call_->lse.data == nullptr) continue;
      *call_->lse.row<float>(span.batch, span.first_row + token_of(row), head) =
          static_cast<float>(lse);
    }
  }

 private:
  /// Longer sums go on in float64, so the error does not grow with the number of keys.
  static constexpr int kBlocksInFloat32 = 16;
  static constexpr double kNoSink = -std::numeric_limits<double>::infinity();

  /// exp(score - top), also where both are infinite.
  static double relative_weight(double score, double top) {
    return score == top ? 1 : std::exp(score - top);
  }

  [[nodiscard]] int token_of(int row) const { return tokens_.begin + row / heads_; }
  [[nodiscard]] int head_of(int row) const { return item_->first_head + row % heads_; }

  /// Too few rows to fill a vector, so the product with K spreads the dims over the lanes instead.
  [[nodiscard]] bool is_narrow() const { return softmax_.width() < kLanes; }

  void describe_rows() {
    const Sequence& sequence = item_->sequence;
    const PerHeadView& slopes = call_->scores.alibi_slopes;
    for (int row = 0; row < rows_; ++row) {
      softmax_.describe(row, {.keys = call_->visibility.keys_of(sequence, token_of(row)),
                              .position = call_->visibility.position(sequence, token_of(row)),
                              .slope = slopes ? slopes.at(sequence.index, head_of(row)) : 0});
    }
  }

  void load_queries() {
    const Rows q(call_->q, call_->dtype, call_->head_dim, item_->sequence.queries);
    const Offset width = softmax_.width();
    // `partial_` is free until the first block.
    float* by_row = is_narrow() ? queries_ : partial_;
    for (int row = 0; row < rows_; ++row) {
      q.read({.begin = token_of(row), .end = token_of(row) + 1}, head_of(row),
             by_row + row * key_width_);
    }
    std::fill(by_row + rows_ * key_width_, by_row + width * key_width_, 0.0F);
    if (!is_narrow()) transpose(by_row, width, key_width_, queries_);
  }

  void multiply_queries(const float* keys, int count, float* scores) const {
    const int width = softmax_.width();
    if (is_narrow()) return dot_products(keys, count, queries_, width, key_width_, scores);
    multiply({.a = keys,
              .a_row_stride = key_width_,
              .a_depth_stride = 1,
              .b = queries_,
              .c = scores,
              .rows = count,
              .depth = call_->head_dim,
              .width = width});
  }

  void correct_partial() {
    const Offset width = value_width_;
    for (int row = 0; row < rows_; ++row) {
      const float correction = softmax_.correction(row);
      if (correction == 1) continue;
      float* sums = partial_ + row * width;
      for (int dim = 0; dim < width; dim += kLanes)
        store(sums + dim, load(sums + dim) * correction);
    }
  }

  /// Moves the float32 sums into the float64 totals.
  void settle() {
    for (int row = 0; row < rows_; ++row) {
      const float* partial = partial_ + row * value_width_;
      double* total = total_ + row * value_width_;
      const double peak = softmax_.peak(row);
      if (has_totals_) {
        const double correction = std::exp(total_peak_[row] - peak);
        for (int dim = 0; dim < value_width_; ++dim)
          total[dim] = total[dim] * correction + partial[dim];
        total_sum_[row] = total_sum_[row] * correction + softmax_.take_sum(row);
      } else {
        for (int dim = 0; dim < value_width_; ++dim) total[dim] = partial[dim];
        total_sum_[row] = softmax_.take_sum(row);
      }
      total_peak_[row] = peak;
    }
    unsettled_blocks_ = 0;
    has_totals_ = true;
  }

  alignas(64) float queries_[kSlabRows * kMaxHeadDim];  ///< (dim, row), or (row, dim) if narrow.
  float partial_[kSlabRows * kMaxHeadDim];  ///< (row, dim): weights · V over the unsettled blocks.
  double total_[kSlabRows * kMaxHeadDim];   ///< The same over the settled ones.
  double total_sum_[kSlabRows];
  double total_peak_[kSlabRows];
  Softmax softmax_;

  const Call* call_;
  const WorkItem* item_;
  Range tokens_;
  Visibility::Reach reach_;
  Offset key_width_;
  Offset value_width_;
  int heads_;
  int rows_;  ///< Those to compute. They come before the padding.
  int unsettled_blocks_;
  bool has_totals_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
