// Sums a bias's gradient, in a fixed order, over the axes that the bias is broadcast along.
// It is bound by memory, and reads each term once.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/variant.cuh"

namespace onepass::cuda {

/// The terms of one sum, along one axis.
inline Range terms_of(const BiasSumParams& params, int axis, int index) {
  return params.sums.sizes[axis] == 1 ? Range{0, params.terms.sizes[axis]}
                                      : Range{index, index + 1};
}

/// Each axis has a sum of its own, which keeps the rounding errors of long sums small.
template <int kAxis = 0, typename... Indices>
float sum_of_terms(const BiasSumParams& params, const int (&element)[Table::kRank],
                   Indices... outer) {
  if constexpr (kAxis == Table::kRank) {
    return params.terms.number<kVariant.bias_dtype>(outer...);
  } else {
    const Range terms = terms_of(params, kAxis, element[kAxis]);
    float sum = 0;
#pragma unroll 1
    for (int term = terms.begin; term < terms.end; ++term) {
      sum += sum_of_terms<kAxis + 1>(params, element, outer..., term);
    }
    return sum;
  }
}

/// Each warp takes a piece of one row of the sums at a time.
extern "C" __global__ __launch_bounds__(kBiasSumThreads, 4) void onepass_bias_sum(
    const __grid_constant__ BiasSumParams params) {
  constexpr int kWarps = kBiasSumThreads / kWarpThreads;
  const auto [batch, heads, queries, keys] = params.sums.sizes;
  const int row_pieces = ceil_div(keys, kBiasSumKeys);
  let_next_kernel_start();
  wait_for_previous_kernel();

  for (Offset piece = block_index() * kWarps + thread_index() / kWarpThreads;
       piece < Offset{batch} * heads * queries * row_pieces; piece += block_count() * kWarps) {
    const Offset row = piece / row_pieces;
    const int first_key = static_cast<int>(piece % row_pieces) * kBiasSumKeys;
    int at[] = {static_cast<int>(row / queries / heads), static_cast<int>(row / queries % heads),
                static_cast<int>(row % queries), first_key + lane_index()};
    for (; at[3] < lesser(first_key + kBiasSumKeys, keys); at[3] += kWarpThreads) {
      store_number<kVariant.bias_dtype>(&params.sums.at<char>(at[0], at[1], at[2], at[3]),
                                        params.terms ? sum_of_terms(params, at) : 0);
    }
  }
}

}  // namespace onepass::cuda
