// The architecture that a kernel is compiled for.
#pragma once

#include "cuda/kernels/architectures.cuh"

// The host defines this where the GPU stands in for another.
#ifndef ONEPASS_CAPABILITY
#define ONEPASS_CAPABILITY (__CUDA_ARCH__ / 10)
#endif

namespace onepass::cuda {

constexpr Architecture kTarget = architecture_of(ONEPASS_CAPABILITY);

/// Where Hopper has a better instruction, the shared code takes it.
constexpr bool kIsHopper = kTarget.is_hopper();
constexpr bool kConvertsFloat8 = kTarget.capability >= 89;
constexpr bool kAddsVectorsAtomically = kTarget.capability >= 90;

}  // namespace onepass::cuda
