// The pass that sums dQ by itself, where a sparse mask would make the ordered sums wait.
#pragma once

#include "cuda/gpu.hpp"
#include "cuda/kernels/forward_config.cuh"
#include "cuda/kernels/variant_params.cuh"
#include "cuda/staging.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

struct DqPass {
  ForwardConfig config;
  const Call& call;
  const Staging& inputs;
  const Staging& gradients;
  HeadsView deltas;
  /// The kernel before it in the stream sums dK and dV, and has waited for all others.
  bool beside_main_kernel = false;

  /// `launch` gives the stream, the margin, and as its blocks the multiprocessors to use.
  void run(Gpu& gpu, const LayerKind& layer, const VariantParams& variant, Launch launch) const;
};

}  // namespace onepass::cuda
