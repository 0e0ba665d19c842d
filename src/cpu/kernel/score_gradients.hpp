// The probabilities of one block of queries by one of keys, and the gradients of their scores.
#pragma once

#include <algorithm>
#include <span>

#include "cpu/backward_kernel.hpp"
#include "cpu/kernel/block_mask.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/rows.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

static_assert(kSlabRows == kBlockKeys, "blocks of queries and of keys share their types");
constexpr int kBlockFloats = kSlabRows * pitch_for(kMaxBackwardHeadDim);

/// The rows of one sequence in a tensor without pages.
class SequenceRows {
 public:
  SequenceRows(const HeadsView& view, DType dtype, int dims, const Span& span)
      : rows_(view, dtype, dims), span_(span) {}

  [[nodiscard]] int width() const { return rows_.width(); }

  /// Fills `count` rows, from token `first`. Those that are not `wanted` become zeros.
  void read(int first, int count, KeySet wanted, int head, Matrix to) const {
    RowIndex rows[kSlabRows];
    for (int i = 0; i < count; ++i) {
      rows[i] = (wanted >> i & 1) != 0 ? index_of(first + i, head) : kNoRow;
    }
    rows_.read(std::span(rows, count), to);
  }

  template <typename Real>
  void write(int token, int head, const Real* from, float factor) const {
    const RowIndex row = index_of(token, head);
    rows_.write({&row, 1}, from, /*pitch=*/0, &factor);
  }

 private:
  [[nodiscard]] RowIndex index_of(int token, int head) const {
    return {span_.batch, span_.first_row + token, head};
  }

  Rows rows_;
  Span span_;
};

/// A block of rows of q, k, v or dout, as words for both kinds of product.
class Operand {
 public:
  /// `count` is a multiple of `kDepthStep`.
  void read(const SequenceRows& from, int first, int count, KeySet wanted, int head) {
    const Matrix rows{numbers_, pitch_for(from.width())};
    pitch_ = rows.pitch;
    from.read(first, count, wanted, head, rows);
    over_tokens_ = repack_by_rows(rows, count, from.width(), rows[kSlabRows]);
  }

  [[nodiscard]] Offset pitch() const { return pitch_; }
  /// From row `first`, for a product whose depth runs over the dims.
  [[nodiscard]] const float* over_dims(int first) const { return numbers_ + first * pitch_; }
  /// Likewise, for one whose depth runs over the tokens.
  [[nodiscard]] const float* over_tokens(int first) const {
    return over_tokens_ + first / kWordValues * pitch_;
  }

 private:
  alignas(64) float numbers_[kBlockFloats + kBlockFloats / 2];
  const float* over_tokens_;
  Offset pitch_;
};

/// Some queries of one head. Their rows are read only when a block of keys needs them.
class QueryBlock {
 public:
  Operand q;
  Operand dout;
  BlockMask mask;

  void start(const BackwardPass& pass, const Sequence& sequence, Range tokens, int head) {
    QueryRow rows[kSlabRows];
    for (int i = 0; i < tokens.size(); ++i) rows[i] = {&sequence, tokens.begin + i, head};
    mask.start(pass.call.forward, std::span(rows, tokens.size()));
    pass_ = &pass;
    span_ = sequence.queries;
    tokens_ = tokens;
    head_ = head;
    is_read_ = false;
  }

  void read() {
    if (std::exchange(is_read_, true)) return;
    const Call& call = pass_->call.forward;
    const int count = round_up(tokens_.size(), kDepthStep);
    const KeySet used = key_set(tokens_, tokens_.begin);
    q.read({call.q, call.dtype, call.head_dim, span_}, tokens_.begin, count, used, head_);
    dout.read({pass_->call.dout, call.dtype, call.value_dim, span_}, tokens_.begin, count, used,
              head_);
  }

  [[nodiscard]] float lse(int row) const {
    return *pass_->call.forward.lse.row<float>(span_.batch, span_.first_row + tokens_.begin + row,
                                               head_);
  }
  [[nodiscard]] float delta(int row) const {
    return *pass_->delta.at(span_, tokens_.begin + row, head_);
  }
  /// The row's sums in the workspace.
  [[nodiscard]] float* dq(int row) const { return pass_->dq.at(span_, tokens_.begin + row, head_); }

 private:
  const BackwardPass* pass_;
  Span span_;
  Range tokens_;
  int head_;
  bool is_read_;
};

/// Scores lie as (row, key), so K and V are transposed once and the many blocks of queries never
/// are.
class ScoreGradients {
 public:
  /// What `compute` leaves, as (row, key). The probabilities have been through dropout.
  struct Result {
    alignas(64) float probabilities[kSlabRows * kBlockKeys];
    float dscores[kSlabRows * kBlockKeys];
  };

  enum class Of : int { kProducts, kBias };  ///< Before the softcap, or after it.

  /// `keys` start at a multiple of `kBlockKeys`, and are in use.
  void start(const Call& call, const Span& span, int kv_head, Range keys) {
    call_ = &call;
    span_ = span;
    kv_head_ = kv_head;
    keys_ = keys;
    width_ = round_up(keys.size(), kLineValues);
    keys_read_ = 0;
  }

  /// Scores in a row: the keys, and padding.
  [[nodiscard]] int width() const { return width_; }
  [[nodiscard]] const Operand& k() const { return k_; }

  /// Returns the rows that it filled, which hold all that see any key. They start and end at
  /// multiples of `kDepthStep`, and lie from the start of `result`.
  Range compute(QueryBlock& queries, Of of, Result& result) {
    BlockMask& mask = queries.mask;
    mask.look_at(keys_.begin, keys_);
    if (mask.seen_by_any() == 0) return {};
    Range rows{.end = mask.rows()};
    while (mask.seen(rows.begin) == 0) ++rows.begin;
    while (mask.seen(rows.end - 1) == 0) --rows.end;
    rows = hull_of(key_set(rows, 0), kDepthStep);

    queries.read();
    read_keys(mask.seen_by_any());
    multiply_rows(queries.q, rows, call_->head_dim, k_transposed_, result.probabilities);
    multiply_rows(queries.dout, rows, call_->value_dim, v_transposed_, result.dscores);
    const bool is_plain = call_->scores.softcap == 0 && !call_->scores.alibi_slopes &&
                          !call_->dropout && !mask.has_bias() &&
                          !mask.hides_any_of({.end = width_});
    for (int row = rows.begin; row < rows.end; ++row) {
      const Offset first = Offset{row - rows.begin} * width_;
      float* probabilities = result.probabilities + first;
      float* dscores = result.dscores + first;
      if (row >= mask.rows()) {
        std::fill_n(probabilities, width_, 0.0F);
        std::fill_n(dscores, width_, 0.0F);
      } else if (is_plain) {
        differentiate_plainly(queries, row, probabilities, dscores);
      } else {
        differentiate(queries, row, of, probabilities, dscores);
      }
    }
    return rows;
  }

 private:
  /// Keys stay zeros until a query sees them, since a weight of 0 would not hide an Inf or a NaN.
  void read_keys(KeySet seen) {
    if ((seen & ~keys_read_) == 0) return;
    keys_read_ |= seen;
    // `k_` holds V's rows on their way.
    read_transposed({call_->v, call_->dtype, call_->value_dim, span_}, v_transposed_);
    read_transposed({call_->k, call_->dtype, call_->head_dim, span_}, k_transposed_);
  }

  void read_transposed(const SequenceRows& from, float* to) {
    k_.read(from, keys_.begin, width_, keys_read_, kv_head_);
    transpose(k_.over_dims(0), k_.pitch(), width_, from.width() / kWordValues, to, width_);
  }

  void multiply_rows(const Operand& operand, Range rows, int dims, const float* transposed,
                     float* products) const {
    multiply({.a = operand.over_dims(rows.begin),
              .a_row_stride = operand.pitch(),
              .a_depth_stride = 1,
              .b = transposed,
              .b_pitch = width_,
              .c = products,
              .rows = rows.size(),
              .depth = words_for(dims),
              .width = width_,
              .is_fine = call_->dtype == DType::kFloat32});
  }

  static Floats probability_of(Floats score, float lse) {
    // Rounding can leave a ruling score just above LSE.
    const Floats exponent = score - lse;
    return exp(exponent > 0 ? Floats{} : exponent);
  }

  // These two turn one row's q · k into probabilities, and its dout · v into the gradients of its
  // scores.
  void differentiate_plainly(const QueryBlock& queries, int row, float* probabilities,
                             float* dscores) const {
    const float scale = call_->scores.scale;
    const float lse = queries.lse(row);
    const float delta = queries.delta(row);
    for (int key = 0, width = width_; key < width; key += kLanes) {
      const Floats probability = probability_of(load(probabilities + key) * scale, lse);
      store(probabilities + key, probability);
      store(dscores + key, probability * (load(dscores + key) - delta));
    }
  }

  void differentiate(const QueryBlock& queries, int row, Of of, float* probabilities,
                     float* dscores) const {
    const BlockMask& mask = queries.mask;
    const Place& place = mask.place(row);
    const ScoreOptions& options = call_->scores;
    const float scale = options.scale;
    const float softcap = options.softcap;
    const float slope = options.alibi_slopes ? options.alibi_slopes.at(place.batch, place.head) : 0;
    const float lse = queries.lse(row);
    const float delta = queries.delta(row);
    const KeySet seen = mask.seen(row);
    const KeySet kept = call_->dropout ? mask.kept(row) : ~KeySet{};
    alignas(64) float bias[kBlockKeys];
    if (mask.has_bias()) mask.read_bias(row, {.end = width_}, bias);

    for (int key = 0; key < width_; key += kLanes) {
      const Floats survival = lanes_in(kept >> key) ? broadcast(call_->dropout.scale) : Floats{};
      Floats score = load(probabilities + key) * scale;
      Floats dscore = load(dscores + key) * survival - delta;
      if (softcap > 0) {
        const Floats squashed = tanh(score / softcap);
        score = softcap * squashed;
        if (of == Of::kProducts) dscore *= 1 - squashed * squashed;
      }
      if (slope != 0) {
        const Ints ahead = keys_.begin + key - place.position + lane_numbers(EveryLane{});
        score -= slope * to_floats(ahead < 0 ? -ahead : ahead);
      }
      if (mask.has_bias()) score += load(bias + key);
      const Floats probability = probability_of(score, lse);
      const Ints is_seen = lanes_in(seen >> key);
      store(probabilities + key, is_seen ? probability * survival : Floats{});
      store(dscores + key, is_seen ? probability * dscore : Floats{});
    }
  }

  Operand k_;
  alignas(64) float k_transposed_[kBlockFloats];
  float v_transposed_[kBlockFloats];

  const Call* call_;
  Span span_;
  Range keys_;
  KeySet keys_read_;
  int kv_head_;
  int width_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
