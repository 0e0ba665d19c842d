// The sources of the backward pass's kernels, and the keys under which a GPU keeps them.
#pragma once

#include <cstdint>

#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/backward_config.cuh"

namespace onepass::cuda {

[[nodiscard]] KernelSource source_of(const BackwardConfig& config,
                                     const Architecture& architecture);
[[nodiscard]] std::uint64_t key_of(const BackwardConfig& config);

[[nodiscard]] KernelSource deltas_source(DType dtype);
[[nodiscard]] std::uint64_t deltas_key(DType dtype);

[[nodiscard]] KernelSource sinks_source();
[[nodiscard]] std::uint64_t sinks_key();

}  // namespace onepass::cuda
