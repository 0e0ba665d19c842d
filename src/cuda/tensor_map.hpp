// Describes Q, K and V to Hopper's copy engine (TMA).
#pragma once

#include "cuda/kernels/forward_params.cuh"
#include "cuda/kernels/heads_tensor.cuh"

namespace onepass::cuda {

/// What one copy moves, besides a panel of 128 bytes.
struct BoxShape {
  int tokens = 0;
  int heads = 1;
};

/// The tensor must have a layout that `Staging` gives.
[[nodiscard]] TensorMap encode_tensor_map(const HeadsTensor& tensor, BoxShape box);

/// For boxes of `kPageGroupRows` rows, in units of 16 bits. The axes are (unit, token, head,
/// entry).
[[nodiscard]] TensorMap encode_page_map(const HeadsTensor& tensor);

/// For the loaders that work out each row's address themselves.
[[nodiscard]] CacheRows rows_of(const HeadsTensor& tensor);

}  // namespace onepass::cuda
