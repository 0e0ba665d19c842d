// Attention for up to `kSlabRows` query rows that read the same keys.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <span>

#include "core/call.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/softmax.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kBlockKeys = 64;
constexpr int kMaxProductWidth = 2 * kMaxHeadDim;

/// Floats in a widened query or key. In latent attention a query goes on with its qv and a key with
/// its v, so that a score is still one product.
inline int product_width(const Call& call) {
  const int latent = call.qv.data != nullptr ? call.value_dim : 0;
  return round_up(call.head_dim, kLanes) + round_up(latent, kLanes);
}

/// Widened rows of K and V, and room for one slab's scores against them.
struct KeyBlock {
  alignas(64) float k[(kBlockKeys + kLanes) * kMaxProductWidth];  // `dot_products` reads on.
  float v[kBlockKeys * kMaxHeadDim];
  float scores[kBlockKeys * kSlabRows];
  Range keys;
};

class Slab {
 public:
  /// It spoils `block`.
  void start(const Call& call, const Tile& tile, std::span<const QueryRow> rows, KeyBlock& block) {
    call_ = &call;
    all_rows_ = rows;
    rows_ = static_cast<int>(rows.size());
    while (rows_ > 0 && is_padding(rows[rows_ - 1])) --rows_;
    kv_head_ = tile.kv_head;
    key_width_ = product_width(call);
    value_width_ = round_up(call.value_dim, kLanes);
    is_settled_ = true;
    reach_ = {};
    std::fill_n(total_sum_, rows.size(), 0.0);
    if (rows_ == 0 || tile.keys.empty()) return;
    softmax_.start(rows_, call.batch_invariant);
    describe_rows();
    load_queries(block.k);
  }

  void attend(KeyBlock& block) {
    const Range keys{.begin = greater(block.keys.begin, reach_.any.begin),
                     .end = lesser(block.keys.end, reach_.any.end)};
    if (keys.empty()) return;
    const int skipped = keys.begin - block.keys.begin;
    multiply_queries(block.k + skipped * key_width_, keys.size(), block.scores);
    softmax_.exponentiate(block.scores, keys, !reach_.all.contains(keys), *call_);
    if (!is_settled_) correct_partial();
    multiply({.a = block.scores,
              .a_row_stride = 1,
              .a_depth_stride = softmax_.width(),
              .b = block.v + skipped * value_width_,
              .c = partial_,
              .rows = rows_,
              .depth = keys.size(),
              .width = value_width_,
              .accumulate = !is_settled_});
    is_settled_ = false;
  }

  /// Moves the float32 sums into the float64 totals.
  void settle() {
    for (int row = 0; !is_settled_ && row < rows_; ++row) {
      add_to_total(row, softmax_.peak(row), softmax_.take_sum(row), partial_ + row * value_width_);
    }
    is_settled_ = true;
  }

  void save(const Partials& partials, int piece) const {
    for (int row = 0; row < rows_; ++row) {
      double* result = partials.at(all_rows_[row], piece);
      result[Partials::kSum] = total_sum_[row];
      if (total_sum_[row] == 0) continue;
      result[Partials::kPeak] = total_peak_[row];
      std::copy_n(total_ + row * value_width_, call_->value_dim, result + Partials::kValues);
    }
  }

  /// Merges the rows' partial results, and writes every row, padding included.
  void finish(const Partials& partials) {
    for (int row = 0; row < rows_; ++row) {
      for (int piece = 0; piece < partials.share_of(*all_rows_[row].sequence).pieces; ++piece) {
        const double* result = partials.at(all_rows_[row], piece);
        if (result[Partials::kSum] == 0) continue;
        add_to_total(row, result[Partials::kPeak], result[Partials::kSum],
                     result + Partials::kValues);
      }
    }
    for (int row = 0; row < std::ssize(all_rows_); ++row) write(row);
  }

 private:
  static constexpr double kNoSink = -std::numeric_limits<double>::infinity();

  static bool is_padding(const QueryRow& row) { return row.token >= row.sequence->queries.length; }

  static Slot slot_of(const QueryRow& row) {
    const Span& span = row.sequence->queries;
    return {.entry = span.batch, .token = span.first_row + row.token};
  }

  /// exp(score - top), also where both are infinite.
  static double relative_weight(double score, double top) {
    return score == top ? 1 : std::exp(score - top);
  }

  [[nodiscard]] float descale(const PerHeadView& descales, int row) const {
    return descales ? descales.at(all_rows_[row].sequence->index, kv_head_) : 1;
  }

  /// Too few rows to fill a vector, so the product with K spreads the dims over the lanes instead.
  [[nodiscard]] bool is_narrow() const { return softmax_.width() < kLanes; }

  void describe_rows() {
    const Visibility& visibility = call_->visibility;
    const PerHeadView& slopes = call_->scores.alibi_slopes;
    reach_ = {.any = {.begin = kMaxTokens}, .all = {.end = kMaxTokens}};
    for (int row = 0; row < rows_; ++row) {
      const auto& [sequence, token, head] = all_rows_[row];
      const Range keys = visibility.keys_of(*sequence, token);
      reach_.any = {lesser(reach_.any.begin, keys.begin), greater(reach_.any.end, keys.end)};
      reach_.all = {greater(reach_.all.begin, keys.begin), lesser(reach_.all.end, keys.end)};
      softmax_.describe(row, {.keys = keys,
                              .position = visibility.position(*sequence, token) - visibility.rank,
                              .slope = slopes ? slopes.at(sequence->index, head) : 0});
    }
  }

  /// The keys' descales go into the queries, since rows that share keys may not share those.
  void load_queries(float* spare) {
    const Rows q(call_->q, call_->query_dtype, call_->head_dim);
    const Rows qv(call_->qv, call_->dtype, call_->value_dim);
    const Scales& scales = call_->scales;
    const Offset width = softmax_.width();
    float* by_row = is_narrow() ? queries_ : spare;
    for (int row = 0; row < rows_; ++row) {
      float* query = by_row + row * key_width_;
      load_query(q, row, descale(scales.q_descale, row) * descale(scales.k_descale, row), query);
      if (call_->qv.data != nullptr)
        load_query(qv, row, descale(scales.v_descale, row), query + q.width());
    }
    std::fill(by_row + rows_ * key_width_, by_row + width * key_width_, 0.0F);
    if (!is_narrow()) transpose(by_row, width, key_width_, queries_);
  }

  void load_query(const Rows& tensor, int row, float factor, float* to) const {
    const Slot slot = slot_of(all_rows_[row]);
    tensor.read({&slot, 1}, all_rows_[row].head, to, 0);
    if (factor != 1) scale_row(to, tensor.width(), factor);
  }

  static void scale_row(float* row, Offset width, float factor) {
    for (Offset dim = 0; dim < width; dim += kLanes) store(row + dim, load(row + dim) * factor);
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
              .depth = call_->qv.data != nullptr ? static_cast<int>(key_width_) : call_->head_dim,
              .width = width});
  }

  void correct_partial() {
    for (int row = 0; row < rows_; ++row) {
      const float correction = softmax_.correction(row);
      if (correction != 1) scale_row(partial_ + row * value_width_, value_width_, correction);
    }
  }

  /// `sum` and `values` are of weights against `peak`.
  template <typename Real>
  void add_to_total(int row, double peak, double sum, const Real* values) {
    if (sum == 0) return;
    double* total = total_ + row * value_width_;
    const int dims = call_->value_dim;
    if (total_sum_[row] == 0) {
      for (int dim = 0; dim < dims; ++dim) total[dim] = values[dim];
      total_sum_[row] = sum;
      total_peak_[row] = peak;
      return;
    }
    const double top = greater(total_peak_[row], peak);
    const double old_share = relative_weight(total_peak_[row], top);
    const double share = relative_weight(peak, top);
    for (int dim = 0; dim < dims; ++dim) total[dim] = total[dim] * old_share + values[dim] * share;
    total_sum_[row] = total_sum_[row] * old_share + sum * share;
    total_peak_[row] = top;
  }

  void write(int row) const {
    static constexpr double kZeros[kMaxHeadDim] = {};
    const Rows out(call_->out, call_->dtype, call_->value_dim);
    const Slot slot = slot_of(all_rows_[row]);
    const int head = all_rows_[row].head;
    const double sink = call_->scores.sinks ? call_->scores.sinks.at(0, head) : kNoSink;
    double lse = sink;
    if (total_sum_[row] == 0) {
      out.write(slot, head, kZeros, 0);
    } else {
      const double peak = total_peak_[row];
      const double top = greater(peak, sink);
      const double key_share = relative_weight(peak, top);
      const double sum = total_sum_[row] * key_share + relative_weight(sink, top);
      out.write(slot, head, total_ + row * value_width_,
                descale(call_->scales.v_descale, row) * key_share / sum);
      lse = top + std::log(sum);
    }
    if (call_->lse.data == nullptr) return;
    *call_->lse.row<float>(slot.entry, slot.token, head) = static_cast<float>(lse);
  }

  /// (dim, row), or (row, dim) if narrow.
  alignas(64) float queries_[kSlabRows * kMaxProductWidth];
  float partial_[kSlabRows * kMaxHeadDim];  ///< (row, dim): weights · V over the unsettled blocks.
  double total_[kSlabRows * kMaxHeadDim];   ///< The same over the settled ones.
  double total_sum_[kSlabRows];             ///< While it is 0, the row's other totals mean nothing.
  double total_peak_[kSlabRows];
  Softmax softmax_;

  const Call* call_;
  std::span<const QueryRow> all_rows_;
  Visibility::Reach reach_;
  Offset key_width_;
  Offset value_width_;
  int kv_head_;
  int rows_;  ///< Those to compute. They come before the padding.
  bool is_settled_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
