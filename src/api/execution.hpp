// Checks an `Execution`, and asks its allocator for a workspace.
#pragma once

#include <cstddef>

#include "core/errors.hpp"
#include "onepass/attention.hpp"

namespace onepass {

inline void validate(const Execution& execution) {
  require(execution.threads >= 0, "threads (", execution.threads, ") must not be negative");
  require(execution.sm_margin >= 0, "sm_margin (", execution.sm_margin, ") must not be negative");
}

/// `needed_bytes` is called only if the allocator is to supply the workspace.
template <typename Size>
Execution with_workspace(Execution execution, const Size& needed_bytes) {
  const Allocator& allocator = execution.allocator;
  if (!execution.workspace.empty() || allocator.allocate == nullptr) return execution;
  const std::size_t bytes = needed_bytes();
  if (bytes == 0) return execution;
  std::byte* memory = allocator.allocate(allocator.context, bytes);
  require(memory != nullptr, "allocator returned null for a workspace of ", bytes, " bytes");
  execution.workspace = {memory, bytes};
  return execution;
}

}  // namespace onepass
