// Promises of the CPU back end that the conformance suite does not cover.
#include <gmock/gmock.h>

#include <cmath>
#include <limits>
#include <numeric>
#include <thread>
#include <vector>

#include "conformance/compare.hpp"
#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "conformance/reference.hpp"
#include "core/elements.hpp"
#include "cpu/backend.hpp"
#include "cpu/splits.hpp"
#include "feature_table.hpp"
#include "onepass/attention.hpp"
#include "system_calls.hpp"

namespace onepass::conformance {
namespace {

TEST(Cpu, HasTheDocumentedFeatures) { EXPECT_THAT(untrue_cells("CPU", {}), testing::IsEmpty()); }

TEST(Cpu, GivesTheSameBitsWithAnyNumberOfThreads) {
  std::vector<Case> cases{{.queries = dense(1, 700),
                           .keys = dense(1, 1500),
                           .mask = {.window_left = 1100},
                           .dtype = DType::kFloat32}};
  for (int seed = 100; seed < 120; ++seed) {
    cases.push_back(random_case(seed));
    cases.push_back(random_serving_case(seed));
  }
  cases.push_back({.queries = dense(2, 1), .keys = cached({9000, 3000}), .dtype = DType::kFloat32});
  for (const Case& description : cases) {
    const Fixture alone(description);
    if (alone.planning) make_plan(*alone.planning);
    attention(alone.problem, {.threads = 1});
    for (const int threads : {2, 5, 16}) {
      const Fixture shared(description);
      if (shared.planning) make_plan(*shared.planning);
      attention(shared.problem, {.threads = threads});
      EXPECT_TRUE(alone.buffers == shared.buffers)
          << threads << " threads, case " << &description - cases.data();
    }
  }
}

TEST(Cpu, GivesTheSameBitsOnTheCallersThreads) {
  int rounds = 0;
  // One thread that takes the tasks backwards is the least that a pool may do.
  const auto run = [](void* context, int count, ThreadPool::Task* task, const void* argument) {
    ++*static_cast<int*>(context);
    for (int index = count - 1; index >= 0; --index) task(argument, index);
  };
  const Case description{
      .queries = packed({1, 200}), .keys = packed({9000, 300}), .kv_heads = 1, .mask = kCausal};
  const Fixture openmp(description);
  const Fixture pooled(description);
  attention(openmp.problem);
  attention(pooled.problem, {.threads = 3, .pool = {.run = run, .context = &rounds}});
  EXPECT_TRUE(openmp.buffers == pooled.buffers);
  EXPECT_GT(rounds, 0);
}

TEST(Cpu, SplitsALongDecodeUnlessItMustBeInvariant) {
  const Case description{
      .queries = dense(1, 1), .keys = cached({16384}), .kv_heads = 1, .head_dim = 8};
  Fixture fixture(description);
  EXPECT_GE(cpu::Splits(validate(fixture.problem)).tiles().size(), 16);
  fixture.problem.batch_invariant = true;
  EXPECT_EQ(cpu::Splits(validate(fixture.problem)).tiles().size(), 0);
}

Case sharing_2048_keys(Planning plan) {
  return {.queries = dense(6, 1),
          .keys = cached({2100, 2049, 2200, 2300, 2050, 2400}),
          .kv_heads = 2,
          .head_dim = 8,
          .cache = {.page_size = 16, .prefixes = {{2048, {0, 1, 2, 3, 4, 5}}}},
          .plan = plan};
}

TEST(Cpu, ReadsASharedPrefixOnceForEachKvHead) {
  const Case description = sharing_2048_keys(Planning::kFresh);
  const Fixture fixture(description);
  make_plan(fixture.planning.value_or(Problem{}));
  const Call call = validate(fixture.problem);
  const cpu::Splits splits(call);
  int keys_read = 0;
  for (const cpu::Tile& tile : splits.tiles()) keys_read += tile.keys.size();
  EXPECT_EQ(keys_read, 2 * 2048);
  for (int i = 0; i < 6; ++i) EXPECT_EQ(splits.partials().share_of(call.batch[i]).end_key, 2048);
}

TEST(Cpu, IsNotMisledByAWrongPlan) {
  for (const Planning plan : {Planning::kFresh, Planning::kStale, Planning::kGarbage}) {
    const Case description = sharing_2048_keys(plan);
    const Fixture fixture(description);
    if (fixture.planning) make_plan(*fixture.planning);
    // One member's first page changes too.
    const Tensor table = fixture.problem.cache.page_table.value_or(Tensor{});
    int* pages = static_cast<int*>(table.data) + 2 * table.strides[0];
    pages[0] = pages[1];
    attention(fixture.problem);
    EXPECT_EQ(compare(fixture.problem), "");
  }
}

TEST(Cpu, WidensEveryNarrowNumber) {
  for (const Backend* backend : cpu::supported_backends()) {
    for (const DType dtype : {DType::kFloat8, DType::kInt8, DType::kInt4Pair}) {
      const int dims = 256 * values_in(dtype);
      const Case description{.queries = dense(1, 1),
                             .heads = 1,
                             .value_dim = dims,
                             .cache = {.dtype = dtype},
                             .dtype = DType::kFloat32};
      const Fixture fixture(description);
      const Problem& problem = fixture.problem;
      auto* bytes = static_cast<std::uint8_t*>(problem.v.data);
      std::iota(bytes, bytes + 256, 0);
      if (const auto& scales = problem.quantization.v_scale) scale_at(*scales, {}) = 1;
      backend->forward(validate(problem), {});
      for (int dim = 0; dim < dims; ++dim) {
        EXPECT_THAT(element_of(problem.out, {}, dim),
                    testing::NanSensitiveFloatEq(element_of(problem.v, {}, dim)));
      }
    }
  }
}

TEST(Cpu, CountsEachValueOnceWhereARowsLastVectorOverlaps) {
  for (const Backend* backend : cpu::supported_backends()) {
    for (int dims = 1; dims <= 50; ++dims) {
      const Case description{.queries = packed({1, 9}),
                             .keys = packed({70, 9}),
                             .heads = 1 + dims % 5,
                             .kv_heads = 1,
                             .head_dim = dims,
                             .value_dim = 83 - dims,
                             .dtype = dims % 3 == 0 ? DType::kFloat32 : DType::kBFloat16};
      const Fixture fixture(description);
      backend->forward(validate(fixture.problem), {});
      EXPECT_EQ(compare(fixture.problem), "") << "head size " << dims;
    }
  }
}

TEST(Cpu, ServesManyCallersAtOnce) {
  std::vector<std::jthread> callers(8);
  for (int caller = 0; caller < std::ssize(callers); ++caller) {
    callers[caller] = std::jthread([caller] {
      for (int round = 0; round < 5; ++round) {
        const Case description = random_case(200 + 5 * caller + round);
        const Fixture fixture(description);
        attention(fixture.problem, {.threads = 1 + round % 3});
        EXPECT_EQ(compare(fixture.problem), "");
      }
    });
  }
}

TEST(Cpu, KeepsANanQueryToItsOwnRow) {
  for (const Backend* backend : cpu::supported_backends()) {
    for (const int tokens : {1, 70}) {
      const Case description{.queries = dense(1, tokens),
                             .keys = dense(1, 200),
                             .heads = 2,
                             .kv_heads = 1,
                             .q = [](const Element& at) {
                               const bool is_chosen = at.token == 0 && at.head == 1 && at.dim == 9;
                               return is_chosen ? std::numeric_limits<float>::quiet_NaN()
                                                : at.noise;
                             }};
      const Fixture fixture(description);
      backend->forward(validate(fixture.problem), {});
      for (int row = 0; row < 2 * tokens; ++row) {
        const float element =
            element_of(fixture.problem.out, {.token = row / 2, .head = row % 2}, 0);
        EXPECT_EQ(std::isnan(element), row == 1) << "row " << row;
      }
    }
  }
}

TEST(Cpu, ReachesElementsBeyond32BitOffsets) {
  constexpr Index kFar = (Index{1} << 31) + 4096;
  const std::shared_ptr<void> memory = reserve_memory((2 * kFar + 1000) * sizeof(float));
  if (!memory) GTEST_SKIP() << "this system will not reserve 16 GiB of address space";

  for (const Axis far_axis : {kBatch, kToken, kHead, kDim}) {
    Tensor::Extents strides{27, 9, 3, 1};
    strides[far_axis] = kFar;
    const auto tensor = [&](Index slot) {
      return Tensor{.data = static_cast<float*>(memory.get()) + 100 * slot,
                    .rank = 4,
                    .shape = {3, 3, 3, 3},
                    .strides = strides};
    };
    Problem problem{
        .q = tensor(0), .k = tensor(1), .v = tensor(2), .out = tensor(3), .lse = tensor(4)};
    problem.lse->rank = 3;
    const BackwardProblem gradients{
        .forward = problem, .dout = tensor(5), .dq = tensor(6), .dk = tensor(7), .dv = tensor(8)};
    Random random(far_axis);
    for (const Tensor& each : {problem.q, problem.k, problem.v, problem.out, gradients.dout}) {
      for (Index i = 0; i < 81; ++i) {
        write_float(each.data, each.dtype, offset_of(each, {i / 27, i / 9 % 3, i / 3 % 3}, i % 3),
                    random.normal());
      }
    }
    attention(problem);
    EXPECT_EQ(compare(problem), "") << "axis " << far_axis;
    std::vector<std::byte> workspace(backward_workspace_bytes(gradients));
    attention_backward(gradients, {.workspace = workspace});
    EXPECT_EQ(compare_gradients(gradients), "") << "axis " << far_axis;
  }
}

TEST(Elements, NarrowTypesHaveTheirDefinedValues) {
  for (int byte = 0; byte < 0x7f; ++byte) {
    const int exponent = byte >> 3;
    const double value = std::ldexp((exponent > 0 ? 8 : 0) + byte % 8, std::max(exponent, 1) - 10);
    EXPECT_EQ(widen_float8(byte), value);
    EXPECT_EQ(widen_float8(byte | 0x80), -value);
  }
  EXPECT_TRUE(std::isnan(widen_float8(0x7f)) && std::isnan(widen_float8(0xff)));
  EXPECT_EQ(widen_int4(0x87, 0), 7);
  EXPECT_EQ(widen_int4(0x87, 1), -8);
}

TEST(Elements, NarrowingRoundsToNearestAndTiesToEven) {
  const auto expect_rounding = [](auto narrow, auto widen, std::uint16_t infinity) {
    for (std::uint16_t bits = 0; bits + 1 < infinity; ++bits) {
      const float low = widen(bits);
      const float high = widen(bits + 1);
      const float middle = low + (high - low) / 2;
      ASSERT_EQ(narrow(low), bits);
      ASSERT_EQ(narrow(-low), bits | 0x8000);
      ASSERT_EQ(narrow(std::nextafter(middle, low)), bits);
      ASSERT_EQ(narrow(middle), bits + bits % 2);
      ASSERT_EQ(narrow(std::nextafter(middle, high)), bits + 1);
    }
    EXPECT_EQ(narrow(std::numeric_limits<float>::max()), infinity);
    EXPECT_EQ(narrow(std::numeric_limits<float>::infinity()), infinity);
    EXPECT_TRUE(std::isnan(widen(narrow(float_from_bits(0xffffffffU)))));
  };
  expect_rounding(narrow_float16, widen_float16, 0x7c00);
  expect_rounding(narrow_bfloat16, widen_bfloat16, 0x7f80);
}

}  // namespace
}  // namespace onepass::conformance
