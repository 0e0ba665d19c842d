// The backward pass on the CPU.
#pragma once

#include <cstddef>
#include <span>

#include "core/backward_call.hpp"
#include "cpu/backward_kernel.hpp"
#include "cpu/team.hpp"

namespace onepass::cpu {

[[nodiscard]] std::size_t backward_workspace_bytes(const BackwardKernel& kernel,
                                                   const BackwardCall& call);

void backward(const BackwardKernel& kernel, const BackwardCall& call, std::span<std::byte> memory,
              const Team& team);

}  // namespace onepass::cpu
