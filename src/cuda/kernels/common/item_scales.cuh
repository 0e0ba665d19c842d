// The scales of a work item's 8-bit tensors: the caller's descales, or those of the fast mode.
#pragma once

#include "cuda/kernels/common/rows.cuh"

namespace onepass::cuda {

template <DType kKeyType>
class ItemScales {
 public:
  ItemScales(const ForwardParams& params, const WorkItem& item, const Slab& slab) {
    const Sequence& sequence = item.sequence;
    has_keys_ = !item.keys.empty() && slab.queries.begin < sequence.queries.length;
    if (!has_keys_) return;
    if constexpr (kIsQuantized) {
      blocks_ = params.quantized.of_blocks(sequence, item.kv_head);
      rows_ = per_row([&](int half) {
        const Row row = real_row_of(params, item, slab, half);
        return params.quantized.of_row(sequence, row.head, row.query);
      });
    } else {
      const auto descale = [&](const PerHeadView& view) {
        return view ? view.float32_at(sequence.index, item.kv_head) : 1.0F;
      };
      const Scales& given = params.descales;
      whole_ = {uniform(descale(given.q_descale) * descale(given.k_descale)),
                uniform(descale(given.v_descale))};
    }
  }

  /// In the fast mode, `first_key` is a multiple of `kByteBlockKeys`.
  [[nodiscard]] BlockScale of_block(unsigned first_key) const {
    return kIsQuantized && has_keys_ ? blocks_[first_key / kByteBlockKeys]
                                     : BlockScale{.key = whole_.key};
  }

  [[nodiscard]] PerRow<RowScale> of_rows(BlockScale block) const {
    return per_row(
        [&](int half) { return RowScale{rows_[half].unit * block.key, rows_[half].shift}; });
  }

  /// Of all blocks. Unlike a block's own scale, it may be negative.
  [[nodiscard]] float value_descale() const { return whole_.value; }

 private:
  static constexpr bool kIsQuantized = kKeyType == DType::kInt8;

  bool has_keys_;
  BlockScale whole_;
  const BlockScale* blocks_ = nullptr;
  PerRow<RowScale> rows_;
};

}  // namespace onepass::cuda
