// The fast mode's first pass, which writes 8-bit copies of Q, K and V to the workspace.
#pragma once

#include "core/call.hpp"
#include "cuda/arena.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernels/byte_scales.cuh"
#include "cuda/staging.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// The head size of Q and K once they are rotated.
[[nodiscard]] int rotated_head_dim(int head_dim);

class Quantized {
 public:
  [[nodiscard]] static KernelSource source(const LayerKind& layer);

  Quantized(const Call& call, const LayerKind& layer, Arena& arena);

  /// Fills the copies for the sequences that have at least `min_tokens` query rows.
  void fill(Gpu& gpu, const Staging& from, int min_tokens, CUstream stream) const;

  Batch batch;  ///< The call's, but its keys are those of the copies.
  HeadsTensor q;
  HeadsTensor k;
  QuantizedBlocks scales;

 private:
  const Call& call_;
  QuantizeConfig config_;
  float* centres_ = nullptr;
};

}  // namespace onepass::cuda
