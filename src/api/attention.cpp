#include "onepass/attention.hpp"

#include "api/dispatch.hpp"
#include "api/workspace.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {

std::size_t workspace_bytes(const Problem& problem) {
  const Call call = validate(problem);
  return call.empty() ? 0 : backend_of(call.device.kind).workspace_bytes(call);
}

void attention(const Problem& problem, const Execution& execution) {
  require(execution.threads >= 0, "threads (", execution.threads, ") must not be negative");
  const Call call = validate(problem);
  if (call.empty()) return;
  const Backend& backend = backend_of(call.device.kind);
  backend.forward(call, with_workspace(execution, [&] { return backend.workspace_bytes(call); }));
}

}  // namespace onepass
