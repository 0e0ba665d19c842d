// Runs the conformance suite on every device that this machine can use.
#include <iostream>
#include <string>

#include <onepass/check.hpp>
#include <onepass/system.hpp>

int main() {
  int failures = 0;
  for (const onepass::BackendInfo& backend : onepass::backends()) {
    if (!backend.unavailable.empty())
      std::cout << backend.name << ": " << backend.unavailable << '\n';
    for (const onepass::DeviceInfo& device : backend.devices) {
      // Mesa's software Vulkan driver would take half an hour.
      if (!device.unavailable.empty() || device.name.starts_with("llvmpipe")) continue;
      int passes = 0;
      for (const std::string& name : onepass::check_cases()) {
        const onepass::CheckResult result = onepass::check(name, device.device);
        if (result.verdict == onepass::Verdict::kPassed) ++passes;
        if (result.verdict != onepass::Verdict::kFailed) continue;
        ++failures;
        std::cout << name << ": " << result.detail << '\n';
      }
      std::cout << device.name << ": " << passes << " cases passed\n";
    }
  }
  return failures == 0 ? 0 : 1;
}
