// One step's term of dQ = dS · K, from four warps.
#pragma once

#include "cuda/kernels/common/ordered_sum.cuh"
#include "cuda/kernels/common/store_rows.cuh"
#include "cuda/kernels/sm80/backward_state.cuh"
#include "cuda/kernels/sm80/products.cuh"
#include "cuda/kernels/sm80/rows.cuh"

namespace onepass::cuda {

/// The term is cut into parcels of one panel of columns, which is all that registers hold beside
/// dK. The earlier terms must be in.
template <BackwardConfig kConfig>
class QueryTerm {
 public:
  using Shared = GradientState<kConfig>;

  QueryTerm(const Shared& shared, const BackwardParams& params, const QueryTarget& to)
      : shared_(shared), params_(params), to_(to) {}

  void deliver(int warp) const {
#pragma unroll 1
    for (unsigned parcel = warp; parcel < kGroups * kPanels; parcel += kWarpgroupWarps) {
      const unsigned panel = parcel / kGroups;
      if (panel < kConfig.head_dim / kPanelColumns) {
        deliver<kPanelColumns>(parcel % kGroups * kTiles, panel * kPanelColumns);
      } else if constexpr (kOtherColumns > 0) {
        deliver<kOtherColumns>(parcel % kGroups * kTiles, panel * kPanelColumns);
      }
    }
  }

 private:
  static constexpr int kPanels = ceil_div(kConfig.head_dim, kPanelColumns);
  static constexpr int kOtherColumns = kConfig.head_dim % kPanelColumns;
  static constexpr int kAllTiles = kConfig.query_rows / kWarpRows;
  /// A parcel has two tiles of 16 queries, if the warps still get equal shares.
  static constexpr int kTiles =
      kAllTiles % 2 == 0 && kAllTiles * (kOtherColumns > 0 ? 1 : kPanels) % 8 == 0 ? 2 : 1;
  static constexpr int kGroups = kAllTiles / kTiles;

  template <int kWidth>
  void deliver(int first_tile, int first_column) const {
    const bool is_first = any_lane(to_.earlier_terms == 0);
    const bool is_last = any_lane(to_.is_last);
    const int rows = uniform(to_.rows);
    float* const first_sum = to_.sum;
    const auto first_row = [&](int tile) { return (first_tile + tile) * kWarpRows; };
    const auto sum = [&](int tile) {
      return PartialSum(first_sum + first_row(tile) * kConfig.head_dim, rows - first_row(tile));
    };

    Accumulator<kWidth> dq[kTiles]{};
    if (is_last && !is_first) {
      unrolled<kTiles>([&](int tile) { sum(tile).read_into(dq[tile], first_column); });
    }
    accumulate<kConfig.dtype, Shared::kKeys>(
        dq, [&](int tile, int step) { return shared_.dscores.load(first_tile + tile, step); },
        shared_.keys_and_queries.of_keys.template columns<kWidth>(first_column));
    unrolled<kTiles>([&](int tile) {
      if (!is_last) return sum(tile).contribute(dq[tile], first_column, is_first);
      if (!is_first && kConfig.head_dim % 32 == 0) sum(tile).template discard<kWidth>(first_column);
      QuadShuffle exchange;
      store_rows<kConfig.dtype>(dq[tile], params_.scales.scale, exchange,
                                {.first_row = to_.dq + first_column,
                                 .row_stride = params_.dq.view.token_stride,
                                 .rows = rows,
                                 .columns = lesser(params_.dq.dim - first_column, kWidth)},
                                first_row(tile) + row_in_warp(0));
    });
  }

  const Shared& shared_;
  const BackwardParams& params_;
  const QueryTarget& to_;
};

}  // namespace onepass::cuda
