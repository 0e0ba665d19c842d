// The backward pass on CUDA: from a call to the kernels that serve it.
#pragma once

#include <cstddef>

#include "core/backward_call.hpp"
#include "onepass/attention.hpp"

namespace onepass::cuda {

class Gpu;

[[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall& call);

/// `gpu`'s context must be current.
void backward(Gpu& gpu, const BackwardCall& call, const Execution& execution);

}  // namespace onepass::cuda
