// The five products of the backward pass, for one block of keys and one of queries.
#pragma once

#include <algorithm>
#include <span>
#include <utility>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/rows.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// The rows of one sequence in a tensor without pages.
class SequenceRows {
 public:
  SequenceRows(const HeadsView& view, DType dtype, int dims, const Span& span)
      : rows_(view, dtype, dims), span_(span) {}

  [[nodiscard]] int width() const { return rows_.width(); }

  /// At most `kSlabRows` tokens.
  void read(Range tokens, int head, float* to) const {
    Slot slots[kSlabRows];
    for (int i = 0; i < tokens.size(); ++i) slots[i] = slot_of(tokens.begin + i);
    rows_.read(std::span(slots, tokens.size()), head, to, width());
  }

  template <typename Real>
  void write(int token, int head, const Real* from, double factor) const {
    rows_.write(slot_of(token), head, from, factor);
  }

 private:
  [[nodiscard]] Slot slot_of(int token) const { return {span_.batch, span_.first_row + token}; }

  Rows rows_;
  Span span_;
};

/// Widened rows of q and dout in one head, and what else a block of keys needs to know of them.
struct QueryBlock {
  struct Row {
    Range keys;  ///< Those that it sees.
    int position;
    float lse;
    float delta;
  };

  alignas(64) float q[kSlabRows * kMaxBackwardHeadDim];
  float dout[kSlabRows * kMaxBackwardHeadDim];
  Row rows[kSlabRows];
  int count;
  float slope;
  float* dq;  ///< The rows' sums in the workspace.

  void load(const BackwardPass& pass, const Sequence& sequence, Range tokens, int head) {
    const Call& call = pass.call.forward;
    const Span& span = sequence.queries;
    SequenceRows(call.q, call.dtype, call.head_dim, span).read(tokens, head, q);
    SequenceRows(pass.call.dout, call.dtype, call.value_dim, span).read(tokens, head, dout);
    count = tokens.size();
    slope = call.scores.alibi_slopes ? call.scores.alibi_slopes.at(sequence.index, head) : 0;
    dq = pass.dq.at(span, tokens.begin, head);
    for (int token = tokens.begin; token < tokens.end; ++token) {
      rows[token - tokens.begin] = {
          .keys = call.visibility.keys_of(sequence, token),
          .position = call.visibility.position(sequence, token),
          .lse = *call.lse.row<float>(span.batch, span.first_row + token, head),
          .delta = *pass.delta.at(span, token, head)};
    }
  }
};

/// Sums dk and dv for a block of keys. Scores lie as (row, key), so K and V are transposed once and
/// the many blocks of queries never are.
class KeyGradients {
 public:
  static constexpr int kKeys = kSlabRows;

  void start(const BackwardCall& call, const KeyTask& item, Range keys) {
    const Call& forward = call.forward;
    const Span& span = item.sequence.keys;
    call_ = &call;
    item_ = &item;
    keys_ = keys;
    used_ = {.begin = keys.begin, .end = lesser(keys.end, span.length)};
    width_ = round_up(used_.size(), kLanes);
    dk_.start(used_.size(), round_up(forward.head_dim, kLanes));
    dv_.start(used_.size(), round_up(forward.value_dim, kLanes));
    if (item.queries().empty()) return;
    // `k_` holds V's rows on their way.
    read_transposed({forward.v, forward.dtype, forward.value_dim, span}, k_, v_transposed_);
    read_transposed({forward.k, forward.dtype, forward.head_dim, span}, k_, k_transposed_);
  }

  /// Adds to dk and dv, and to the queries' dq.
  void add(const QueryBlock& queries) {
    Range rows{.end = used_.empty() ? 0 : queries.count};
    while (!rows.empty() && queries.rows[rows.begin].keys.end <= used_.begin) ++rows.begin;
    while (!rows.empty() && queries.rows[rows.end - 1].keys.begin >= used_.end) --rows.end;
    if (rows.empty()) return;

    const Call& forward = call_->forward;
    const float* q = queries.q + rows.begin * dk_.width();
    const float* dout = queries.dout + rows.begin * dv_.width();
    multiply_rows(q, rows.size(), forward.head_dim, k_transposed_, probabilities_);
    multiply_rows(dout, rows.size(), forward.value_dim, v_transposed_, dscores_);
    for (int row = 0; row < rows.size(); ++row) {
      differentiate_softmax(queries.rows[rows.begin + row], queries.slope, row * width_);
    }
    dv_.add(probabilities_, width_, dout, rows.size());
    dk_.add(dscores_, width_, q, rows.size());
    multiply({.a = dscores_,
              .a_row_stride = width_,
              .a_depth_stride = 1,
              .b = k_,
              .c = queries.dq + rows.begin * dk_.width(),
              .rows = rows.size(),
              .depth = used_.size(),
              .width = dk_.width(),
              .accumulate = true});
  }

  /// Writes every row, padding included.
  void finish() {
    const Call& forward = call_->forward;
    const Span& span = item_->sequence.keys;
    const int head = item_->kv_head;
    dk_.write({call_->dk, forward.dtype, forward.head_dim, span}, keys_, head,
              forward.scores.scale);
    dv_.write({call_->dv, forward.dtype, forward.value_dim, span}, keys_, head, 1);
  }

 private:
  static constexpr int kElements = kKeys * kMaxBackwardHeadDim;

  /// A (key, dim) sum over blocks of queries.
  class Sum {
   public:
    void start(int keys, int width) {
      keys_ = keys;
      width_ = width;
      unsettled_blocks_ = 0;
      has_total_ = false;
    }

    [[nodiscard]] Offset width() const { return width_; }

    /// Adds weightsᵀ · rows.
    void add(const float* weights, Offset weight_stride, const float* rows, int count) {
      if (unsettled_blocks_ == kBlocksInFloat32) settle();
      multiply({.a = weights,
                .a_row_stride = 1,
                .a_depth_stride = weight_stride,
                .b = rows,
                .c = partial_,
                .rows = keys_,
                .depth = count,
                .width = width_,
                .accumulate = unsettled_blocks_++ > 0});
    }

    void write(const SequenceRows& to, Range keys, int head, float factor) {
      static constexpr float kZeros[kMaxBackwardHeadDim] = {};
      const int summed = unsettled_blocks_ > 0 ? keys_ : 0;
      if (has_total_) settle();
      for (int row = 0; row < keys.size(); ++row) {
        if (row >= summed) {
          to.write(keys.begin + row, head, kZeros, 0);
        } else if (has_total_) {
          to.write(keys.begin + row, head, total_ + row * width_, factor);
        } else {
          to.write(keys.begin + row, head, partial_ + row * width_, factor);
        }
      }
    }

   private:
    /// Longer sums go on in float64, so the error does not grow with the number of queries.
    static constexpr int kBlocksInFloat32 = 32;

    void settle() {
      if (!std::exchange(has_total_, true)) std::fill_n(total_, keys_ * width_, 0);
      for (Offset i = 0; i < keys_ * width_; ++i) total_[i] += partial_[i];
      unsettled_blocks_ = 0;
    }

    alignas(64) float partial_[kElements];
    double total_[kElements];
    Offset width_;
    int keys_;
    int unsettled_blocks_;
    bool has_total_;
  };

  void read_transposed(const SequenceRows& from, float* rows, float* transposed) const {
    const Offset dims = from.width();
    from.read(used_, item_->kv_head, rows);
    std::fill(rows + used_.size() * dims, rows + width_ * dims, 0.0F);
    transpose(rows, width_, dims, transposed);
  }

  void multiply_rows(const float* rows, int count, int dims, const float* transposed,
                     float* products) const {
    multiply({.a = rows,
              .a_row_stride = round_up(dims, kLanes),
              .a_depth_stride = 1,
              .b = transposed,
              .c = products,
              .rows = count,
              .depth = dims,
              .width = width_});
  }

  /// Turns one row's q · k into probabilities, and its dout · v into the gradients of the scores
  /// before their softcap.
  void differentiate_softmax(QueryBlock::Row row, float slope, Offset first) {
    const float scale = call_->forward.scores.scale;
    const float softcap = call_->forward.scores.softcap;
    const bool needs_mask = !row.keys.contains(used_);
    Ints key = used_.begin + lane_numbers(EveryLane{});
    for (Offset i = first; i < first + width_; i += kLanes, key += kLanes) {
      Floats score = load(probabilities_ + i) * scale;
      Floats dscore = load(dscores_ + i) - row.delta;
      if (softcap > 0) {
        const Floats squashed = tanh(score / softcap);
        score = softcap * squashed;
        dscore *= 1 - squashed * squashed;
      }
      if (slope != 0) {
        const Ints distance = key < row.position ? row.position - key : key - row.position;
        score -= slope * __builtin_convertvector(distance, Floats);
      }
      // Rounding can leave a ruling score just above LSE.
      const Floats exponent = score - row.lse;
      Floats probability = exp(exponent > 0 ? Floats{} : exponent);
      if (needs_mask) {
        probability = key < row.keys.begin ? Floats{} : probability;
        probability = key < row.keys.end ? probability : Floats{};
      }
      store(probabilities_ + i, probability);
      store(dscores_ + i, probability * dscore);
    }
  }

  alignas(64) float k_[kElements];  ///< (key, dim)
  float k_transposed_[kElements];
  float v_transposed_[kElements];
  float probabilities_[kSlabRows * kKeys];  ///< (row, key). Nothing reads past the used keys.
  float dscores_[kSlabRows * kKeys];
  Sum dk_;
  Sum dv_;

  const BackwardCall* call_;
  const KeyTask* item_;
  Range keys_;
  Range used_;
  Offset width_;  ///< The used keys, in whole vectors.
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
