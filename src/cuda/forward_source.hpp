// The few lines that the host writes for a forward kernel. The rest is in kernels/.
#pragma once

#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/decode_config.cuh"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

[[nodiscard]] KernelSource source_of(const ForwardConfig& config, const Architecture& architecture);
[[nodiscard]] KernelSource source_of(const DecodeConfig& config);
[[nodiscard]] KernelSource plan_source();

[[nodiscard]] KernelKey key_of(const ForwardConfig& config);
[[nodiscard]] KernelKey key_of(const DecodeConfig& config);

// The kernels that merge what those leave of split keys.
[[nodiscard]] KernelSource merge_source(const ForwardConfig& config);
[[nodiscard]] KernelSource merge_source(const DecodeConfig& config);
[[nodiscard]] KernelKey merge_key(const ForwardConfig& config);
[[nodiscard]] KernelKey merge_key(const DecodeConfig& config);

}  // namespace onepass::cuda
