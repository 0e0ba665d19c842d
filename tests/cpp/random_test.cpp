// The random problems reach every feature with few GPU kernels, and the CPU passes them.
#include <gmock/gmock.h>

#include <algorithm>
#include <cstdint>
#include <functional>
#include <set>
#include <tuple>
#include <utility>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/fixture.hpp"
#include "conformance/suite.hpp"
#include "core/backward_call.hpp"
#include "core/call.hpp"
#include "core/portable/range.hpp"
#include "cpu/backend.hpp"

namespace onepass::conformance {
namespace {

std::vector<Case> first_problems(int count) {
  std::vector<Case> problems;
  problems.reserve(count);
  for (int seed = 0; seed < count; ++seed) problems.push_back(random_problem(seed));
  return problems;
}

/// An empty problem never reaches the back end, which is what refuses a function.
bool is_refused(const Case& problem) {
  if (problem.quantize) return true;
  if (!problem.variant.has_function()) return false;
  const Fixture fixture(problem);
  return !(fixture.backward ? validate(*fixture.backward).empty()
                            : validate(fixture.problem).empty());
}

/// Each repeat takes the next seeds, so --gtest_repeat=70 runs 11,200.
TEST(RandomProblems, PassOnTheCpusInstructionSetsInTurn) {
  static std::uint64_t seed = 0;
  const std::vector<const Backend*>& backends = cpu::supported_backends();
  for (const std::uint64_t end = seed + 160; seed < end; ++seed) {
    const Backend& backend = *backends[Random(seed).bits() % backends.size()];
    const Case problem = random_problem(seed);
    const CheckResult result = run(problem.name, backend, {});
    EXPECT_EQ(result.verdict, is_refused(problem) ? Verdict::kSkipped : Verdict::kPassed)
        << problem.name << " on " << backend.info().devices.front().architecture << ": "
        << result.detail;
  }
}

TEST(RandomProblems, PassWithSharpFloat32ScoresAndWithMasksOverNoKeys) {
  for (const Backend* backend : cpu::supported_backends()) {
    for (const char* name :
         {"random/5489", "random/30719", "random/12726", "random/24307", "random/32222"}) {
      const CheckResult result = run(name, *backend, {});
      EXPECT_EQ(result.verdict, Verdict::kPassed) << name << ": " << result.detail;
    }
  }
}

/// In each, a few large scores decide a row, and plain attention happens to round them well.
TEST(RandomProblems, PassWhereFloat32CannotHoldTheScores) {
  for (const Backend* backend : cpu::supported_backends()) {
    for (const int seed : {4319, 24344, 41534, 42059, 64564, 74219}) {
      const CheckResult result = run(random_problem(seed).name, *backend, {});
      EXPECT_EQ(result.verdict, Verdict::kPassed) << seed << ": " << result.detail;
    }
  }
}

TEST(RandomProblems, ReachEveryFeature) {
  using Has = std::function<bool(const Case&)>;
  const auto cache_of = [](DType dtype) {
    return [dtype](const Case& each) { return each.cache.dtype == dtype; };
  };
  const std::pair<const char*, Has> features[] = {
      {"packed", [](const Case& each) { return each.keys.packed; }},
      {"paged", [](const Case& each) { return each.cache.page_size > 0; }},
      {"shared prefixes", [](const Case& each) { return each.sharers > 0; }},
      {"ranks", [](const Case& each) { return each.ranks.world_size > 1; }},
      {"latent", [](const Case& each) { return each.latent; }},
      {"invariant", [](const Case& each) { return each.batch_invariant; }},
      {"lossy", [](const Case& each) { return each.is_lossy(); }},
      {"float8", cache_of(DType::kFloat8)},
      {"int4", cache_of(DType::kInt4Pair)},
      {"ggml", cache_of(DType::kQ5_1)},
      {"mask's gradients", [](const Case& each) { return each.backward && each.variant.pattern; }},
      {"bias's gradients", [](const Case& each) { return each.backward && each.variant.bias; }},
      {"dropout", [](const Case& each) { return each.variant.dropout > 0; }},
      {"functions", [](const Case& each) { return each.variant.has_function(); }},
      {"odd head size", [](const Case& each) { return each.head_dim % 2 == 1; }},
      {"misaligned", [](const Case& each) { return each.k_layout.offset > 0; }},
      {"reversed", [](const Case& each) { return each.out_layout.reversed.has_value(); }},
      {"one buffer", [](const Case& each) { return each.storage == Storage::kQkvByHeads; }},
      {"no sequences", [](const Case& each) { return each.queries.used.empty(); }},
      {"no keys", [](const Case& each) { return std::ranges::count(each.keys.used, 0) > 0; }},
  };
  const std::vector<Case> problems = first_problems(2000);
  for (const auto& [name, has] : features) {
    EXPECT_GE(std::ranges::count_if(problems, has), 10) << name;
  }
}

TEST(RandomProblems, ShareFewLayersOnAGpu) {
  std::set<std::tuple<DType, int, int, bool, bool>> layers;
  for (const Case& each : first_problems(3000)) {
    if (each.dtype == DType::kFloat32 || each.cache.value_dtype) continue;
    layers.emplace(each.dtype, round_up(each.head_dim, 8), round_up(each.value_dim, 8),
                   each.softcap > 0, each.alibi != Slopes::kNone);
  }
  EXPECT_LE(layers.size(), 32);
}

TEST(RandomProblems, NeedAWholeNumberForASeed) {
  for (const char* name : {"random/", "random/-1", "random/1x", "random/99999999999999999999"}) {
    EXPECT_THAT([&] { check(name, {}); }, testing::ThrowsMessage<Error>(testing::HasSubstr(name)));
  }
}

}  // namespace
}  // namespace onepass::conformance
