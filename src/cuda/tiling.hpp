// How the forward kernel cuts up a call: its tiles, and the order of its work items.
#pragma once

#include <vector>

#include "core/call.hpp"
#include "core/portable/planner.hpp"
#include "cuda/kernels/forward_config.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

struct Tiling {
  ForwardConfig config;  ///< One of `forward_configs` for the call's kind of layer.
  Planner planner;
};

[[nodiscard]] Tiling choose_tiling(const Call& call, int multiprocessors);

[[nodiscard]] std::vector<ForwardConfig> forward_configs(const LayerKind& layer);

}  // namespace onepass::cuda
