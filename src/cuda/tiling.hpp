// How the forward kernel cuts up a call: its tiles, and the order of its work items.
#pragma once

#include <vector>

#include "core/call.hpp"
#include "core/portable/planner.hpp"
#include "cuda/arena.hpp"
#include "cuda/kernels/architectures.cuh"
#include "cuda/kernels/forward_config.cuh"
#include "cuda/kernels/forward_params.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

struct Tiling {
  ForwardConfig config;  ///< One of `forward_configs` for the call's kind of layer.
  Planner planner;
  int threads = 0;
  int shared_bytes = 0;

  [[nodiscard]] PartStore take_parts(Arena& arena) const;
};

constexpr int kMostParts = 64;

/// Whether the prefill kernel may split a tile's keys among several multiprocessors.
[[nodiscard]] bool may_split_keys(const LayerKind& layer);

/// For the segments of `call` that have more than `decode_tokens` query rows.
[[nodiscard]] Tiling choose_tiling(const Call& call, const LayerKind& layer, int decode_tokens,
                                   const Architecture& architecture, int multiprocessors,
                                   int most_parts);

[[nodiscard]] std::vector<ForwardConfig> forward_configs(const LayerKind& layer,
                                                         const Architecture& architecture);

}  // namespace onepass::cuda
