// Bad input is refused with a message that names it, and nothing is written.
#include <gmock/gmock.h>

#include <cstring>
#include <limits>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/fixture.hpp"
#include "core/call.hpp"
#include "onepass/attention.hpp"
#include "refusals.hpp"

namespace onepass::conformance {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

/// q is (2, 10, 4, 8) and k is (2, 12, 2, 8).
Case dense_case() {
  return {.queries = padded({5, 3}),
          .keys = padded({7, 7}),
          .kv_heads = 2,
          .head_dim = 8,
          .alibi = Slopes::kPerSequence,
          .sinks = {1}};
}

int* integers(const Tensor& tensor) { return static_cast<int*>(tensor.data); }

// NOLINTBEGIN(bugprone-unchecked-optional-access): the cases have these tensors.
TEST(Validation, RefusesWrongShapes) {
  expect_refused(
      dense_case(),
      {
          {"q has 5 axes", [](Problem& p) { p.q.rank = 5; }},
          {"v has -1 axes", [](Problem& p) { p.v.rank = -1; }},
          {"q must be (batch, tokens, heads, dim)", [](Problem& p) { p.q.rank = 2; }},
          {"or (tokens, heads, dim) with cu_seqlens_k", [](Problem& p) { p.k.rank = 3; }},
          {"k has a negative size", [](Problem& p) { p.k.shape[1] = -1; }},
          {"k has a batch of 1 but q has a batch of 2", [](Problem& p) { p.k.shape[0] = 1; }},
          {"q's heads (4) must be a multiple of k's heads (3)",
           [](Problem& p) { p.k.shape[2] = 3; }},
          {"multiple of k's heads (0)", [](Problem& p) { p.k.shape[2] = 0; }},
          {"k's head size (4) must equal q's (8)", [](Problem& p) { p.k.shape[3] = 4; }},
          {"v must have shape (2, 12, 2, 8)", [](Problem& p) { p.v.shape[1] = 11; }},
          {"out must have shape (2, 10, 4, 4)", [](Problem& p) { p.v.shape[3] = 4; }},
          {"lse must have shape (2, 4, 10)", [](Problem& p) { p.lse->shape = {2, 10, 4}; }},
          {"seqused_q must have shape (2)", [](Problem& p) { p.seqused_q->shape[0] = 1; }},
          {"alibi_slopes must have shape (2, 4)", [](Problem& p) { p.alibi_slopes->shape[0] = 1; }},
          {"alibi_slopes must have shape (4)", [](Problem& p) { p.alibi_slopes->rank = 1; }},
          {"sinks must have shape (4)", [](Problem& p) { p.sinks->shape[0] = 2; }},
      });
}

TEST(Validation, RefusesSizesBeyondTheLimits) {
  expect_refused(
      dense_case(),
      {
          {"q's head size (513) must be from 1 to 512", [](Problem& p) { p.q.shape[3] = 513; }},
          {"v's head size (0)", [](Problem& p) { p.v.shape[3] = 0; }},
          {"k's tokens (536870913)", [](Problem& p) { p.k.shape[1] = kMaxTokens + 1; }},
          {"q's batch (4294967298)", [](Problem& p) { p.q.shape[0] += 1LL << 32; }},
          {"is too large", [](Problem& p) { p.q.shape[1] = kMaxTokens; }},
          {"seqused_k's stride (-4611686018427387904)",
           [](Problem& p) { p.seqused_k->strides[0] = -(1LL << 62); }},
          {"is too large", [](Problem& p) { p.q.shape[2] = 1LL << 62; }},
      });
}

TEST(Validation, RefusesWrongTypesAndDevices) {
  expect_refused(
      dense_case(),
      {
          {"q must be float32, float16 or bfloat16, but is int32",
           [](Problem& p) { p.q.dtype = DType::kInt32; }},
          {"v is float16 but q is bfloat16", [](Problem& p) { p.v.dtype = DType::kFloat16; }},
          {"out is float32 but q is bfloat16", [](Problem& p) { p.out.dtype = DType::kFloat32; }},
          {"lse must be float32", [](Problem& p) { p.lse->dtype = DType::kBFloat16; }},
          {"seqused_k must be int32 or int64",
           [](Problem& p) { p.seqused_k->dtype = DType::kFloat32; }},
          {"sinks must be float32", [](Problem& p) { p.sinks->dtype = DType::kInt32; }},
          {"k is on cuda:1 but q is on cpu",
           [](Problem& p) { p.k.device = {DeviceKind::kCuda, 1}; }},
          {"seqused_q is on cuda:0",
           [](Problem& p) { p.seqused_q->device.kind = DeviceKind::kCuda; }},
          {"q's device", [](Problem& p) { p.q.device = {DeviceKind::kCuda, -1}; }},
      });
}

TEST(Validation, RefusesUnusableMemory) {
  expect_refused(
      dense_case(),
      {
          {"k has elements, but its data is null", [](Problem& p) { p.k.data = nullptr; }},
          {"v's address must be a multiple",
           [](Problem& p) { p.v.data = static_cast<char*>(p.v.data) + 1; }},
          {"out must not overlap itself", [](Problem& p) { p.out.strides[1] = 0; }},
          {"lse must not overlap itself", [](Problem& p) { p.lse->strides[0] = 0; }},
          {"out must not share memory with q", [](Problem& p) { p.out.data = p.q.data; }},
          {"lse must not share memory with v", [](Problem& p) { p.lse->data = p.v.data; }},
          {"lse must not share memory with out", [](Problem& p) { p.lse->data = p.out.data; }},
      });
}

TEST(Validation, RefusesWrongOptions) {
  expect_refused(
      dense_case(),
      {
          {"scale (inf) must be finite", [](Problem& p) { p.scale = kInfinity; }},
          {"scale (nan)", [](Problem& p) { p.scale = std::numeric_limits<float>::quiet_NaN(); }},
          {"max_bias (-1)", [](Problem& p) { p.max_bias = -1; }},
          {"max_bias needs bias", [](Problem& p) { p.max_bias = 8; }},
          {"each block holds 32 values", [](Problem& p) { p.k.dtype = DType::kQ8_0; }},
          {"softcap (-1)", [](Problem& p) { p.softcap = -1; }},
          {"softcap (inf)", [](Problem& p) { p.softcap = kInfinity; }},
          {"chunk (-2)", [](Problem& p) { p.mask.chunk = -2; }},
      });
}

TEST(Validation, RefusesWrongLengths) {
  expect_refused(
      {.queries = {.used = {4, 2}, .packed = true, .padding = 1}, .head_dim = 8},
      {
          {"q must be (tokens, heads, dim) since cu_seqlens_q", [](Problem& p) { p.q.rank = 4; }},
          {"cu_seqlens_q must have batch + 1 entries",
           [](Problem& p) { p.cu_seqlens_q->shape[0] = 0; }},
          {"cu_seqlens_k has a batch of 1", [](Problem& p) { p.cu_seqlens_k->shape[0] = 2; }},
          {"cu_seqlens_k must have one axis",
           [](Problem& p) {
             p.cu_seqlens_k->rank = 2;
             p.cu_seqlens_k->shape = {3, 1};
           }},
          {"cu_seqlens_q[0] (-1)", [](Problem& p) { integers(*p.cu_seqlens_q)[0] = -1; }},
          {"cu_seqlens_k[2] (9) must be from 0 to k's 8",
           [](Problem& p) { integers(*p.cu_seqlens_k)[2] = 9; }},
          {"cu_seqlens_q must not decrease", [](Problem& p) { integers(*p.cu_seqlens_q)[2] = 4; }},
          {"seqused_k[1] (4) must be from 0 to the sequence's 3",
           [](Problem& p) { integers(*p.seqused_k)[1] = 4; }},
          {"lse must have shape (4, 8)", [](Problem& p) { p.lse->shape = {8, 4}; }},
      });
}

/// k is (6, 4, 2, 8), and the table is (2, 3).
Case paged_case(std::optional<DType> cache_dtype = {}) {
  return {.queries = dense(2, 1),
          .keys = cached({9, 3}),
          .kv_heads = 2,
          .head_dim = 8,
          .cache = {.page_size = 4, .dtype = cache_dtype},
          .plan = Planning::kFresh};
}

TEST(Validation, RefusesWrongPages) {
  expect_refused(
      paged_case(),
      {
          {"page_table needs seqused_k", [](Problem& p) { p.seqused_k.reset(); }},
          {"page_table cannot go with cu_seqlens_k",
           [](Problem& p) { p.cu_seqlens_k = p.seqused_k; }},
          {"k must be (pages, page size, heads, dim)", [](Problem& p) { p.k.rank = 3; }},
          {"the page size (0)", [](Problem& p) { p.k.shape[1] = 0; }},
          {"page_table must be int32 or int64",
           [](Problem& p) { p.cache.page_table->dtype = DType::kFloat32; }},
          {"page_table must be (batch, pages", [](Problem& p) { p.cache.page_table->rank = 1; }},
          {"page_table has a batch of 1 but q has a batch of 2",
           [](Problem& p) { p.cache.page_table->shape[0] = 1; }},
          {"v must have shape (6, 4, 2, 8)", [](Problem& p) { p.v.shape[0] = 5; }},
          {"seqused_k[0] (13) must be from 0 to the sequence's 12",
           [](Problem& p) { integers(*p.seqused_k)[0] = 13; }},
          {"seqused_k[0] (9) must be from 0 to the sequence's 0",
           [](Problem& p) { p.k.shape[0] = p.v.shape[0] = 0; }},
          {"page_table[0, 2] (6) must be one of k's 6 pages",
           [](Problem& p) { integers(*p.cache.page_table)[2] = 6; }},
          {"page_table[1, 0] (-1)", [](Problem& p) { integers(*p.cache.page_table)[3] = -1; }},
          {"plan's address must be a multiple of 16 bytes",
           [](Problem& p) { p.plan->data = integers(*p.plan) + 1; }},
          {"plan must not share memory with out", [](Problem& p) { p.plan->data = p.out.data; }},
          {"which is (plan_words(batch))", [](Problem& p) { --p.plan->shape[0]; }},
          {"plan must be int32", [](Problem& p) { p.plan->dtype = DType::kInt64; }},
          {"plan must be dense", [](Problem& p) { p.plan->strides[0] = 0; }},
          {"max_seqlen_q (-1)", [](Problem& p) { p.max_seqlen_q = -1; }},
      });
}

TEST(Validation, RefusesWrongIndicesAndRanks) {
  const Case description{.queries = dense(2, 1),
                         .keys = cached({9, 3}),
                         .head_dim = 8,
                         .cache = {.batch_indices = true, .left_padding = {2}}};
  expect_refused(
      dealt(description, 2, 1),
      {
          {"batch_indices must have shape (2)",
           [](Problem& p) { p.cache.batch_indices->shape[0] = 1; }},
          {"batch_indices[1] (4) must be one of the cache's 4",
           [](Problem& p) { integers(*p.cache.batch_indices)[1] = 4; }},
          {"left_padding[1] (4) must be from 0 to the sequence's 3",
           [](Problem& p) { integers(*p.cache.left_padding)[1] = 4; }},
          {"batch_indices cannot go with cu_seqlens_k",
           [](Problem& p) { p.cu_seqlens_k = p.seqused_k; }},
          {"left_padding cannot go with cu_seqlens_k",
           [](Problem& p) { p.cu_seqlens_k = std::exchange(p.cache.batch_indices, {}); }},
          {"world_size (0)", [](Problem& p) { p.interleave.world_size = 0; }},
          {"rank (2) must be from 0 to world_size - 1 (1)",
           [](Problem& p) { p.interleave.rank = 2; }},
          {"total_seqused_k is needed", [](Problem& p) { p.interleave.total_seqused_k.reset(); }},
          {"total_seqused_k[0] (7) must be from 8",
           [](Problem& p) { integers(*p.interleave.total_seqused_k)[0] = 7; }},
          {"total_seqused_k[0] (536870913)",
           [](Problem& p) { integers(*p.interleave.total_seqused_k)[0] = kMaxTokens + 1; }},
      });
}

TEST(Validation, RefusesWrongScales) {
  expect_refused(
      paged_case(DType::kInt4Pair),
      {
          {"v_scale is needed, since v is uint8",
           [](Problem& p) { p.quantization.v_scale.reset(); }},
          {"k_scale must be float32",
           [](Problem& p) { p.quantization.k_scale->dtype = DType::kFloat16; }},
          {"k_scale must have shape (6, 4, 2)",
           [](Problem& p) { p.quantization.k_scale->shape[2] = 1; }},
          {"k_descale is only for float8 tensors, but k is uint8",
           [](Problem& p) { p.quantization.k_descale = p.quantization.k_scale; }},
          {"k's head size (16) must equal q's (8): each byte holds two",
           [](Problem& p) { p.k.shape[3] = 8; }},
          {"v is int8 but k is uint8", [](Problem& p) { p.v.dtype = DType::kInt8; }},
          {"float8 queries need a float8 cache", [](Problem& p) { p.q.dtype = DType::kFloat8; }},
          {"k_scale is only for int8 and int4 caches, but k is float8",
           [](Problem& p) {
             p.k.dtype = p.v.dtype = DType::kFloat8;
             p.k.shape[3] = p.v.shape[3] = 8;
           }},
      });
  Case float8 = paged_case(DType::kFloat8);
  float8.cache.descales = Descales::kPerHead;
  float8.latent = true;
  expect_refused(
      float8,
      {
          {"q_descale is only for float8 tensors, but q is bfloat16",
           [](Problem& p) { p.quantization.q_descale = p.quantization.k_descale; }},
          {"v_descale must have shape (2, 2)",
           [](Problem& p) { p.quantization.v_descale->shape[1] = 4; }},
          {"v_descale must be float32",
           [](Problem& p) { p.quantization.v_descale->dtype = DType::kBFloat16; }},
          {"out must be float32, float16 or bfloat16",
           [](Problem& p) { p.q.dtype = p.out.dtype = DType::kFloat8; }},
          {"qv is float16 but out is bfloat16", [](Problem& p) { p.qv->dtype = DType::kFloat16; }},
          {"qv must have shape (2, 1, 4, 8)", [](Problem& p) { p.qv->shape[3] = 4; }},
          {"out must not share memory with qv", [](Problem& p) { p.qv = p.out; }},
      });
}

TEST(Validation, RefusesToPlanAWrongProblem) {
  const std::pair<const char*, void (*)(Problem&)> mistakes[] = {
      {"plan is needed", [](Problem& p) { p.plan.reset(); }},
      {"which is (plan_words(batch))", [](Problem& p) { ++p.plan->shape[0]; }},
      {"seqused_k must have shape (2)", [](Problem& p) { p.seqused_k->shape[0] = 3; }},
      {"plan is on cuda:0 but q is on cpu",
       [](Problem& p) { p.plan->device.kind = DeviceKind::kCuda; }},
      {"plan must not share memory with seqused_k",
       [](Problem& p) { p.seqused_k->data = p.plan->data; }},
  };
  const Case description = paged_case();
  const Fixture fixture(description);
  for (const auto& [message, make] : mistakes) {
    Problem problem = fixture.problem;
    make(problem);
    EXPECT_THAT([&] { make_plan(problem); },
                testing::ThrowsMessage<Error>(testing::HasSubstr(message)));
  }
  EXPECT_EQ(integers(*fixture.problem.plan)[kScheduleWords], -1);
}

TEST(Validation, SharesPrefixesOnlyWhereThePlanHolds) {
  const Case description = paged_case();
  const auto may_share = [&](void (*change)(Problem&, const Tensor& zeros)) {
    Fixture fixture(description);
    int numbers[2] = {};
    change(fixture.problem,
           {.data = numbers, .dtype = DType::kInt32, .rank = 1, .shape = {2}, .strides = {1}});
    return validate(fixture.problem).may_share_prefixes;
  };
  EXPECT_TRUE(may_share([](Problem& p, const Tensor&) { p.mask.causal = true; }));
  EXPECT_TRUE(may_share([](Problem& p, const Tensor&) { p.mask.window_right = 3; }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor&) { p.mask.window_left = 3; }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor&) { p.mask.chunk = 3; }));
  EXPECT_FALSE(
      may_share([](Problem& p, const Tensor&) { p.mask.alignment = Alignment::kTopLeft; }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor&) { p.plan.reset(); }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor&) {
    p.cache = {};
    p.seqused_k.reset();
    p.k.shape[0] = p.v.shape[0] = 2;
  }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor&) { p.batch_invariant = true; }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor& zeros) { p.cache.batch_indices = zeros; }));
  EXPECT_FALSE(may_share([](Problem& p, const Tensor& zeros) { p.cache.left_padding = zeros; }));
  EXPECT_FALSE(
      may_share([](Problem& p, const Tensor&) { p.interleave.total_seqused_k = p.seqused_k; }));
}
// NOLINTEND(bugprone-unchecked-optional-access)

TEST(Validation, RefusesANegativeThreadCount) {
  const Case description = dense_case();
  const Fixture fixture(description);
  EXPECT_THAT([&] { attention(fixture.problem, {.threads = -1}); },
              testing::ThrowsMessage<Error>(testing::HasSubstr("threads (-1)")));
}

TEST(Validation, AcceptsEmptyTensorsWithNoData) {
  const Tensor empty{.rank = 4, .shape = {0, 5, 2, 8}};
  EXPECT_TRUE(validate({.q = empty, .k = empty, .v = empty, .out = empty}).empty());
}

TEST(Validation, IgnoresTheStrideOfAnAxisWithOneEntry) {
  const Case description{.queries = dense(1, 3)};
  Fixture fixture(description);
  fixture.problem.q.strides[0] = 12345;
  fixture.problem.out.strides[0] = 0;
  EXPECT_EQ(validate(fixture.problem).q.batch_stride, 0);
}

}  // namespace
}  // namespace onepass::conformance
