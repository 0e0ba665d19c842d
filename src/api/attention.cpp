#include "onepass/attention.hpp"

#include "api/dispatch.hpp"
#include "api/execution.hpp"
#include "core/call.hpp"

namespace onepass {

std::size_t workspace_bytes(const Problem& problem) {
  const Call call = validate(problem);
  return call.empty() ? 0 : backend_of(call.device.kind).workspace_bytes(call);
}

void attention(const Problem& problem, const Execution& execution) {
  validate(execution);
  const Call call = validate(problem);
  if (call.empty()) return;
  const Backend& backend = backend_of(call.device.kind);
  backend.forward(call, with_workspace(execution, [&] { return backend.workspace_bytes(call); }));
}

}  // namespace onepass
