// Copies a tensor to another layout, for the inputs that the copy engine cannot read.
// Those may have any alignment, so it is bound by loads of one element.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ptx.cuh"
#include "cuda/kernels/heads_tensor.cuh"

namespace onepass::cuda {

/// Each warp takes one row at a time.
extern "C" __global__ __launch_bounds__(kCopyThreads) void onepass_copy(const CopyParams params) {
  constexpr int kWarps = kCopyThreads / kWarpThreads;
  const auto& [to, from] = params;
  const Offset rows = Offset{to.entries} * to.tokens * to.heads;

  wait_for_previous_kernel();
  for (Offset row = block_index() * kWarps + thread_index() / kWarpThreads; row < rows;
       row += block_count() * kWarps) {
    const auto head = static_cast<int>(row % to.heads);
    const auto token = static_cast<int>(row / to.heads % to.tokens);
    const auto entry = static_cast<int>(row / to.heads / to.tokens);
    const auto copy_row = [&]<typename Element>(Element zero) {
      const auto* source = from.view.row<Element>(entry, token, head);
      auto* target = to.view.row<Element>(entry, token, head);
      for (int column = lane_index(); column < to.dim; column += kWarpThreads) {
        target[column * to.view.dim_stride] =
            column < from.dim ? source[column * from.view.dim_stride] : zero;
      }
    };
    if (to.element_bytes == 1) {
      copy_row(char{});
    } else {
      copy_row(short{});
    }
  }
}

}  // namespace onepass::cuda
