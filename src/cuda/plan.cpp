// Plans on the GPU.
#include "core/errors.hpp"
#include "cuda/forward.hpp"

namespace onepass::cuda {

void make_plan(Gpu& /*gpu*/, const PlanCall& /*call*/, const Execution& /*execution*/) {
  fail(ErrorCode::kUnsupported, "the CUDA back end cannot make plans yet");
}

}  // namespace onepass::cuda
