// The prefill loop of one warpgroup in 8 bits. docs/eight-bit.md gives its bound.
//
// The tensor cores' 8-bit sums keep only 14 bits. So each block's P·V starts from zero, in the
// registers that the scores have left, and is added to the output in float32. One step follows
// another, and the other warpgroups keep the tensor cores busy.
#pragma once

#include "cuda/kernels/common/block_softmax.cuh"
#include "cuda/kernels/common/item_scales.cuh"
#include "cuda/kernels/sm90/slab_scores.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
class BytePrefillLoop {
 public:
  using Shared = SharedState<kConfig>;

  BytePrefillLoop(Shared& shared, const ForwardParams& params, int warpgroup)
      : shared_(shared), params_(params), blocks_(shared, params, warpgroup) {}

  void run(const typename Shared::Work& work) {
    if (!blocks_.begin(work)) return;
    output_ = {};
    blocks_.store(output_, attend());
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;

  PerRow<float> attend() {
    ItemScales<kConfig.key_dtype> scales(params_, blocks_.item(), blocks_.slab(),
                                         shared_.row_scales());
    BlockSoftmax softmax(params_.scores);
    for (bool has_block = true; has_block; has_block = blocks_.advance() >= 0) {
      Accumulator<kKeys> scores;
      blocks_.acquire_keys();
      blocks_.start(scores);
      auto of_block = scales.of_block(params_, blocks_.first_key());
      wait_for<0>(scores);
      blocks_.release_keys();

      const PerRow<float> largest = find_largest(scores, of_block.rows, softmax);
      const PerRow<float> of_weights = softmax.absorb(scores, largest, of_block.rows);
      const float of_values = scales.move_to(of_block);
      const auto correction = per_row([&](int half) { return of_weights[half] * of_values; });
      if constexpr (kVariant.dropout) {
        Accumulator<8> sums =
            multiply_values<8>(round_to_bytes(scores), kConfig.product_columns() - 8);
        softmax.count(sums);
      }
      blocks_.end_block(scores);
      add_values(round_to_bytes(scores), correction, softmax);
    }
    const auto factor = close_softmax<kConfig>(softmax, params_, blocks_.item(), blocks_.slab());
    const float unit = BlockSoftmax::kWeightUnit * scales.output_unit(params_, blocks_.item());
    return per_row([&](int half) { return factor[half] * unit; });
  }

  /// Applies to a block of products what the softmax cannot, and returns its rows' maxima.
  PerRow<float> find_largest(Accumulator<kKeys>& products, PerRow<RowScale>& scales,
                             const BlockSoftmax& softmax) {
    constexpr bool kHasOptions = kConfig.softcap || kConfig.alibi || kVariant.in_nats();
    const bool needs_scales = kHasOptions || !softmax.can_apply(scales);
    if constexpr (kConfig.key_dtype == DType::kInt8) {
      if (!needs_scales && !kVariant.sparse && !blocks_.is_masked()) {
        const PerRow<float> largest = integer_row_maxima(products);
        from_integers(products);
        return largest;
      }
      from_integers(products);
    }
    if (needs_scales) apply_scales(products, scales);
    blocks_.apply_options(products);
    return products.row_maxima(maximum_or_nan);  // A NaN's byte would be 0.
  }

  /// output = output * correction + P·V, for the columns from `kFirst` on.
  template <int kFirst = 0>
  void add_values(const Operand<kKeys / 2>& probabilities, const PerRow<float>& correction,
                  BlockSoftmax& softmax) {
    constexpr int kColumns = kConfig.piece_from(kFirst);
    constexpr bool kIsLast = kFirst + kColumns == kConfig.product_columns();
    Accumulator<kColumns> piece = multiply_values<kColumns>(probabilities, kFirst);
    if constexpr (kIsLast) blocks_.values().release();
    piece.for_each([&](float x, int half, int slot) {
      if (kFirst + 4 * slot >= kConfig.value_dim) return;
      float& sum = output_.at(half, kFirst / 4 + slot);
      sum = fused(sum, correction[half], x);
    });
    if constexpr (!kIsLast) {
      add_values<kFirst + kColumns>(probabilities, correction, softmax);
    } else if constexpr (!kVariant.dropout) {
      softmax.count(piece);
    }
  }

  template <int kColumns>
  Accumulator<kColumns> multiply_values(Operand<kKeys / 2> probabilities, int first_column) {
    Accumulator<kColumns> product;
    auto& values = blocks_.values();
    if (first_column == 0 || kVariant.dropout) values.acquire();
    pin(probabilities);
    multiply_transposed_async(product, probabilities, values.slot().from_row(first_column));
    wait_for<0>(product);
    return product;
  }

  Shared& shared_;
  const ForwardParams& params_;
  SlabScores<kConfig> blocks_;
  Accumulator<kConfig.value_dim> output_{};
};

}  // namespace onepass::cuda
