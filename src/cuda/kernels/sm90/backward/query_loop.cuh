// The loop of the warpgroup that sums dQ = dS · K. All of the kernel's traffic in float32 is here,
// where its delays do not hold up the products that make dS.
#pragma once

#include "cuda/kernels/common/ordered_sum.cuh"
#include "cuda/kernels/common/store_rows.cuh"
#include "cuda/kernels/sm90/backward/products.cuh"
#include "cuda/kernels/sm90/backward/state.cuh"

namespace onepass::cuda {

template <BackwardConfig kConfig>
class QueryLoop {
 public:
  using Shared = BackwardState<kConfig>;

  QueryLoop(Shared& shared, const BackwardParams& params)
      : shared_(shared),
        params_(params),
        keys_(shared.keys()),
        dscores_(shared.dscores()),
        deliveries_(shared.deliveries()) {}

  void run(int steps) {
    keys_.acquire();
#pragma unroll 1
    for (int step = 0; step < steps; ++step, deliveries_.advance()) {
      const QueryTarget& to = deliveries_.acquire().to;
      sum_ = to.sum;
      rows_ = uniform(to.rows);
      is_first_ = uniform(to.earlier_terms) == 0;
      is_last_ = uniform(static_cast<int>(to.is_last)) != 0;
#pragma unroll 1
      for (int parcel = 0; parcel < kParcels; ++parcel) {
        if (parcel % kPanels < kFullPanels) {
          deliver<kPanelColumns>(parcel);
        } else if constexpr (kOtherColumns > 0) {
          deliver<kOtherColumns>(parcel);
        }
      }
      sync_warp();
      deliveries_.slot().added.arrive();
    }
    keys_.release();
  }

 private:
  static constexpr int kPanels = ceil_div(kConfig.head_dim, kPanelColumns);
  /// A parcel is one slab of queries by one panel of columns, which is all that registers hold.
  static constexpr int kParcels = kConfig.query_rows / kSlabRows * kPanels;
  static constexpr int kFullPanels = kConfig.head_dim / kPanelColumns;
  static constexpr int kOtherColumns = kConfig.head_dim % kPanelColumns;

  template <int kWidth>
  void deliver(unsigned parcel) {
    const int slab = kConfig.query_rows > kSlabRows ? parcel / kPanels : 0;
    const int panel = parcel % kPanels;
    const int first_column = panel * kPanelColumns;
    const int warps_row = slab * kSlabRows + warp_ * kWarpRows;
    const PartialSum sum(sum_ + Offset{warps_row} * kConfig.head_dim, rows_ - warps_row);
    const auto await_turn = [&] {
      if (parcel == 0) deliveries_.slot().may_add.wait(deliveries_.parity());
    };

    Accumulator<kWidth> dq{};
    if (is_last_ && !is_first_) {
      await_turn();
      sum.read_into(dq, first_column);
    }
    if (parcel == 0) {
      dscores_.acquire();
      publish_to_async_units();
    }
    accumulate_panels_async(dq, dscores_.slot(), slab, keys_.slot(), panel);
    wait_for<0>(dq);
    if (parcel == kParcels - 1) dscores_.release();
    await_turn();
    if (is_last_) {
      if (!is_first_ && kConfig.head_dim % 32 == 0) sum.discard<kWidth>(first_column);
      const Offset stride = params_.dq.view.token_stride;
      unsigned short* first_row = deliveries_.slot().to.dq + stride * slab * kSlabRows;
      store_rows<kConfig.dtype>(dq, params_.scales.scale, shared_.exchange(),
                                {.first_row = first_row + first_column,
                                 .row_stride = stride,
                                 .rows = rows_ - slab * kSlabRows,
                                 .columns = lesser(params_.dq.dim - first_column, kWidth)},
                                row_in_slab(0));
    } else {
      sum.contribute(dq, first_column, is_first_);
    }
  }

  Shared& shared_;
  const BackwardParams& params_;
  int warp_ = uniform(thread_index() / kWarpThreads % kWarpgroupWarps);
  typename Shared::Keys::Cursor keys_;
  typename Shared::Dscores::Cursor dscores_;
  typename Shared::Deliveries::Cursor deliveries_;

  // Of the step in hand.
  float* sum_ = nullptr;
  int rows_ = 0;
  bool is_first_ = false;
  bool is_last_ = false;
};

}  // namespace onepass::cuda
