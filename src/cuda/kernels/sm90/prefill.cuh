// The prefill loop of one warpgroup: 64 query rows against a work item's key blocks.
//
// Blocks are visited last to first. The last holds the diagonal, whose scores are usually the
// largest and so make the best reference, and it is the only one that may be narrow.
#pragma once

#include "cuda/kernels/common/block_softmax.cuh"
#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/item_scales.cuh"
#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/sm90/shared_state.cuh"
#include "cuda/kernels/sm90/wgmma.cuh"

namespace onepass::cuda {

template <ForwardConfig kConfig>
class PrefillLoop {
 public:
  using Shared = SharedState<kConfig>;
  using Work = typename Shared::Work;

  PrefillLoop(Shared& shared, const ForwardParams& params, int warpgroup)
      : shared_(shared),
        params_(params),
        warpgroup_(warpgroup),
        turns_(warpgroup),
        queries_(shared.queries(warpgroup)),
        keys_(shared.keys()),
        values_(shared.values()),
        notes_(shared.notes()),
        biases_(shared.biases()),
        dropout_(first_dropout_stream(params.variant)),
        softmax_(params.scores.to_bits) {}

  void run(const Work& work) {
    const Slab& slab = work.slabs[warpgroup_];
    const int keys = uniform(slab.keys);
    work_ = &work;
    block_ = uniform(work.blocks) - 1;
    unmasked_ = {uniform(slab.unmasked_blocks.begin), uniform(slab.unmasked_blocks.end)};
    if constexpr (!kVariant.is_plain()) {
      item_ = work.item;
      slab_.queries = {uniform(slab.queries.begin), slab.queries.end};
    }
    turns_.enable(!kConfig.in_bytes() && uniform(work.in_turns) != 0);

    // The last blocks may be hidden from this slab, and all are if it has no rows.
#pragma unroll 1
    for (; block_ >= 0 && (kVariant.sparse ? 0 : block_ * kKeys) >= keys; --block_) {
      turns_.take([] {});
      Shared::take_note(notes_, block_);
      keys_.skip();
      release_bias();
      values_.skip();
    }
    if (block_ < 0) return queries_.skip(kConfig.slabs);

    acquire_queries();
    output_ = {};
    PerRow<float> factor;
    if constexpr (kConfig.in_bytes()) {
      factor = attend_in_bytes();
    } else if constexpr (kConfig.overlap) {
      factor = attend_overlapped();
    } else {
      factor = attend_in_sequence(keys - block_ * kKeys);
    }
    store_output<kConfig.dtype>(output_, factor, shared_.exchange(), params_, work.item, slab);
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kDepthSteps = kConfig.key_units() / kStepDepth;

  /// Each block's softmax hides under the P·V of the block before.
  PerRow<float> attend_overlapped() {
    Operand<kKeys> probabilities = first_block<kKeys>();
    while (--block_ >= 0) {
      Accumulator<kKeys> scores;
      acquire_keys();
      turns_.take([&] {
        start_scores(scores);
        accumulate_async(output_, probabilities, acquire(values_));
      });
      wait_for<1>(scores);
      const Correction correction = exponentiate(scores);

      finish_values();  // The tensor cores own `output_` and `probabilities` until here.
      if (correction.needed) output_ *= correction.factor;
      probabilities = narrow<kConfig.dtype>(scores);
    }
    accumulate_async(output_, probabilities, acquire(values_));
    const PerRow<float> factor = close();
    finish_values();
    return factor;
  }

  /// One step after another. The other warpgroups keep the tensor cores busy.
  PerRow<float> attend_in_sequence(int first_width) {
    attend_to_first_block<kKeys>(first_width);
    while (--block_ >= 0) {
      Accumulator<kKeys> scores = multiply_keys<kKeys>();
      const Correction correction = exponentiate(scores);
      if (correction.needed) output_ *= correction.factor;
      multiply_values(narrow<kConfig.dtype>(scores));
    }
    return close();
  }

  /// As in sequence. The tensor cores' 8-bit sums keep only 14 bits, so each block's P·V starts
  /// from zero, in the registers that the scores have left, and is added to the output here.
  PerRow<float> attend_in_bytes() {
    ItemScales<kConfig.key_dtype> scales(params_, work_->item, work_->slabs[warpgroup_],
                                         shared_.row_scales());
    BlockSoftmax softmax(params_.scores);
    for (; block_ >= 0; --block_) {
      Accumulator<kKeys> scores;
      acquire_keys();
      start_scores(scores);
      auto of_block = scales.of_block(params_, first_key_of<kConfig>(work_->item, note_.block));
      wait_for<0>(scores);
      release_keys();

      const PerRow<float> largest = find_largest(scores, of_block.rows, softmax);
      const PerRow<float> of_weights = softmax.absorb(scores, largest, of_block.rows);
      const float of_values = scales.move_to(of_block);
      const auto correction = per_row([&](int half) { return of_weights[half] * of_values; });
      if constexpr (kVariant.dropout) {
        Accumulator<8> sums =
            multiply_bytes<8>(round_to_bytes(scores), kConfig.product_columns() - 8);
        softmax.count(sums);
      }
      end_block(scores);
      add_values(round_to_bytes(scores), correction, softmax);
    }
    const auto factor = close_softmax(softmax, params_, work_->item, work_->slabs[warpgroup_]);
    const float unit = BlockSoftmax::kWeightUnit * scales.output_unit(params_, work_->item);
    return per_row([&](int half) { return factor[half] * unit; });
  }

  /// Applies to a block of 8-bit products what the softmax cannot, and returns its rows' maxima.
  PerRow<float> find_largest(Accumulator<kKeys>& products, PerRow<RowScale>& scales,
                             const BlockSoftmax& softmax) {
    constexpr bool kHasOptions = kConfig.softcap || kConfig.alibi || kVariant.in_nats();
    const bool needs_scales = kHasOptions || !softmax.can_apply(scales);
    if constexpr (kConfig.key_dtype == DType::kInt8) {
      if (!needs_scales && !kVariant.sparse && unmasked_.contains(note_.block)) {
        const PerRow<float> largest = integer_row_maxima(products);
        from_integers(products);
        return largest;
      }
      from_integers(products);
    }
    if (needs_scales) apply_scales(products, scales);
    apply_options(products);
    return products.row_maxima(maximum_or_nan);  // A NaN's byte would be 0.
  }

  /// Takes the narrowest form of the block that holds `width` keys.
  template <int kWidth>
  void attend_to_first_block(int width) {
    constexpr int kNarrower = kWidth - kConfig.width_step();
    if constexpr (kNarrower > 0) {
      if (width <= kNarrower) return attend_to_first_block<kNarrower>(width);
    }
    multiply_values(first_block<kWidth>());
  }

  template <int kWidth>
  Operand<kWidth> first_block() {
    Accumulator<kWidth> scores = multiply_keys<kWidth>();
    release_keys();
    apply_options(scores);
    softmax_.start(scores);
    end_block(scores);
    return narrow<kConfig.dtype>(scores);
  }

  /// Turns a later block's scores into probabilities.
  Correction exponentiate(Accumulator<kKeys>& scores) {
    Correction correction;
    if constexpr (kConfig.invariant) {
      release_keys();
      apply_options(scores);
      correction = {.factor = softmax_.follow(scores), .needed = true};
      end_block(scores);
      return correction;
    }
    while (true) {
      apply_options(scores);
      if (softmax_.absorb(scores, correction)) [[likely]] {
        break;
      }
      recompute(scores);
    }
    release_keys();
    end_block(scores);
    return correction;
  }

  /// The softmax overflowed and the scores are lost. `wgmma` would need the other three warps to
  /// agree, so this one multiplies its own rows again.
  void recompute(Accumulator<kKeys>& scores) {
    // The compiler must not know this zero, or it prepares for the loop in every block.
    const float zero = from_lane_xor(0, 1);
    scores.for_each([&](float& x, int, int) { x = zero; });
#pragma unroll 1
    for (int step = static_cast<int>(zero); step < kDepthSteps; ++step) {
      accumulate_step<kConfig.dtype>(scores, load_queries(step), keys_.slot(), step);
    }
  }

  [[nodiscard]] SlabBlock block_in_hand() const {
    // Variants look at the item in each block, and shared memory is slow while products run.
    return {.item = kVariant.is_plain() ? work_->item : item_,
            .slab = kVariant.is_plain() ? work_->slabs[warpgroup_] : slab_,
            .block = note_.block,
            .masked = !unmasked_.contains(note_.block),
            .coverage = note_.coverage_at(slab_.queries.begin)};
  }

  template <int kWidth>
  void apply_options(Accumulator<kWidth>& scores) {
    if constexpr (Shared::kHasBiasTiles) {
      const auto bias = BiasFragments<kKeys>::of_queries(biases_.acquire()[warpgroup_],
                                                         params_.variant.bias, warps_row());
      finish_scores<kConfig>(scores, params_, block_in_hand(), bias, seen_);
    } else {
      finish_scores<kConfig>(scores, params_, block_in_hand(), BiasElements{params_.variant.bias},
                             seen_);
    }
  }

  /// The probabilities are summed, and will not be made again.
  template <int kWidth>
  void end_block(Accumulator<kWidth>& probabilities) {
    release_bias();
    if constexpr (kVariant.dropout) {
      draws_for<kConfig, kWidth>(params_, dropout_, block_in_hand()).drop_from(probabilities);
    }
  }

  void release_bias() {
    if constexpr (Shared::kHasBiasTiles) biases_.skip();
  }

  /// The warp's first row in the slab.
  static int warps_row() { return thread_index() / kWarpThreads % kWarpgroupWarps * kWarpRows; }

  PerRow<float> close() {
    return close_softmax(softmax_, params_, work_->item, work_->slabs[warpgroup_]);
  }

  template <typename Cursor>
  static const auto& acquire(const Cursor& tiles) {
    const auto& tile = tiles.acquire();
    if constexpr (kConfig.gather) publish_to_async_units();
    return tile;
  }

  // Q·K.

  void acquire_queries() {
    queries_.acquire();
    if constexpr (kConfig.queries_in_registers) {
      unrolled<kDepthSteps>([&](int step) { held_queries_.step[step] = load_queries(step); });
      pin(held_queries_);
    }
  }

  [[nodiscard]] Words<4> load_queries(int step) const {
    return load_matrices(queries_.slot().step_address(warps_row(), step).bytes);
  }

  void acquire_keys() {
    note_ = Shared::take_note(notes_, block_);
    if constexpr (kVariant.sparse) seen_ = seen_in<kConfig, kKeys>(params_, block_in_hand());
    acquire(keys_);
  }

  template <int kWidth>
  void start_scores(Accumulator<kWidth>& scores) {
    if constexpr (kConfig.queries_in_registers) {
      multiply_transposed_async(scores, held_queries_, keys_.slot());
    } else {
      multiply_transposed_async(scores, queries_.slot(), keys_.slot());
    }
  }

  template <int kWidth>
  Accumulator<kWidth> multiply_keys() {
    Accumulator<kWidth> scores;
    acquire_keys();
    turns_.take([&] { start_scores(scores); });
    wait_for<0>(scores);
    return scores;
  }

  void release_keys() {
    keys_.release();
    if (block_ == 0) queries_.release(kConfig.slabs);
  }

  // P·V.

  template <int kWidth>
  void multiply_values(Operand<kWidth> probabilities) {
    accumulate_async(output_, probabilities, acquire(values_));
    finish_values();
  }

  template <int kColumns>
  Accumulator<kColumns> multiply_bytes(Operand<kKeys / 2> probabilities, int first_column) {
    Accumulator<kColumns> product;
    if (first_column == 0 || kVariant.dropout) values_.acquire();
    pin(probabilities);
    multiply_transposed_async(product, probabilities, values_.slot().from_row(first_column));
    wait_for<0>(product);
    return product;
  }

  /// output = output * correction + P·V, for the columns from `kFirst` on.
  template <int kFirst = 0>
  void add_values(const Operand<kKeys / 2>& probabilities, const PerRow<float>& correction,
                  BlockSoftmax& softmax) {
    constexpr int kColumns = kConfig.piece_from(kFirst);
    constexpr bool kIsLast = kFirst + kColumns == kConfig.product_columns();
    Accumulator<kColumns> piece = multiply_bytes<kColumns>(probabilities, kFirst);
    if constexpr (kIsLast) values_.release();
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

  void finish_values() {
    wait_for<0>(output_);
    values_.release();
  }

  Shared& shared_;
  const ForwardParams& params_;
  int warpgroup_;
  Turns<kConfig.slabs> turns_;
  typename Shared::QueryCursor queries_;
  typename Shared::KeyCursor keys_;
  typename Shared::ValueCursor values_;
  typename Shared::Notes::Cursor notes_;
  typename Shared::Biases::Cursor biases_;
  DropoutStream dropout_;

  // The item in hand.
  const Work* work_ = nullptr;
  WorkItem item_;
  Slab slab_;
  Range unmasked_;
  Operand<kConfig.key_units()> held_queries_{};  ///< Unused unless `queries_in_registers`.
  Accumulator<kConfig.value_dim> output_{};
  Softmax softmax_;

  // The block in hand.
  int block_ = 0;  ///< How many come after it.
  BlockNote note_{};
  SeenKeys<kKeys> seen_;
};

}  // namespace onepass::cuda
