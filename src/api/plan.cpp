#include "onepass/plan.hpp"

#include "api/dispatch.hpp"
#include "api/execution.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {

std::int64_t plan_words(std::int64_t batch) {
  require(0 <= batch && batch <= kMaxQueryRows, "batch (", batch, ") must be from 0 to ",
          kMaxQueryRows);
  return Call::plan_words(batch);
}

void make_plan(const Problem& problem, const Execution& execution) {
  require(problem.plan.has_value(), "plan is needed: it is the tensor that make_plan fills");
  validate(execution);
  const Call call = validate(problem);
  if (!call.empty()) backend_of(call.device.kind).make_plan(call, execution);
}

std::int64_t mask_tile_words(const Problem& problem) {
  Problem without_tiles = problem;
  without_tiles.mask.tiles.reset();
  const Call call = validate(without_tiles);
  if (!call.sparsity) {
    fail(ErrorCode::kInvalidArgument, "a mask has tiles only if it has a pattern or a function");
  }
  return call.sparsity->words();
}

void make_mask_tiles(const Problem& problem, const Execution& execution) {
  require(problem.mask.tiles.has_value(),
          "tiles is needed: it is the tensor that make_mask_tiles fills");
  validate(execution);
  const Call call = validate(problem);
  if (!call.empty()) backend_of(call.device.kind).make_mask_tiles(call, execution);
}

}  // namespace onepass
