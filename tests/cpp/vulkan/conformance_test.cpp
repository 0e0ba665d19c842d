// The conformance suite on Vulkan. Lavapipe takes seconds to compile each pipeline, so its tests
// choose cases that share few pipelines, and a sample of the others.
#include <gmock/gmock.h>

#include <algorithm>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/suite.hpp"
#include "vulkan/backend.hpp"

namespace onepass::vulkan {
namespace {

using conformance::Case;

constexpr Device kFirst{DeviceKind::kVulkan, 0};

bool is_refused(const Case& each) {
  const conformance::Variant& variant = each.variant;
  return each.backward || variant.pattern || variant.has_function() || variant.dropout > 0 ||
         (each.latent && each.cache.float8_queries) || each.quantize;
}

/// A device may be unable to allocate its tensors.
bool is_huge(const Case& each) {
  return each.q_layout.far || each.k_layout.far || each.out_layout.far;
}

void expect_passes(const Backend& backend, Device device, const Case& each) {
  const CheckResult result = conformance::run(each, backend, device);
  if (result.verdict == Verdict::kSkipped && is_huge(each)) return;
  EXPECT_EQ(result.verdict, is_refused(each) ? Verdict::kSkipped : Verdict::kPassed)
      << each.name << ": " << result.detail;
}

/// Runs the cases whose names start with these, in `dtype` if it is given. Each must name one.
void expect_pass(const Backend& backend, std::initializer_list<std::string_view> prefixes,
                 std::optional<DType> dtype = {}) {
  for (const std::string_view prefix : prefixes) {
    int found = 0;
    for (Case each : conformance::all_cases()) {
      if (!each.name.starts_with(prefix)) continue;
      ++found;
      each.dtype = dtype.value_or(each.dtype);
      expect_passes(backend, kFirst, each);
    }
    EXPECT_GT(found, 0) << prefix;
  }
}

void without_matrices(Capabilities& device) {
  device.float16_matrices.reset();
  device.bfloat16_matrices.reset();
  device.worker_keys = std::max(device.worker_keys, 32);
}

/// Small cases then get the tall tiles and the long loops that large ones have.
void with_one_unit(Capabilities& device) { device.compute_units = 1; }

TEST(EveryGpu, PassesTheConformanceSuite) {
  const BackendInfo info = backend().info();
  const auto plain = restricted_backend(without_matrices);
  const auto unsplit = restricted_backend(with_one_unit);
  int tested = 0;
  for (const DeviceInfo& gpu : info.devices) {
    if (!gpu.unavailable.empty() || gpu.name.starts_with("llvmpipe")) continue;
    ++tested;
    for (const Case& each : conformance::all_cases()) {
      expect_passes(backend(), gpu.device, each);
      expect_passes(*plain, gpu.device, each);
      expect_passes(*unsplit, gpu.device, each);
    }
  }
  if (tested == 0) GTEST_SKIP() << "there is no Vulkan GPU. " << info.unavailable;
}

/// A device with other tilings, on which every few blocks are a submission.
void lesser_device(Capabilities& device) {
  device.doubles_operands = true;
  device.compute_units = 3;
  device.worker_keys = 16;
  device.submission_flops = 1;
}

TEST(Lavapipe, PassesInPlainArithmetic) {
  const auto plain = restricted_backend(without_matrices);
  int tested = 0;
  for (const Case& each : conformance::all_cases()) {
    const bool is_usual =
        each.head_dim == 64 && each.value_dim == 64 && each.dtype == DType::kBFloat16;
    if (!is_usual || is_refused(each) || each.name.find("sampled/") != std::string::npos) {
      continue;
    }
    ++tested;
    expect_passes(*plain, kFirst, each);
  }
  EXPECT_GT(tested, 200);
}

TEST(Lavapipe, SurveysALongBiasInPlainArithmetic) {
  const auto unsplit = restricted_backend([](Capabilities& device) {
    without_matrices(device);
    with_one_unit(device);
  });
  const std::vector<Case>& cases = conformance::all_cases();
  const auto found = std::ranges::find(
      cases, "variant/hidden/cells_by_bias_inf_inf_of_1_queries/bfloat16", &Case::name);
  ASSERT_NE(found, cases.end());
  Case longer = *found;
  longer.keys = conformance::dense(1, 17000);  // More than two stretches.
  for (const int queries : {1, 9}) {           // One for each shader.
    longer.queries = conformance::dense(1, queries);
    expect_passes(*unsplit, kFirst, longer);
  }
}

TEST(Lavapipe, PassesWithMatrices) {
  ASSERT_THAT(backend().info().devices.at(0).architecture, testing::HasSubstr("matrices"));
  expect_pass(backend(), {"mask/causal", "variant/hidden/cells_by_bias"}, DType::kFloat16);
  expect_pass(backend(), {"serving/ggml/q8_0_q4_0/"});
  expect_pass(*restricted_backend(lesser_device), {"mask/window_17"}, DType::kFloat16);
}

TEST(Lavapipe, ChecksTheGuessedLayoutOfMatrices) {
  const auto right = restricted_backend([](Capabilities& device) { device.row_run = 1; });
  const auto wrong = restricted_backend([](Capabilities& device) { device.row_run = 8; });
  expect_pass(*right, {"mask/window_17"}, DType::kFloat16);
  expect_pass(*wrong, {"mask/window_17"}, DType::kFloat16);
}

TEST(Lavapipe, ReadsEveryType) {
  expect_pass(backend(), {"serving/ggml/", "variant/bias/slopes_of", "head_size/72/"});
}

TEST(Lavapipe, PassesASample) {
  expect_pass(backend(), {"mask/causal", "variant/hidden/cells_by_bias", "serving/ggml/q8_0_q5_1/",
                          "long_sum/"});
}

}  // namespace
}  // namespace onepass::vulkan
