#include "onepass/check.hpp"

#include "api/dispatch.hpp"
#include "conformance/suite.hpp"

namespace onepass {

std::vector<std::string> check_cases() { return conformance::case_names(); }

CheckResult check(const std::string& name, Device device) {
  return conformance::run(name, backend_of(device.kind), device);
}

}  // namespace onepass
