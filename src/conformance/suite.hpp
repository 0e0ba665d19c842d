// The conformance suite: one set of named cases that every back end must pass.
#pragma once

#include <string>
#include <vector>

#include "core/backend.hpp"
#include "onepass/check.hpp"

namespace onepass::conformance {

struct Case;

[[nodiscard]] std::vector<std::string> case_names();

/// Throws only for an unknown name. An error of the back end is a failed or a skipped case.
[[nodiscard]] CheckResult run(const std::string& name, const Backend& backend, Device device);
[[nodiscard]] CheckResult run(const Case& description, const Backend& backend, Device device);

}  // namespace onepass::conformance
