// The accuracy rule.
#pragma once

#include <optional>
#include <string>

#include "onepass/problem.hpp"

namespace onepass::conformance {

struct Strictness {
  /// out is representable in its type, so no rounding is allowed for.
  bool exact = false;
  /// The relative error of the device's tanh, which scores under a softcap inherit.
  double tanh_error = 0x1p-21;
  /// The device does so for prompts with float8 queries, and in the fast mode.
  bool multiplies_in_eight_bits = false;
  /// What `Backend::operand_dtype` says. The rule then is that of inputs of this type.
  std::optional<DType> operand_dtype;
};

/// Checks every row of `out` and `lse`, padding included, against float64. The problem must be in
/// host memory. Returns what is wrong and where, or nothing if all is well.
[[nodiscard]] std::string compare(const Problem& problem, const Strictness& strictness = {});

}  // namespace onepass::conformance
