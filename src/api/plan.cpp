#include "onepass/plan.hpp"

#include "api/dispatch.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"
#include "core/portable/prefix_plan.hpp"

namespace onepass {

std::int64_t plan_words(std::int64_t batch) {
  require(0 <= batch && batch <= kMaxQueryRows, "batch (", batch, ") must be from 0 to ",
          kMaxQueryRows);
  return PrefixPlan<int>::words(batch);
}

void make_plan(const PlanProblem& problem, const Execution& execution) {
  const PlanCall call = validate_plan(problem);
  backend_of(call.device.kind).make_plan(call, execution);
}

}  // namespace onepass
