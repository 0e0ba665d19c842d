// The backward pass on CUDA: from a call to the kernels that serve it.
#pragma once

#include <cstddef>
#include <vector>

#include "core/backward_call.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "onepass/attention.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

class Gpu;

[[nodiscard]] std::size_t backward_workspace_bytes(const Gpu& gpu, const BackwardCall& call);

/// `gpu`'s context must be current.
void backward(Gpu& gpu, const BackwardCall& call, const Execution& execution);

/// Every kernel, but the one that copies, that `backward` may launch for such layers.
/// There are none if it refuses them.
[[nodiscard]] std::vector<KernelSource> backward_kernels(const LayerKind& layer,
                                                         const Architecture& architecture);

}  // namespace onepass::cuda
