// The kernels move 16 aligned bytes at a time. A tensor that does not allow it, such as one with an
// odd head size, goes through a dense copy in the caller's workspace.
#pragma once

#include "core/call.hpp"
#include "cuda/arena.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernels/heads_tensor.cuh"

namespace onepass::cuda {

class Staging {
 public:
  /// One tensor as the caller holds it, and as the kernels see it. Most often they are the same.
  struct Staged {
    HeadsTensor callers;
    HeadsTensor aligned;
    bool is_copy = false;

    void copy_in(Gpu& gpu, CUstream stream) const;
    void copy_out(Gpu& gpu, CUstream stream) const;
  };

  [[nodiscard]] static KernelSource copy_source();
  [[nodiscard]] static bool is_aligned(const HeadsTensor& tensor);
  [[nodiscard]] static HeadsTensor dense_like(HeadsTensor tensor, Arena& arena);
  [[nodiscard]] static bool is_cache_aligned(const Call& call);

  Staging() = default;

  /// K and V are never copied if `cache_in_place`.
  Staging(const Call& call, bool cache_in_place, Arena& arena);

  void copy_inputs(Gpu& gpu, CUstream stream) const;
  void copy_output(Gpu& gpu, CUstream stream) const;

  Staged q;
  Staged qv;
  Staged k;
  Staged v;
  Staged out;
};

}  // namespace onepass::cuda
