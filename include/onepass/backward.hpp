// The gradients of attention. These functions are safe to call from many threads, and throw
// `Error`.
#pragma once

#include <cstddef>
#include <optional>

#include "onepass/attention.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// With p = exp(scores - lse) and delta = dout · out - dlse for each row, the gradient of a score
/// is p * (dout · v - delta).
///
/// Every element of dq, dk, dv, dsinks and dbias is written. Padding rows, rows that see no key and
/// keys that no query sees get zeros. The inputs may hold anything in padding rows.
struct BackwardProblem {
  /// The forward call. Its out and lse are inputs here, and lse is required. Both are used as
  /// given, so those of a larger set of keys give these keys' share of the gradients. It may
  /// have no cache layout, narrow type, interleave, qv or plan, and head sizes only to 256.
  Problem forward;
  Tensor dout;                 ///< The gradient of out, with its shape and type.
  std::optional<Tensor> dlse;  ///< The gradient of lse, with its shape and type. Default: 0.

  Tensor dq;  ///< With q's shape and type, and so on.
  Tensor dk;
  Tensor dv;
  std::optional<Tensor> dsinks;  ///< float32 (heads), whatever the type of the sinks.
  std::optional<Tensor> dbias;   ///< With the bias's shape and type.
};

/// The scratch memory that `attention_backward` needs. It is linear in the tokens, but for a mask's
/// tiles, and on a GPU for the terms of a `dbias` that is broadcast.
std::size_t backward_workspace_bytes(const BackwardProblem& problem);

/// Fills the gradients on the device that holds the tensors. The same call gives the same bits. On
/// CUDA it queues the work on the stream, never waits for the GPU, and can be captured in a graph.
/// The workspace may hold anything, and may have any alignment.
void attention_backward(const BackwardProblem& problem, const Execution& execution = {});

}  // namespace onepass
