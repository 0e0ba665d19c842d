// The self-test: the conformance suite, run on a device against a float64 reference.
#pragma once

#include <string>
#include <vector>

#include "onepass/problem.hpp"

namespace onepass {

enum class Verdict : int { kPassed, kFailed, kSkipped };

struct CheckResult {
  Verdict verdict = Verdict::kPassed;
  std::string detail;  ///< What was wrong, or why the device cannot run the case.
};

/// The names of the suite's cases.
std::vector<std::string> check_cases();

/// Runs one case, or the random problem of any seed, as in "random/1234". Cases may run on many
/// threads at once.
CheckResult check(const std::string& name, Device device);

}  // namespace onepass
