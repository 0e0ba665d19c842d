// The tiles of the `mma.sync` kernels, fitted to a card's shared memory.
#pragma once

#include <optional>

#include "cuda/kernels/sm80/shapes.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// `config` with blocks of keys that suit its slabs. Nothing if fewer slabs do better in any call.
[[nodiscard]] std::optional<ForwardConfig> fit_warps(ForwardConfig config, const LayerKind& layer,
                                                     const Architecture& architecture);

/// `config` with steps that are short enough to fit.
[[nodiscard]] BackwardConfig fit_warps(BackwardConfig config, const LayerKind& layer,
                                       const Architecture& architecture);

}  // namespace onepass::cuda
