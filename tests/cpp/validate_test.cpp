// Bad input is refused with a message that names it, and nothing is written.
#include <gmock/gmock.h>

#include <cstring>
#include <limits>
#include <string>
#include <vector>

#include "conformance/fixture.hpp"
#include "core/call.hpp"
#include "onepass/attention.hpp"

namespace onepass::conformance {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

struct Mistake {
  const char* message;
  void (*make)(Problem&);
};

void expect_refused(const Case& description, const std::vector<Mistake>& mistakes) {
  for (const Mistake& mistake : mistakes) {
    SCOPED_TRACE(mistake.message);
    Fixture fixture(description);
    mistake.make(fixture.problem);
    const std::vector<Buffer> before = fixture.buffers;
    const auto refusal = testing::AllOf(
        testing::ThrowsMessage<Error>(testing::HasSubstr(mistake.message)),
        testing::Throws<Error>(testing::Property(&Error::code, ErrorCode::kInvalidArgument)));
    EXPECT_THAT([&] { attention(fixture.problem); }, refusal);
    EXPECT_THAT([&] { workspace_bytes(fixture.problem); }, refusal);
    for (std::size_t i = 0; i < before.size(); ++i) {
      EXPECT_EQ(std::memcmp(before[i].bytes.data(), fixture.buffers[i].bytes.data(),
                            before[i].bytes.size()),
                0);
    }
  }
}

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
