// The forward pass on CUDA: from a call to the kernels that serve it.
#pragma once

#include <cstddef>
#include <vector>

#include "core/call.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "onepass/attention.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

class Gpu;

[[nodiscard]] std::size_t forward_workspace_bytes(Gpu& gpu, const Call& call);

/// `gpu`'s context must be current.
void forward(Gpu& gpu, const Call& call, const Execution& execution);

void make_plan(Gpu& gpu, const Call& call, const Execution& execution);

/// Every kernel that `forward` may launch for layers of this kind.
[[nodiscard]] std::vector<KernelSource> forward_kernels(const LayerKind& layer,
                                                        const Architecture& architecture);

}  // namespace onepass::cuda
