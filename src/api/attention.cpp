#include "onepass/attention.hpp"

#include "api/dispatch.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

std::span<std::byte> allocate(const Allocator& allocator, std::size_t bytes) {
  if (bytes == 0) return {};
  std::byte* memory = allocator.allocate(allocator.context, bytes);
  require(memory != nullptr, "allocator returned null for a workspace of ", bytes, " bytes");
  return {memory, bytes};
}

}  // namespace

std::size_t workspace_bytes(const Problem& problem) {
  const Call call = validate(problem);
  return call.empty() ? 0 : backend_of(call.device.kind).workspace_bytes(call);
}

void attention(const Problem& problem, const Execution& execution) {
  require(execution.threads >= 0, "threads (", execution.threads, ") must not be negative");
  const Call call = validate(problem);
  if (call.empty()) return;
  const Backend& backend = backend_of(call.device.kind);
  Execution supplied = execution;
  if (execution.workspace.empty() && execution.allocator.allocate != nullptr) {
    supplied.workspace = allocate(execution.allocator, backend.workspace_bytes(call));
  }
  backend.forward(call, supplied);
}

}  // namespace onepass
