// The few lines that the host writes for a forward kernel. The rest is in kernels/.
#pragma once

#include <cstdint>

#include "cuda/kernel_source.hpp"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

[[nodiscard]] KernelSource source_of(const ForwardConfig& config);

/// A nonzero number that differs between any two configurations.
[[nodiscard]] std::uint64_t key_of(const ForwardConfig& config);

}  // namespace onepass::cuda
