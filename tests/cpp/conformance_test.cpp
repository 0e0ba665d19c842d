// The conformance suite passes everywhere, and would notice if it should not.
#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <optional>
#include <ostream>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "api/dispatch.hpp"
#include "conformance/case.hpp"
#include "conformance/compare.hpp"
#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "conformance/suite.hpp"
#include "core/elements.hpp"
#include "core/errors.hpp"
#include "onepass/check.hpp"

namespace onepass::conformance {
namespace {

using testing::AllOf;
using testing::HasSubstr;

struct Target {
  std::string name;
  const Backend* backend;
  Device device;
  std::string unavailable;
  bool has_fast_mode = false;

  friend std::ostream& operator<<(std::ostream& text, const Target& target) {
    return text << target.name;
  }
};

std::vector<Target> targets() {
  std::vector<Target> all;
  for (const Backend* backend : cpu::supported_backends()) {
    all.push_back({.name = backend->info().devices.front().architecture, .backend = backend});
  }
  const BackendInfo cuda = cuda::backend().info();
  if (cuda.devices.empty()) all.push_back({.name = "cuda", .unavailable = cuda.unavailable});
  for (const DeviceInfo& gpu : cuda.devices) {
    all.push_back({concat("cuda", gpu.device.index), &cuda::backend(), gpu.device, gpu.unavailable,
                   gpu.architecture == "sm_90a"});
  }
  return all;
}

bool is_beyond_cuda(const Case& description) {
  const bool is_wide = std::max(description.head_dim, description.value_dim) > 256;
  const std::optional<DType> cache = description.cache.dtype;
  return description.variant.needs_cpu ||
         (cache && (!is_narrow(*cache) || is_wide || description.latent));
}

bool is_beyond_cpu(const Case& description) { return description.variant.has_function(); }

/// These are slow, and test how work is shared or masks are read.
bool is_alike_in_every_instruction_set(const std::string& name) {
  const auto has = [&](const char* part) { return name.find(part) != std::string::npos; };
  if (name.starts_with("variant/")) {
    return !has("/together/") && !has("/hidden/") && !has("/layout/") && !has("/float32/");
  }
  return name.starts_with("backward/long/") || name.starts_with("backward/many_items/") ||
         name.starts_with("eight_bit/");
}

using EveryDevice = testing::TestWithParam<Target>;

TEST_P(EveryDevice, PassesTheConformanceSuite) {
  const Target& target = GetParam();
  if (!target.unavailable.empty()) GTEST_SKIP() << target.unavailable;
  const std::vector<DType> dtypes = target.backend->info().dtypes;
  for (const Case& description : all_cases()) {
    const bool is_lesser_cpu = target.device == Device{} && target.backend != &cpu::backend();
    if (is_lesser_cpu && is_alike_in_every_instruction_set(description.name)) continue;
    const bool is_served =
        testing::Value(dtypes, testing::Contains(description.dtype)) &&
        (target.has_fast_mode || !description.quantize) &&
        !(target.device == Device{} ? is_beyond_cpu : is_beyond_cuda)(description);
    const CheckResult result = run(description.name, *target.backend, target.device);
    EXPECT_EQ(result.verdict, is_served ? Verdict::kPassed : Verdict::kSkipped)
        << description.name << ": " << result.detail;
  }
}

INSTANTIATE_TEST_SUITE_P(Conformance, EveryDevice, testing::ValuesIn(targets()),
                         testing::PrintToStringParamName());

TEST(Suite, NamesAreUnique) {
  const std::vector<std::string> names = check_cases();
  EXPECT_EQ(std::set(names.begin(), names.end()).size(), names.size());
}

TEST(Suite, RefusesAnUnknownName) {
  EXPECT_THAT([] { check("nonsense", {}); }, testing::ThrowsMessage<Error>(HasSubstr("nonsense")));
}

TEST(Suite, NeedsFewKindsOfGpuKernel) {
  using Kind = std::tuple<DType, std::optional<DType>, bool, int, int, bool, bool, bool, bool>;
  std::set<Kind> serving;
  std::set<Kind> others;
  for (const Case& each : all_cases()) {
    if (each.dtype == DType::kFloat32 || each.backward || is_beyond_cuda(each)) continue;
    if (each.name.starts_with("variant/") || each.name.starts_with("eight_bit/")) continue;
    (each.name.starts_with("serving/") ? serving : others)
        .emplace(each.dtype, each.cache.dtype, each.cache.float8_queries, each.head_dim,
                 each.value_dim, each.softcap > 0, each.alibi != Slopes::kNone, each.latent,
                 each.batch_invariant);
  }
  EXPECT_LE(serving.size(), 26);
  EXPECT_LE(others.size(), 50);
}

/// The CPU back end with a fault.
class Faulty final : public Backend {
 public:
  using Forward = std::function<void(Call)>;

  explicit Faulty(Forward forward) : forward_(std::move(forward)) {}

  [[nodiscard]] BackendInfo info() const override { return cpu::backend().info(); }
  [[nodiscard]] std::size_t workspace_bytes(const Call& /*call*/) const override { return 0; }
  void forward(const Call& call, const Execution& /*execution*/) const override { forward_(call); }
  void make_plan(const Call& call, const Execution& execution) const override {
    cpu::backend().make_plan(call, execution);
  }
  void make_mask_tiles(const Call& call, const Execution& execution) const override {
    cpu::backend().make_mask_tiles(call, execution);
  }
  void write_cache(int device, const CacheWrite& write, const Execution& execution) const override {
    cpu::backend().write_cache(device, write, execution);
  }
  void merge(int device, const Merge& merge, const Execution& execution) const override {
    cpu::backend().merge(device, merge, execution);
  }
  [[nodiscard]] std::shared_ptr<std::byte> allocate(int device, std::size_t bytes) const override {
    return cpu::backend().allocate(device, bytes);
  }
  void copy(int device, void* to, const void* from, std::size_t bytes,
            Direction direction) const override {
    cpu::backend().copy(device, to, from, bytes, direction);
  }
  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall& call) const override {
    return cpu::backend().backward_workspace_bytes(call);
  }
  void backward(const BackwardCall& call, const Execution& execution) const override {
    cpu::backend().backward(call, execution);
  }

 private:
  Forward forward_;
};

void compute(const Call& call) { cpu::backend().forward(call, {}); }

std::string failure_of(const std::string& name, const Faulty::Forward& forward) {
  const CheckResult result = run(name, Faulty(forward), {});
  EXPECT_EQ(result.verdict, Verdict::kFailed) << name;
  return result.detail;
}

TEST(Suite, LocatesOneWrongElement) {
  const std::string detail = failure_of("layout/separate_qkv/bfloat16", [](const Call& call) {
    compute(call);
    auto* row = call.out.row<std::uint16_t>(1, 70, 2);
    row[5] = narrow_bfloat16(widen_bfloat16(row[5]) + 0.03F);
  });
  EXPECT_THAT(detail,
              AllOf(HasSubstr("sequence 1, token 70, head 2, dim 5"), HasSubstr("1 of 1200 rows")));
}

TEST(Suite, PassesNoResultThatTheReferenceCannotJudge) {
  const Fixture fixture(*std::ranges::find(all_cases(), "head_size/64/float32", &Case::name));
  attention(fixture.problem);
  *static_cast<float*>(fixture.problem.v.data) = std::numeric_limits<float>::quiet_NaN();
  EXPECT_THAT(compare(fixture.problem), HasSubstr("expected nan"));
}

TEST(Suite, CatchesAScaleThatIsSlightlyOff) {
  const auto fault = [](Call call) {
    call.scores.scale *= 1.0001F;
    compute(call);
  };
  EXPECT_THAT(failure_of("head_size/128/bfloat16", fault), HasSubstr("lse: error"));
  EXPECT_THAT(failure_of("head_size/128/float32", fault), HasSubstr("out: error"));
}

TEST(Suite, CatchesAWindowThatIsOneKeyTooWide) {
  const auto fault = [](Call call) {
    ++call.visibility.left;
    compute(call);
  };
  EXPECT_THAT(failure_of("mask/window_300/bfloat16", fault), HasSubstr("out: error"));
}

TEST(Suite, StaysSharpForExtremeScores) {
  const auto fault = [](const Call& call) {
    compute(call);
    auto* row = call.out.row<std::uint16_t>(0, 3, call.batch.heads - 1);
    write_float(row, call.dtype, 0, read_float(row, call.dtype, 0) + 0.1F);
  };
  for (const Case& each : all_cases()) {
    const bool has_unit_values = !each.v && each.dtype != DType::kFloat32;
    if (each.name.starts_with("extreme/") && each.head_dim == 64 && has_unit_values &&
        each.queries.used[0] > 3) {
      EXPECT_THAT(failure_of(each.name, fault), HasSubstr("out: error"));
    }
  }
}

TEST(Suite, CatchesUnwrittenPadding) {
  const auto fault = [](Call call) {
    call.batch.queries.tokens -= 2;
    compute(call);
  };
  EXPECT_THAT(failure_of("batch/rows_after_the_last_sequence/bfloat16", fault),
              HasSubstr("padding row 98"));
}

TEST(Suite, CatchesAReadOfUnusedKeys) {
  const auto fault = [](Call call) {
    call.batch.keys.used = {};
    compute(call);
  };
  EXPECT_THAT(failure_of("batch/used_lengths/bfloat16", fault), HasSubstr("got nan"));
}

TEST(Suite, CatchesStrayWrites) {
  for (const int element : {-1, 64}) {  // In the guard band, and in the gap after a row.
    const auto fault = [&](const Call& call) {
      compute(call);
      call.out.row<float>(0, 0, 0)[element] = 0;
    };
    EXPECT_THAT(failure_of("layout/outputs_odd_gaps/float32", fault),
                HasSubstr(concat("stray write changed byte ", 4 * element)));
  }
}

TEST(Suite, CatchesBitsThatVary) {
  int runs = 0;
  const auto fault = [&](const Call& call) {
    compute(call);
    *call.out.row<std::uint32_t>(0, 0, 0) ^= runs++;
  };
  EXPECT_THAT(failure_of("head_size/64/float32", fault), HasSubstr("second run differs"));
}

TEST(Suite, CatchesAReadOfPagesBeforeTheWindow) {
  const auto fault = [](Call call) {
    call.visibility.left += 16;
    compute(call);
  };
  EXPECT_THAT(failure_of("serving/pages/of_16_freed_before_window_decode/bfloat16", fault),
              HasSubstr("got nan"));
}

TEST(Suite, CatchesMixedUpScales) {
  const auto one_sequence = [](Call call) {
    call.scales.v_descale.sequence_stride = 0;
    compute(call);
  };
  EXPECT_THAT(failure_of("serving/plan/float8/bfloat16", one_sequence), HasSubstr("out: error"));
  const auto one_head = [](Call call) {
    call.scales.v_scale.head_stride = 0;
    compute(call);
  };
  EXPECT_THAT(failure_of("serving/int8/wide_scales_decode/float16", one_head),
              HasSubstr("out: error"));
}

TEST(Suite, EightBitBoundsCatchAWrongScaleKeyOrMask) {
  for (const char* name : {"eight_bit/float8/window/bfloat16", "eight_bit/fast/window/bfloat16"}) {
    const auto faults_with = [&](void (*change)(Call&)) {
      const Fixture fixture(*std::ranges::find(all_cases(), name, &Case::name));
      Problem exact = fixture.problem;
      exact.quantize = false;
      Call call = validate(exact);
      change(call);
      compute(call);
      return compare(fixture.problem, {.multiplies_in_eight_bits = true});
    };
    EXPECT_EQ(faults_with([](Call&) {}), "");
    EXPECT_THAT(faults_with([](Call& call) { call.scores.scale *= 1.1F; }), HasSubstr("out: "));
    EXPECT_THAT(faults_with([](Call& call) { call.k.head_stride = 0; }), HasSubstr("out: "));
    EXPECT_THAT(faults_with([](Call& call) { ++call.visibility.left; }), HasSubstr("out: "));
  }
}

TEST(Suite, CatchesBitsThatDependOnTheBatch) {
  const auto fault = [](Call call) {
    call.batch_invariant = false;
    compute(call);
  };
  EXPECT_THAT(failure_of("serving/invariant/chunked_prompts/float32", fault),
              HasSubstr("chunks of 1 differs"));
}

TEST(Suite, CatchesAWrongBiasOrDropout) {
  const auto one_head = [](Call call) {
    call.bias.byte_strides[1] = 0;
    compute(call);
  };
  EXPECT_THAT(failure_of("variant/bias/plain/bfloat16", one_head), HasSubstr("out: error"));
  const auto more_dropped = [](Call call) {
    call.dropout.dropped_chances += 64;
    compute(call);
  };
  EXPECT_THAT(failure_of("variant/dropout/plain/bfloat16", more_dropped), HasSubstr("out: error"));
}

TEST(Suite, LocatesOneWrongEntryOfDbias) {
  const Fixture fixture(*std::ranges::find(
      all_cases(), "variant/backward/bias/layout/aligned_float32/bfloat16", &Case::name));
  const BackwardProblem problem = fixture.backward.value_or(BackwardProblem{});
  std::vector<std::byte> workspace(backward_workspace_bytes(problem));
  attention_backward(problem, {.workspace = workspace});
  static_cast<float*>(problem.dbias.value_or(Tensor{}).data)[140] *= 1.05F;
  EXPECT_THAT(compare_gradients(problem),
              AllOf(HasSubstr("row 1 of all, key 4"), HasSubstr("1 of 38080 entries")));
}

TEST(Suite, SkipsWithTheBackEndsReason) {
  const Faulty backend([](const Call&) { fail(ErrorCode::kUnsupported, "no float32 here"); });
  const CheckResult result = run("head_size/64/float32", backend, {});
  EXPECT_EQ(result.verdict, Verdict::kSkipped);
  EXPECT_EQ(result.detail, "no float32 here");
}

}  // namespace
}  // namespace onepass::conformance
