// Attention for up to `kSlabRows` query rows that read the same keys.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <limits>
#include <span>
#include <utility>

#include "core/call.hpp"
#include "cpu/kernel.hpp"
#include "cpu/kernel/decode_products.hpp"
#include "cpu/kernel/float64_products.hpp"
#include "cpu/kernel/products.hpp"
#include "cpu/kernel/rows.hpp"
#include "cpu/kernel/softmax.hpp"

ONEPASS_BEGIN_ISA
namespace onepass::cpu::ONEPASS_ISA {

constexpr int kMaxProductWidth = 2 * kMaxHeadDim;

/// Floats in a widened query or key. In latent attention a query goes on with its qv and a key with
/// its v, so that a score is still one product.
inline int product_width(const Call& call) {
  const int latent = call.qv.data != nullptr ? call.value_dim : 0;
  return round_up(call.head_dim, kLineValues) + round_up(latent, kLineValues);
}

/// Rows of K and V as words, and room for one slab's scores against them.
struct KeyBlock {
  explicit KeyBlock(const Call& call)
      : k{numbers, pitch_for(product_width(call))},
        v{k[kBlockKeys], pitch_for(call.value_dim)},
        scores(v[kBlockKeys]) {}

  alignas(64) float numbers[kBlockKeys *
                            (pitch_for(kMaxProductWidth) + pitch_for(kMaxHeadDim) + kSlabRows)];
  Matrix k;  ///< Packed along its columns.
  Matrix v;  ///< Packed along its rows.
  float* scores;
  // For narrow slabs: the rows in the cache, or else those above.
  RowAddresses k_rows;
  RowAddresses v_rows;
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
    has_totals_ = false;
    is_narrow_ = false;
    for (std::size_t row = 0; row < rows.size(); ++row) indices_[row] = index_of(rows[row]);
    std::fill_n(total_sum_, rows.size(), 0.0);
    mask_.start(call, rows.first(tile.keys.empty() ? 0 : rows_));
    if (mask_.rows() == 0) return;
    is_narrow_ = tile.is_decoding && rows_ <= kMaxDecodingRows;
    // Where a row's bits must not depend on its sequence's lengths, neither may these choices.
    const Sequence& sequence = *rows[0].sequence;
    const bool has_few_keys = round_up(sequence.keys.length, kDepthStep) <= kFewKeys;
    const bool has_few_rows = Offset{sequence.queries.length} * call.batch.group <= kSlabRows;
    is_transposed_ = call.batch_invariant || !(is_narrow() || has_few_keys);
    // A long prompt is spared the cost: among so many rows, plain attention errs more somewhere.
    refines_ = call.dtype == DType::kFloat32 && (call.batch_invariant || has_few_rows);
    softmax_.start(call, mask_, is_narrow_);
    load_queries(block.k);
  }

  /// Returns those of `keys` that any row sees. They lie in the block from `first_key`.
  KeySet look_at(int first_key, Range keys) {
    mask_.look_at(first_key, keys);
    return mask_.seen_by_any();
  }

  /// Too few rows to fill a vector, so the product with K spreads the dims over the lanes instead.
  [[nodiscard]] bool is_narrow() const { return kWordValues == 1 && is_narrow_; }

  /// Its products take keys in multiples of this.
  [[nodiscard]] int key_step() const {
    return is_narrow() ? softmax_.keys_per_vector() : kDepthStep;
  }

  /// Attends to the block that it last looked at.
  void attend(KeyBlock& block) {
    if (mask_.seen_by_any() == 0) return;
    const Range keys = hull_of(mask_.seen_by_any(), key_step());
    multiply_keys(block, keys);
    const Float64Products products{.narrow_keys = is_narrow() ? &block.k_rows : nullptr,
                                   .keys = block.k,
                                   .queries = queries_,
                                   .row_stride = is_transposed_ ? 1 : key_width_,
                                   .dim_stride = is_transposed_ ? softmax_.width() : 1,
                                   .dims = key_width_};
    softmax_.exponentiate(block.scores, keys, refines_ ? &products : nullptr);
    if (!is_settled_) correct_partial();
    multiply_values(block, keys);
    is_settled_ = false;
  }

  /// Moves the float32 sums into the float64 totals.
  void settle() {
    for (int row = 0; !is_settled_ && row < rows_; ++row) {
      add_to_total(row, softmax_.peak(row), softmax_.sum(row), partial_ + row * value_width_);
    }
    if (!is_settled_) softmax_.clear_sums();
    is_settled_ = has_totals_ = true;
  }

  void save(const Partials& partials, int piece) {
    settle();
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
    if (has_totals_ || !partials.empty()) settle();
    for (int row = 0; !partials.empty() && row < rows_; ++row) merge(partials, row);
    // Sums that were never settled would become the totals unchanged.
    if (is_settled_) return write(total_);
    for (int row = 0; row < rows_; ++row) {
      total_peak_[row] = softmax_.peak(row);
      total_sum_[row] = softmax_.sum(row);
    }
    write(partial_);
  }

 private:
  static constexpr double kNoSink = -std::numeric_limits<double>::infinity();

  static bool is_padding(const QueryRow& row) { return row.token >= row.sequence->queries.length; }

  static RowIndex index_of(const QueryRow& row) {
    const Span& span = row.sequence->queries;
    return {span.batch, span.first_row + row.token, row.head};
  }

  /// exp(score - top), also where both are infinite.
  static double relative_weight(double score, double top) {
    if (score == kNoSink && top != kNoSink) return 0;
    return score == top ? 1 : std::exp(score - top);
  }

  [[nodiscard]] float descale(const PerHeadView& descales, int row) const {
    return descale_at(descales, all_rows_[row].sequence->index, kv_head_);
  }

  /// A vector's worth of rows at a time, so that `spare` stays in the first-level cache.
  void load_queries(Matrix spare) {
    const int width = softmax_.width();
    if (!is_transposed_) return read_queries({.end = width}, {queries_, key_width_});
    for (int first = 0; first < width; first += kLanes) {
      read_queries({first, first + kLanes}, spare);
      transpose(spare.data, spare.pitch, kLanes, key_width_ / kWordValues, queries_ + first, width);
    }
  }

  /// The keys' descales go into the queries, since rows that share keys may not share those. Only
  /// float8 tensors have any, so the words are then floats. Rows past the last become zeros.
  void read_queries(Range rows, Matrix to) const {
    const Rows q(call_->q, call_->query_dtype, call_->head_dim);
    const Scales& scales = call_->scales;
    const std::span<const RowIndex> rest(indices_ + rows.begin, indices_ + rows_);
    const int count = lesser(rows.end, rows_) - rows.begin;
    q.read(rest.first(count), to, rest.subspan(lesser(Rows::kAhead, count)));
    if (call_->qv.data != nullptr) {
      const Rows qv(call_->qv, call_->dtype, call_->value_dim);
      qv.read(rest.first(count), {to.data + q.width() / kWordValues, to.pitch});
    }
    const bool has_descales = scales.q_descale || scales.k_descale || scales.v_descale;
    for (int i = 0; has_descales && i < count; ++i) {
      const int row = rows.begin + i;
      scale_row(to[i], q.width(), descale(scales.q_descale, row) * descale(scales.k_descale, row));
      scale_row(to[i] + q.width(), key_width_ - q.width(), descale(scales.v_descale, row));
    }
    std::fill(to[count], to[rows.size()], 0.0F);
  }

  static void scale_row(float* row, Offset width, float factor) {
    for (Offset dim = 0; dim < width; dim += kLanes) store(row + dim, load(row + dim) * factor);
  }

  void multiply_keys(KeyBlock& block, Range keys) const {
    const int width = softmax_.width();
    if (is_narrow()) {
      return compute(KeyProduct{block.k_rows, keys, queries_, key_width_, block.scores}, width,
                     block.k_rows.dtype);
    }
    if (!is_transposed_) return multiply_few_keys(block, keys);
    multiply({.a = block.k[keys.begin],
              .a_row_stride = block.k.pitch,
              .a_depth_stride = 1,
              .b = queries_,
              .b_pitch = width,
              .c = block.scores + Offset{keys.begin} * width,
              .rows = keys.size(),
              .depth = words_for(call_->qv.data != nullptr ? key_width_ : call_->head_dim),
              .width = width,
              .is_fine = call_->dtype == DType::kFloat32});
  }

  void multiply_few_keys(KeyBlock& block, Range keys) const {
    const Offset width = softmax_.width();
    const Offset pitch = key_width_;
    for (int row = 0; row < width; row += kLanes) {
      for (int key = keys.begin; key < keys.end; ++key) {
        Floats sums[kLanes] = {};
        for (int word = 0; word < key_width_ / kWordValues; word += kLanes) {
          const Floats k = load(block.k[key] + word);
          const float* q = queries_ + row * pitch + word;
#pragma GCC unroll 16
          for (int i = 0; i < kLanes; ++i) sums[i] = multiply_add(sums[i], k, load(q + i * pitch));
        }
        store(block.scores + key * width + row, sum_each(sums));
      }
    }
  }

  void multiply_values(KeyBlock& block, Range keys) {
    const int width = softmax_.width();
    if (is_narrow()) {
      return compute(
          ValueProduct{block.v_rows, keys, block.scores, partial_, value_width_, !is_settled_},
          width, block.v_rows.dtype);
    }
    const Matrix weights{block.scores + Offset{keys.begin} * width, width};
    multiply({.a = pack_rows(weights, keys.size(), width, weights.data),
              .a_row_stride = 1,
              .a_depth_stride = width,
              .b = block.v[keys.begin / kWordValues],
              .b_pitch = block.v.pitch,
              .c = partial_,
              .rows = rows_,
              .depth = words_for(keys.size()),
              .width = value_width_,
              .accumulate = !is_settled_});
  }

  void correct_partial() {
    for (std::uint64_t rows = softmax_.rows_to_correct(); rows != 0; rows &= rows - 1) {
      const int row = std::countr_zero(rows);
      scale_row(partial_ + row * value_width_, value_width_, softmax_.correction(row));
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

  void merge(const Partials& partials, int row) {
    for (int piece = 0; piece < partials.share_of(*all_rows_[row].sequence).pieces; ++piece) {
      const double* result = partials.at(all_rows_[row], piece);
      if (result[Partials::kSum] == 0) continue;
      add_to_total(row, result[Partials::kPeak], result[Partials::kSum],
                   result + Partials::kValues);
    }
  }

  /// `values` are the rows' weighted sums of V, which the totals' peaks and sums belong to.
  template <typename Real>
  void write(Real* values) {
    const std::span<const RowIndex> indices(indices_, all_rows_.size());
    float factors[kSlabRows];
    for (int row = 0; row < std::ssize(indices); ++row) {
      factors[row] = conclude(row);
      if (total_sum_[row] == 0) std::fill_n(values + row * value_width_, value_width_, Real{});
    }
    Rows(call_->out, call_->dtype, call_->value_dim).write(indices, values, value_width_, factors);
  }

  /// Writes the row's LSE, and returns the factor that turns its weighted sum into its result.
  [[nodiscard]] float conclude(int row) const {
    const RowIndex index = indices_[row];
    const PerHeadView& sinks = call_->scores.sinks;
    double top = sinks ? sinks.at(0, index.head) : kNoSink;
    double sum = 1;
    double factor = 0;
    if (total_sum_[row] != 0) {
      const double sink = std::exchange(top, greater(total_peak_[row], top));
      const double key_share = sinks ? relative_weight(total_peak_[row], top) : 1;
      sum = total_sum_[row] * key_share + (sinks ? relative_weight(sink, top) : 0);
      factor = key_share / sum * (descale(call_->scales.v_descale, row) * call_->dropout.scale);
    }
    if (call_->lse.data != nullptr) {
      *call_->lse.row<float>(index.entry, index.token, index.head) =
          static_cast<float>(top + std::log(sum));
    }
    return static_cast<float>(factor);
  }

  /// (dim, row) if transposed, or else (row, dim).
  alignas(64) float queries_[kSlabRows * kMaxProductWidth];
  float partial_[kSlabRows * kMaxHeadDim];  ///< (row, dim): weights · V over the unsettled blocks.
  double total_[kSlabRows * kMaxHeadDim];   ///< The same over the settled ones.
  double total_sum_[kSlabRows];             ///< While it is 0, the row's other totals mean nothing.
  double total_peak_[kSlabRows];
  Softmax softmax_;
  BlockMask mask_;
  RowIndex indices_[kSlabRows];

  const Call* call_;
  std::span<const QueryRow> all_rows_;
  Offset value_width_;
  int key_width_;
  int kv_head_;
  int rows_;  ///< Those to compute. They come before the padding.
  bool is_settled_;
  bool has_totals_;
  bool is_narrow_;
  bool is_transposed_;
  bool refines_;
};

}  // namespace onepass::cpu::ONEPASS_ISA
ONEPASS_END_ISA
