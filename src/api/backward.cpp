#include "onepass/backward.hpp"

#include "api/dispatch.hpp"
#include "api/execution.hpp"
#include "core/backward_call.hpp"

namespace onepass {

std::size_t backward_workspace_bytes(const BackwardProblem& problem) {
  const BackwardCall call = validate(problem);
  return call.empty() ? 0 : backend_of(call.forward.device.kind).backward_workspace_bytes(call);
}

void attention_backward(const BackwardProblem& problem, const Execution& execution) {
  validate(execution);
  const BackwardCall call = validate(problem);
  if (call.empty()) return;
  const Backend& backend = backend_of(call.forward.device.kind);
  const auto needed_bytes = [&] { return backend.backward_workspace_bytes(call); };
  backend.backward(call, with_workspace(execution, needed_bytes));
}

}  // namespace onepass
