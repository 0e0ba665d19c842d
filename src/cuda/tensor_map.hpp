// Describes Q, K and V to Hopper's copy engine (TMA).
#pragma once

#include "cuda/kernels/forward_params.cuh"
#include "cuda/kernels/heads_tensor.cuh"

namespace onepass::cuda {

/// What one copy moves, besides a panel of 64 columns.
struct BoxShape {
  int tokens = 0;
  int heads = 1;
};

/// The tensor must have a layout that `Staging` gives.
[[nodiscard]] TensorMap encode_tensor_map(const HeadsTensor& tensor, BoxShape box);

}  // namespace onepass::cuda
