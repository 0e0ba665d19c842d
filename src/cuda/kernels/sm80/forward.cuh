// The prefill kernel of every GPU but Hopper. A few small persistent blocks share each
// multiprocessor, so that one's softmax runs under another's products. docs/ampere.md gives its
// bounds and schedule.
//
// The host defines `kForward` before it includes this file.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/scores.cuh"
#include "cuda/kernels/sm80/forward_feed.cuh"
#include "cuda/kernels/sm80/products.cuh"

namespace onepass::cuda {

/// One warp's loop: its 16 rows of one or two slabs, against key blocks from last to first.
template <ForwardConfig kConfig>
class WarpPrefill {
 public:
  using Feed = PrefillFeed<kConfig>;

  WarpPrefill(typename Feed::Shared& shared, const ForwardParams& params)
      : shared_(shared), params_(params), feed_(shared, params) {}

  /// An item's loads start before the output of the item before it is stored.
  void run() {
#pragma unroll 1
    for (feed_.start(); feed_.blocks() > 0; feed_.advance()) {
      attend_to_item();
      feed_.load_next_item();
      unrolled<kSlabs>([&](int slab) { store(slab); });
    }
  }

 private:
  static constexpr int kKeys = kConfig.key_rows;
  static constexpr int kSlabs = Feed::kWarpSlabs;
  static constexpr DType kType = kConfig.dtype;

  /// Only the block that is visited first may be narrow.
  void attend_to_item() {
    feed_.begin_item();
    unrolled<kSlabs>([&](int slab) {
      outputs_[slab] = {};
      softmaxes_[slab] = Softmax(params_.scores.to_bits);
    });
    int later = feed_.blocks() - 1;
    if constexpr (kVariant.is_plain()) {
      if (!feed_.has_over(kKeys / 2, later)) {
        note_ = feed_.await_keys(later);
        feed_.has_over(kStepDepth, later) ? attend<kKeys / 2>(later) : attend<kStepDepth>(later);
        --later;
      }
    }
#pragma unroll 1
    for (; later >= 0; --later) {
      feed_.near_end(later);
      note_ = feed_.await_keys(later);
      attend<kKeys>(later);
    }
  }

  template <int kWidth>
  void attend(int later) {
    masked_ = kWidth < kKeys || feed_.is_masked(note_.block);
    Accumulator<kWidth> scores[kSlabs];
    multiply_transposed<kType>(scores, shared_.queries, Feed::first_row(), shared_.keys);
    unrolled<kSlabs>([&](int slab) {
      const SlabBlock at = block_of(slab);
      finish_scores<kConfig>(scores[slab], params_, at, BiasElements{params_.variant.bias},
                             seen_in<kConfig, kWidth>(params_, at));
    });

    bool references_hold = true;
    PerRow<float> offsets[kSlabs];
    unrolled<kSlabs>([&](int slab) {
      references_hold &= softmaxes_[slab].holds_for(scores[slab]);
      offsets[slab] = softmaxes_[slab].offsets();
    });
    if (any_lane(!references_hold)) [[unlikely]] {
      unrolled<kSlabs>(
          [&](int slab) { offsets[slab] = softmaxes_[slab].raise(scores[slab], outputs_[slab]); });
    }
    feed_.await_values(later);

    // With no branch from here on, ptxas puts the exponentials between the products' instructions.
    const auto count = [&](int slab, int step) {
      softmaxes_[slab].count(scores[slab], offsets[slab], step);
    };
    if constexpr (kVariant.dropout) {
      unrolled<kSlabs>([&](int slab) {
        unrolled<kWidth / kStepDepth>([&](int step) { count(slab, step); });
        draws_for<kConfig, kWidth>(params_, dropout_, block_of(slab))
            .drop_from(scores[slab], kConfig.kept_weight());
      });
    }
    const auto probabilities = [&](int slab, int step) {
      if constexpr (!kVariant.dropout) count(slab, step);
      return narrow<kType>(reinterpret_cast<Accumulator<kStepDepth>&>(scores[slab].value[8 * step]))
          .step[0];
    };
    accumulate<kType, kWidth>(outputs_, probabilities, shared_.values);
  }

  [[nodiscard]] SlabBlock block_of(int index) const {
    const Slab& slab = feed_.slab(index);
    return {.item = feed_.item(),
            .slab = slab,
            .block = note_.block,
            .masked = masked_,
            .coverage = note_.coverage_at(kVariant.sparse ? uniform(slab.queries.begin) : 0)};
  }

  void store(int index) {
    const Slab& slab = feed_.slab(index);
    const PerRow<float> factor =
        close_softmax<kConfig>(softmaxes_[index], params_, feed_.item(), slab);
    QuadShuffle exchange;
    store_output<kConfig>(outputs_[index], factor, exchange, params_, feed_.item(), slab);
  }

  typename Feed::Shared& shared_;
  const ForwardParams& params_;
  Feed feed_;

  DropoutStream dropout_ = first_dropout_stream(params_.variant);

  BlockNote note_{};
  bool masked_ = false;
  Accumulator<kConfig.value_dim> outputs_[kSlabs];
  Softmax softmaxes_[2]{Softmax(params_.scores.to_bits), Softmax(params_.scores.to_bits)};
};

constexpr PrefillShape kShape{kForward};

extern "C" __global__ __launch_bounds__(
    kShape.threads(),
    kForward.resident_blocks) void onepass_forward(const __grid_constant__ ForwardParams params) {
  extern __shared__ PrefillFeed<kForward>::Shared prefill_shared[];
  static_assert(sizeof(prefill_shared[0]) <= kShape.shared_bytes());
  static_assert(kShape.shared_bytes() <= kTarget.shared_bytes(kForward.resident_blocks),
                "the tiles must fit in shared memory");

  follow_previous_kernel();
  WarpPrefill<kForward>(prefill_shared[0], params).run();
}

}  // namespace onepass::cuda
