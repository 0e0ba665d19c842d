// The scales of a work item's 8-bit tensors: the caller's descales, or those of the fast mode.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

template <DType kKeyType>
class ItemScales {
 public:
  /// The rows' scales wait in `spare`, which is the thread's own shared memory, since P·V needs
  /// every register.
  ItemScales(const ForwardParams& params, const WorkItem& item, const Slab& slab,
             PerRow<RowScale>& spare)
      : rows_(spare) {
    const Sequence& sequence = item.sequence;
    const bool has_keys = !item.keys.empty() && slab.queries.begin < sequence.queries.length;
    has_keys_ = uniform(static_cast<int>(has_keys)) != 0;
    rows_ = {};
    if (!has_keys_) return;
    if constexpr (kIsQuantized) {
      first_block_ = uniform(params.quantized.first_block(sequence, item.kv_head));
      rows_ = per_row([&](int half) {
        const Row row = real_row_of(params, item, slab, half);
        return params.quantized.of_row(sequence, row.head, row.query);
      });
    } else {
      const Scales& given = params.descales;
      const float unit = descale(given.q_descale, item) * descale(given.k_descale, item);
      rows_ = {{{.unit = unit}, {.unit = unit}}};
    }
  }

  struct OfBlock {
    PerRow<RowScale> rows;
    int value_exponent = 0;
  };

  /// In the fast mode, `first_key` is a multiple of `kByteBlockKeys`.
  [[nodiscard]] OfBlock of_block(const ForwardParams& params, unsigned first_key) const {
    if (!kIsQuantized || !has_keys_) return {.rows = rows_};
    const BlockScale block = params.quantized.blocks[first_block_ + first_key / kByteBlockKeys];
    const PerRow<RowScale> rows = rows_;
    return {
        per_row([&](int half) { return RowScale{rows[half].unit * block.key, rows[half].shift}; }),
        block.value_exponent};
  }

  /// Moves the output's unit to a block's, and returns what the output must be multiplied by.
  /// Values too small to matter count a little more than they should, so that it cannot overflow.
  float move_to(const OfBlock& block) {
    constexpr int kDeepest = 30;
    if constexpr (!kIsQuantized) return 1;
    const int before = exponent_;
    exponent_ = uniform(block.value_exponent);
    greatest_exponent_ = greater(greatest_exponent_, exponent_);
    exponent_ = greater(exponent_, greatest_exponent_ - kDeepest);
    return two_to_the(before - exponent_);
  }

  /// What takes the output to V's real values.
  [[nodiscard]] float output_unit(const ForwardParams& params, const WorkItem& item) const {
    if constexpr (kIsQuantized) return two_to_the(exponent_);
    return item.keys.empty() ? 1 : descale(params.descales.v_descale, item);
  }

 private:
  static constexpr bool kIsQuantized = kKeyType == DType::kInt8;

  static float descale(const PerHeadView& view, const WorkItem& item) {
    return descale_at(view, item.sequence.index, item.kv_head);
  }

  PerRow<RowScale>& rows_;
  bool has_keys_;
  int first_block_ = 0;
  int exponent_ = kLeastValueExponent;
  int greatest_exponent_ = kLeastValueExponent;
};

}  // namespace onepass::cuda
