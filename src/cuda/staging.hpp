// The kernels move 16 aligned bytes at a time. A tensor that does not allow it, such as one with an
// odd head size, goes through a dense copy in the caller's workspace.
#pragma once

#include <cstddef>
#include <span>

#include "core/call.hpp"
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

  [[nodiscard]] static std::size_t workspace_bytes(const Call& call);
  [[nodiscard]] static KernelSource copy_source();

  /// Refuses a workspace that is too small.
  Staging(const Call& call, std::span<std::byte> workspace);

  void copy_inputs(Gpu& gpu, CUstream stream) const;
  void copy_output(Gpu& gpu, CUstream stream) const;

  Staged q;
  Staged k;
  Staged v;
  Staged out;

 private:
  /// Lays the copies out from `workspace` on.
  Staging(const Call& call, std::uintptr_t workspace);

  std::size_t bytes_ = 0;
};

}  // namespace onepass::cuda
