// How the backward pass cuts up a call: its kernels, their tiles, and the order of the work items.
#pragma once

#include <optional>
#include <vector>

#include "core/backward_call.hpp"
#include "core/portable/key_planner.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/backward_config.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

[[nodiscard]] LayerKind backward_layer(const BackwardCall& call);

/// The kernel that sums dQ by itself. None if the main kernel does.
[[nodiscard]] std::optional<ForwardConfig> dq_pass_config(const LayerKind& layer,
                                                          const Architecture& architecture,
                                                          bool is_causal);

/// Every configuration that a call on a layer of this kind may use.
[[nodiscard]] std::vector<BackwardConfig> backward_configs(const LayerKind& layer,
                                                           const Architecture& architecture);

/// The one or two kernels that serve a call, in the order in which they run.
[[nodiscard]] std::vector<BackwardConfig> choose_configs(const Call& call, const LayerKind& layer,
                                                         const Architecture& architecture);

[[nodiscard]] int item_keys_of(const BackwardConfig& config, const Architecture& architecture);

/// Among how many items the query heads of a KV head are divided. It decides the order of sums and
/// the size of the workspace, so it depends on the call alone, and not on the GPU.
[[nodiscard]] int parts_of_group(const Call& call);

[[nodiscard]] KeyPlanner plan_backward(const Call& call, const BackwardConfig& config,
                                       const Architecture& architecture, int multiprocessors);

}  // namespace onepass::cuda
