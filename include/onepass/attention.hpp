// Exact attention. These functions are safe to call from many threads, and throw `Error`.
#pragma once

#include <cstddef>
#include <span>

#include "onepass/error.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// The caller's resources that a call runs on.
struct Execution {
  void* stream = nullptr;          ///< CUDA: a `cudaStream_t` of the tensors' device.
  std::span<std::byte> workspace;  ///< `workspace_bytes(problem)` bytes on the tensors' device.
  int threads = 0;                 ///< CPU: how many threads to use. 0: OpenMP's setting.
};

/// The scratch memory that `attention` needs. It is 0 unless a tensor must be copied to a layout
/// that the GPU's copy engine can read, and never more than linear in the tokens.
std::size_t workspace_bytes(const Problem& problem);

/// Fills `problem.out` and `problem.lse` on the device that holds the tensors. On CUDA it queues
/// the work on the stream, never waits for the GPU, and can be captured in a graph.
void attention(const Problem& problem, const Execution& execution = {});

}  // namespace onepass
