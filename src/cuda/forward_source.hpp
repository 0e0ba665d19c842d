// The few lines that the host writes for a forward kernel. The rest is in kernels/.
#pragma once

#include <cstdint>

#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/decode_config.cuh"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {

[[nodiscard]] KernelSource source_of(const ForwardConfig& config, const Architecture& architecture);
[[nodiscard]] KernelSource source_of(const DecodeConfig& config);
[[nodiscard]] KernelSource plan_source();

/// A number that differs between any two kernels.
[[nodiscard]] std::uint64_t key_of(const ForwardConfig& config);
[[nodiscard]] std::uint64_t key_of(const DecodeConfig& config);
constexpr std::uint64_t kPlanKernelKey = 1;

}  // namespace onepass::cuda
