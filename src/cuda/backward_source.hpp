// The sources of the backward pass's kernels, and the keys under which a GPU keeps them.
#pragma once

#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/backward_config.cuh"

namespace onepass::cuda {

[[nodiscard]] KernelSource source_of(const BackwardConfig& config,
                                     const Architecture& architecture);
[[nodiscard]] KernelKey key_of(const BackwardConfig& config);

[[nodiscard]] KernelSource deltas_source(DType dtype);
[[nodiscard]] KernelKey deltas_key(DType dtype);

[[nodiscard]] KernelSource sinks_source();

}  // namespace onepass::cuda
