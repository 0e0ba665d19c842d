// Runs a sample of the conformance suite on each instruction set that the processor has. It needs
// no test framework, so it cross-compiles, and it is for runs that are too slow for the whole
// suite.
//
//   sample_suite N [SET]    every Nth case that is small. SET must be the best instruction set.
#include <cstdio>
#include <numeric>
#include <string>

#include "conformance/case.hpp"
#include "conformance/suite.hpp"
#include "cpu/backend.hpp"

namespace onepass::conformance {
namespace {

std::string name_of(const Backend& backend) { return backend.info().devices.front().architecture; }

bool is_small(const Case& each) {
  constexpr double kMostProducts = 3e7;
  const double scores = std::inner_product(each.queries.used.begin(), each.queries.used.end(),
                                           each.keys.used.begin(), 0.0);
  return scores * each.heads * (each.head_dim + each.value_dim) <= kMostProducts;
}

/// Each instruction set starts at another case, so together they cover more.
bool passes_sample(int period) {
  bool passes = true;
  for (int first = 0; const Backend* backend : cpu::supported_backends()) {
    int ran = 0;
    for (int place = first++; const Case& each : all_cases()) {
      if (each.variant.has_function() || each.quantize || !is_small(each) || place++ % period != 0)
        continue;
      const CheckResult result = run(each.name, *backend, {});
      ++ran;
      if (result.verdict == Verdict::kPassed) continue;
      std::printf("%s: %s\n", each.name.c_str(), result.detail.c_str());
      passes = false;
    }
    std::printf("%s: ran %d of %zu cases\n", name_of(*backend).c_str(), ran, all_cases().size());
  }
  return passes;
}

}  // namespace
}  // namespace onepass::conformance

int main(int count, char** arguments) try {
  const std::string best = onepass::conformance::name_of(onepass::cpu::backend());
  if (count > 2 && best != arguments[2]) {
    std::printf("the best instruction set is %s, not %s\n", best.c_str(), arguments[2]);
    return 1;
  }
  return onepass::conformance::passes_sample(count > 1 ? std::stoi(arguments[1]) : 1) ? 0 : 1;
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
