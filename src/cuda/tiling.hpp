// How the forward kernel cuts up a call: its tiles, and the order of its work items.
#pragma once

#include <vector>

#include "core/call.hpp"
#include "core/portable/planner.hpp"
#include "cuda/kernels/forward_config.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// The kernel for `call`. It is one of `forward_configs` for the call's kind of layer.
[[nodiscard]] ForwardConfig choose_config(const Call& call, int multiprocessors);

[[nodiscard]] std::vector<ForwardConfig> forward_configs(const LayerKind& layer);

[[nodiscard]] Planner make_planner(const Call& call, int slabs, int multiprocessors);

}  // namespace onepass::cuda
