// Promises of the CPU back end that the conformance suite does not cover.
#include <gmock/gmock.h>
#include <sys/mman.h>

#include <cmath>
#include <cstring>
#include <limits>
#include <thread>
#include <vector>

#include "conformance/compare.hpp"
#include "conformance/fixture.hpp"
#include "conformance/reference.hpp"
#include "core/elements.hpp"
#include "cpu/backend.hpp"
#include "onepass/attention.hpp"

namespace onepass::conformance {
namespace {

bool same_bytes(const Fixture& a, const Fixture& b) {
  return std::equal(a.buffers.begin(), a.buffers.end(), b.buffers.begin(),
                    [](const Buffer& x, const Buffer& y) {
                      return std::memcmp(x.bytes.data(), y.bytes.data(), x.bytes.size()) == 0;
                    });
}

TEST(Cpu, GivesTheSameBitsWithAnyNumberOfThreads) {
  std::vector<Case> cases{{.queries = dense(1, 700),
                           .keys = dense(1, 1500),
                           .mask = {.window_left = 1100},
                           .dtype = DType::kFloat32}};
  for (int seed = 100; seed < 120; ++seed) cases.push_back(random_case(seed));
  for (const Case& description : cases) {
    const Fixture alone(description);
    attention(alone.problem, {.threads = 1});
    for (const int threads : {2, 5, 16}) {
      const Fixture shared(description);
      attention(shared.problem, {.threads = threads});
      EXPECT_TRUE(same_bytes(alone, shared))
          << threads << " threads, case " << &description - cases.data();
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
  // Address space only: just the pages that are touched get memory.
  constexpr std::size_t kBytes = 3 * kFar * sizeof(float);
  void* memory = mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (memory == MAP_FAILED) GTEST_SKIP() << "this system will not reserve 24 GiB of address space";

  for (const Axis far_axis : {kBatch, kToken, kHead, kDim}) {
    Tensor::Extents strides{27, 9, 3, 1};
    strides[far_axis] = kFar;
    const auto tensor = [&](Index slot) {
      return Tensor{.data = static_cast<float*>(memory) + 100 * slot,
                    .rank = 4,
                    .shape = {3, 3, 3, 3},
                    .strides = strides};
    };
    Problem problem{
        .q = tensor(0), .k = tensor(1), .v = tensor(2), .out = tensor(3), .lse = tensor(4)};
    problem.lse->rank = 3;
    Random random(far_axis);
    for (const Tensor& each : {problem.q, problem.k, problem.v, problem.out}) {
      for (Index i = 0; i < 81; ++i) {
        write_float(each.data, each.dtype, offset_of(each, {i / 27, i / 9 % 3, i / 3 % 3}, i % 3),
                    random.normal());
      }
    }
    attention(problem);
    EXPECT_EQ(compare(problem), "") << "axis " << far_axis;
  }
  munmap(memory, kBytes);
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
