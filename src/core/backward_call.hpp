// A `BackwardProblem` that has passed validation, in the one form that back ends read.
#pragma once

#include "core/call.hpp"
#include "core/portable/views.hpp"
#include "onepass/backward.hpp"

namespace onepass {

constexpr int kMaxBackwardHeadDim = 256;

struct BackwardCall {
  Call forward;  ///< Its out and lse are only read.
  HeadsView dout;
  HeadsView dlse;  ///< Its data is null if there is none.
  HeadsView dq;
  HeadsView dk;
  HeadsView dv;
  HeadsView dsinks;  ///< float32, by head alone. Its data is null if it is not wanted.
  Table dbias;  ///< Shaped like the bias, and written to. Its data is null if it is not wanted.

  /// There is nothing to write. Back ends never get such a call, but they do get one whose
  /// queries, keys or both have no elements, and write zeros to the rest.
  [[nodiscard]] bool empty() const {
    const Batch& batch = forward.batch;
    const bool has_keys = batch.keys.entries > 0 && batch.keys.tokens > 0;
    if (dbias) return false;
    return batch.heads == 0 || (forward.empty() && !has_keys && dsinks.data == nullptr);
  }
};

/// Throws `Error`, naming the argument and the rule, unless the problem is well formed.
BackwardCall validate(const BackwardProblem& problem);

}  // namespace onepass
