// The way of a bias's gradient from the backward kernel, which writes one term for each score that
// it visits, to the caller's tensor.
#pragma once

#include "core/backward_call.hpp"
#include "cuda/arena.hpp"
#include "cuda/gpu.hpp"

namespace onepass::cuda {

class BiasTerms {
 public:
  [[nodiscard]] static KernelSource source(DType dtype);

  BiasTerms() = default;

  /// The terms are the gradient itself, unless that is broadcast. Then they lie in the workspace.
  BiasTerms(const BackwardCall& call, Arena& arena);

  [[nodiscard]] const Table& table() const { return terms_; }

  /// These do nothing if no gradient is wanted.
  void clear(Gpu& gpu, CUstream stream) const;
  void sum(Gpu& gpu, CUstream stream) const;

 private:
  Table gradient_;
  Table terms_;
};

}  // namespace onepass::cuda
