// The accuracy rule for gradients.
#pragma once

#include <string>

#include "conformance/compare.hpp"
#include "onepass/backward.hpp"

namespace onepass::conformance {

/// Checks every row of the gradients, padding included, against float64. The problem must be in
/// host memory. Returns what is wrong and where, or nothing if all is well.
[[nodiscard]] std::string compare_gradients(const BackwardProblem& problem,
                                            const Strictness& strictness = {});

}  // namespace onepass::conformance
