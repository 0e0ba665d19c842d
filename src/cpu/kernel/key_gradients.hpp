// The gradients that one block of keys owns, and its share of dq.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/score_gradients.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

/// Sums dk and dv for a block of keys.
class KeyGradients {
 public:
  void start(const BackwardCall& call, const KeyTask& item, Range keys) {
    const Call& forward = call.forward;
    const Span& span = item.sequence.keys;
    const Range used{.begin = keys.begin, .end = lesser(keys.end, span.length)};
    call_ = &call;
    item_ = &item;
    keys_ = keys;
    used_keys_ = used.size();
    scores_.start(forward, span, item.kv_head, used);
    dk_.start(used.size(), round_up(forward.head_dim, kLanes));
    dv_.start(used.size(), round_up(forward.value_dim, kLanes));
  }

  /// Adds to dk and dv, and to the queries' dq. It spoils `spare`.
  void add(QueryBlock& queries, ScoreGradients::Result& spare) {
    const Range rows = scores_.compute(queries, ScoreGradients::Of::kProducts, spare);
    if (rows.empty()) return;
    const int width = scores_.width();
    const Matrix probabilities{spare.probabilities, width};
    const Matrix dscores{spare.dscores, width};
    dv_.add(pack_rows(probabilities, rows.size(), width, probabilities.data), width, queries.dout,
            rows);
    dk_.add(pack_rows(dscores, rows.size(), width, probabilities.data), width, queries.q, rows);
    multiply({.a = pack_columns(dscores, rows.size(), width, dscores.data),
              .a_row_stride = width,
              .a_depth_stride = 1,
              .b = scores_.k().over_tokens(0),
              .b_pitch = scores_.k().pitch(),
              .c = queries.dq(rows.begin),
              .rows = lesser(rows.end, queries.mask.rows()) - rows.begin,
              .depth = words_for(used_keys_),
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
  static constexpr int kElements = kBlockKeys * kMaxBackwardHeadDim;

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

    /// Adds weightsᵀ · operand[rows].
    void add(const float* weights, Offset weight_stride, const Operand& operand, Range rows) {
      if (unsettled_blocks_ == kBlocksInFloat32) settle();
      multiply({.a = weights,
                .a_row_stride = 1,
                .a_depth_stride = weight_stride,
                .b = operand.over_tokens(rows.begin),
                .b_pitch = operand.pitch(),
                .c = partial_,
                .rows = keys_,
                .depth = words_for(rows.size()),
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

  ScoreGradients scores_;
  Sum dk_;
  Sum dv_;

  const BackwardCall* call_;
  const KeyTask* item_;
  Range keys_;
  int used_keys_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
