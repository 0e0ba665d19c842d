// Attention on the CPU.
#pragma once

#include <vector>

#include "core/backend.hpp"

namespace onepass::cpu {

/// One back end for each instruction set that this processor has, the fastest first.
[[nodiscard]] const std::vector<const Backend*>& supported_backends();

[[nodiscard]] inline const Backend& backend() { return *supported_backends().front(); }

}  // namespace onepass::cpu
