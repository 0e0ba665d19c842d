// Promises of the backward pass that the conformance suite does not cover, and the suite's own.
#include "onepass/backward.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <functional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "core/backward_call.hpp"
#include "core/elements.hpp"
#include "cpu/backend.hpp"

// NOLINTBEGIN(bugprone-unchecked-optional-access): the cases have these parts.
namespace onepass::conformance {
namespace {

using testing::AllOf;
using testing::HasSubstr;

void run(const BackwardProblem& problem, int threads = 0) {
  std::vector<std::byte> memory(backward_workspace_bytes(problem) + 1, kPoison);
  attention_backward(problem, {.workspace = std::span(memory).subspan(1), .threads = threads});
}

TEST(Backward, GivesTheSameBitsWithAnyNumberOfThreads) {
  std::vector<Case> cases;
  for (const Mask& mask : {Mask{}, kCausal, Mask{.window_left = 200, .window_right = 70}}) {
    cases.push_back({.queries = dense(1, 600),
                     .keys = dense(1, 900),
                     .heads = 2,
                     .kv_heads = 1,
                     .head_dim = 16,
                     .mask = mask,
                     .sinks = {1},
                     .dtype = DType::kFloat32});
  }
  for (int seed = 300; seed < 310; ++seed) cases.push_back(random_case(seed));
  for (Case& description : cases) {
    description.lse = true;
    description.backward = {.dlse = true};
    Fixture fixture(description);
    run(*fixture.backward, 1);
    EXPECT_EQ(compare_gradients(*fixture.backward), "");
    const std::vector<Buffer> alone = fixture.buffers;
    for (const int threads : {2, 5, 16}) {
      fixture.poison_outputs();
      run(*fixture.backward, threads);
      EXPECT_TRUE(alone == fixture.buffers)
          << threads << " threads, case " << &description - cases.data();
    }
  }
}

TEST(Backward, NeedsAWorkspaceThatFollowsTheTokens) {
  const Case description{.queries = dense(500, 1), .backward = Backward{}};
  const Fixture fixture(description);
  const std::size_t float32_dq = sizeof(float) * 500 * description.heads * description.head_dim;
  EXPECT_LE(backward_workspace_bytes(*fixture.backward), float32_dq * 21 / 20);
  EXPECT_THAT([&] { attention_backward(*fixture.backward); },
              testing::ThrowsMessage<Error>(HasSubstr("the workspace has 0 bytes")));
}

TEST(Backward, RefusesBadInputByName) {
  using P = BackwardProblem;
  const std::pair<const char*, void (*)(P&)> mistakes[] = {
      {"dout must have shape (2, 10, 4, 8), like out", [](P& p) { p.dout.shape[1] = 9; }},
      {"dout must be bfloat16, like out", [](P& p) { p.dout.dtype = DType::kFloat16; }},
      {"dout is on cuda:0", [](P& p) { p.dout.device.kind = DeviceKind::kCuda; }},
      {"dout has elements, but its data is null", [](P& p) { p.dout.data = nullptr; }},
      {"out must have shape", [](P& p) { p.forward.out.shape[3] = 4; }},
      {"out is float16", [](P& p) { p.forward.out.dtype = DType::kFloat16; }},
      {"lse is required", [](P& p) { p.forward.lse.reset(); }},
      {"lse must have shape", [](P& p) { p.forward.lse->shape[2] = 9; }},
      {"lse must be float32", [](P& p) { p.forward.lse->dtype = DType::kBFloat16; }},
      {"dlse must have shape (2, 4, 10), like lse", [](P& p) { p.dlse->rank = 2; }},
      {"dlse must be float32", [](P& p) { p.dlse->dtype = DType::kBFloat16; }},
      {"dq must have shape", [](P& p) { p.dq.shape[2] = 2; }},
      {"dk must be bfloat16", [](P& p) { p.dk.dtype = DType::kFloat32; }},
      {"dv must not overlap itself", [](P& p) { p.dv.strides[0] = 0; }},
      {"dq must not share memory with dout", [](P& p) { p.dq.data = p.dout.data; }},
      {"dk must not share memory with k", [](P& p) { p.dk.data = p.forward.k.data; }},
      {"dv must not share memory with dk", [](P& p) { p.dv.data = p.dk.data; }},
      {"with page_table has no backward", [](P& p) { p.forward.cache.page_table = Tensor{}; }},
      {"with batch_indices", [](P& p) { p.forward.cache.batch_indices = Tensor{}; }},
      {"with left_padding", [](P& p) { p.forward.cache.left_padding = Tensor{}; }},
      {"with a narrow q", [](P& p) { p.forward.q.dtype = DType::kFloat8; }},
      {"with a narrow k", [](P& p) { p.forward.k.dtype = DType::kInt8; }},
      {"with v_descale", [](P& p) { p.forward.quantization.v_descale = Tensor{}; }},
      {"with k_scale", [](P& p) { p.forward.quantization.k_scale = Tensor{}; }},
      {"with a world_size other than 1", [](P& p) { p.forward.interleave.world_size = 2; }},
      {"with total_seqused_k", [](P& p) { p.forward.interleave.total_seqused_k = Tensor{}; }},
      {"with qv", [](P& p) { p.forward.qv = p.forward.out; }},
      {"with quantize", [](P& p) { p.forward.quantize = true; }},
      {"with plan", [](P& p) { p.forward.plan = Tensor{}; }},
      {"the head size (257) must be at most 256",
       [](P& p) {
         for (Tensor* each : {&p.forward.q, &p.forward.k, &p.dq, &p.dk}) each->shape[3] = 257;
       }},
      {"dsinks needs sinks", [](P& p) { p.forward.sinks.reset(); }},
      {"dsinks must have shape (4)", [](P& p) { p.dsinks->shape[0] = 3; }},
      {"dsinks must be float32", [](P& p) { p.dsinks->dtype = DType::kFloat16; }},
      {"dsinks must not share memory with sinks", [](P& p) { p.dsinks = p.forward.sinks; }},
  };
  const Case description{.queries = dense(2, 10),
                         .kv_heads = 2,
                         .head_dim = 8,
                         .sinks = {1},
                         .backward = Backward{.dlse = true}};
  std::vector<std::byte> workspace(1 << 16);
  for (const auto& [message, make] : mistakes) {
    const Fixture fixture(description);
    BackwardProblem problem = *fixture.backward;
    make(problem);
    const std::vector<Buffer> before = fixture.buffers;
    const auto refusal = testing::ThrowsMessage<Error>(HasSubstr(message));
    EXPECT_THAT([&] { attention_backward(problem, {.workspace = workspace}); }, refusal);
    EXPECT_THAT([&] { backward_workspace_bytes(problem); }, refusal);
    EXPECT_TRUE(before == fixture.buffers) << message;
  }
}

TEST(BackwardSuite, NeedsFewKindsOfGpuKernel) {
  std::set<std::tuple<DType, int, int, bool, bool>> kinds;
  for (const Case& each : all_cases()) {
    if (each.dtype == DType::kFloat32 || !each.name.starts_with("backward/")) continue;
    kinds.emplace(each.dtype, each.head_dim, each.value_dim, each.softcap > 0,
                  each.alibi != Slopes::kNone);
  }
  EXPECT_LE(kinds.size(), 21);
}

using Change = std::function<void(BackwardCall&)>;

/// What the suite says if a case's call is changed before it runs, or its results after.
std::string faults_of(const std::string& name, const Change& before, const Change& after = {}) {
  const Fixture fixture(*std::ranges::find(all_cases(), "backward/" + name, &Case::name));
  BackwardCall call = validate(*fixture.backward);
  std::vector<std::byte> workspace(cpu::backend().backward_workspace_bytes(call));
  if (before) before(call);
  cpu::backend().backward(call, {.workspace = workspace});
  if (after) after(call);
  return compare_gradients(*fixture.backward, {.tanh_error = 0x1p-11});
}

TEST(BackwardSuite, LocatesWrongElements) {
  const auto spoil = [](const BackwardCall& call) {
    for (int token = 64; token < 128; ++token) {
      auto* row = call.dk.row<std::uint16_t>(1, token, 1);
      for (int dim = 8; dim < 16; ++dim)
        row[dim] = narrow_bfloat16(widen_bfloat16(row[dim]) + 0.1F);
    }
  };
  EXPECT_THAT(faults_of("layout/separate_qkv/bfloat16", {}, spoil),
              AllOf(testing::StartsWith("dk: error"), HasSubstr("64 of 600 rows"),
                    HasSubstr("dims 8..15, and its head in rows 64..127 ")));
}

TEST(BackwardSuite, CatchesSmallMistakes) {
  const auto all_three = AllOf(HasSubstr("dq: "), HasSubstr("dk: "), HasSubstr("dv: "));
  EXPECT_THAT(faults_of("mask/window_300/bfloat16",
                        [](BackwardCall& call) { --call.forward.visibility.left; }),
              all_three);
  EXPECT_THAT(faults_of("head_size/128/bfloat16",
                        [](BackwardCall& call) { call.forward.scores.scale *= 1.01F; }),
              all_three);
  EXPECT_THAT(faults_of("softcap/head_64/bfloat16",
                        [](BackwardCall& call) { call.forward.scores.softcap *= 1.02F; }),
              all_three);
  EXPECT_THAT(faults_of("dlse/sinks/bfloat16", [](BackwardCall& call) { call.dlse = {}; }),
              AllOf(HasSubstr("dq: "), HasSubstr("dsinks: ")));
}

TEST(BackwardSuite, CatchesUnwrittenPadding) {
  EXPECT_THAT(faults_of("batch/rows_after_the_last_sequence/bfloat16",
                        [](BackwardCall& call) { call.forward.batch.keys.tokens -= 2; }),
              AllOf(HasSubstr("dv: "), HasSubstr("padding row 98")));
}

}  // namespace
}  // namespace onepass::conformance
// NOLINTEND(bugprone-unchecked-optional-access)
