#include <gmock/gmock.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <optional>
#include <thread>
#include <vector>

#include "conformance/compare.hpp"
#include "conformance/compare_gradients.hpp"
#include "conformance/fixture.hpp"
#include "conformance/patterns.hpp"
#include "onepass/onepass.h"

namespace onepass::conformance {
namespace {

using testing::HasSubstr;

onepass_tensor to_c(const std::optional<Tensor>& tensor) {
  if (!tensor) return {};
  onepass_tensor result{
      .data = tensor->data, .dtype = static_cast<int>(tensor->dtype), .rank = tensor->rank};
  std::copy(tensor->shape.begin(), tensor->shape.end(), result.shape);
  std::copy(tensor->strides.begin(), tensor->strides.end(), result.strides);
  return result;
}

/// Leaves the mask and the scale at their defaults.
onepass_problem tensors_to_c(const Problem& problem) {
  onepass_problem result;
  onepass_problem_init(&result);
  result.q = to_c(problem.q);
  result.k = to_c(problem.k);
  result.v = to_c(problem.v);
  result.out = to_c(problem.out);
  result.lse = to_c(problem.lse);
  result.cu_seqlens_q = to_c(problem.cu_seqlens_q);
  result.cu_seqlens_k = to_c(problem.cu_seqlens_k);
  result.seqused_q = to_c(problem.seqused_q);
  result.seqused_k = to_c(problem.seqused_k);
  result.alibi_slopes = to_c(problem.alibi_slopes);
  result.sinks = to_c(problem.sinks);
  result.page_table = to_c(problem.cache.page_table);
  result.batch_indices = to_c(problem.cache.batch_indices);
  result.left_padding = to_c(problem.cache.left_padding);
  result.q_descale = to_c(problem.quantization.q_descale);
  result.k_descale = to_c(problem.quantization.k_descale);
  result.v_descale = to_c(problem.quantization.v_descale);
  result.k_scale = to_c(problem.quantization.k_scale);
  result.v_scale = to_c(problem.quantization.v_scale);
  result.total_seqused_k = to_c(problem.interleave.total_seqused_k);
  result.qv = to_c(problem.qv);
  result.plan = to_c(problem.plan);
  return result;
}

TEST(CApi, HasTheDefaultsOfTheCppApi) {
  const Case description;
  const Fixture fixture(description);
  const onepass_problem problem = tensors_to_c(fixture.problem);
  std::size_t bytes = 1;
  ASSERT_EQ(onepass_workspace_bytes(&problem, &bytes), ONEPASS_OK);
  EXPECT_EQ(bytes, 0);
  ASSERT_EQ(onepass_attention(&problem, nullptr), ONEPASS_OK);
  EXPECT_EQ(compare(fixture.problem), "");
}

TEST(CApi, ComputesGradients) {
  const Case description{.kv_heads = 2, .sinks = {1, 2}, .backward = Backward{.dlse = true}};
  const Fixture fixture(description);
  const BackwardProblem backward = fixture.backward.value_or(BackwardProblem{});
  const onepass_problem problem = tensors_to_c(backward.forward);
  const onepass_gradients gradients{.dout = to_c(backward.dout),
                                    .dlse = to_c(backward.dlse),
                                    .dq = to_c(backward.dq),
                                    .dk = to_c(backward.dk),
                                    .dv = to_c(backward.dv),
                                    .dsinks = to_c(backward.dsinks)};
  std::size_t bytes = 0;
  ASSERT_EQ(onepass_backward_workspace_bytes(&problem, &gradients, &bytes), ONEPASS_OK);
  std::vector<std::byte> workspace(bytes);
  const onepass_execution execution{.workspace = workspace.data(), .workspace_bytes = bytes};
  ASSERT_EQ(onepass_attention_backward(&problem, &gradients, &execution), ONEPASS_OK);
  EXPECT_EQ(compare_gradients(backward), "");

  EXPECT_EQ(onepass_attention_backward(&problem, nullptr, &execution), ONEPASS_INVALID_ARGUMENT);
  EXPECT_THAT(onepass_last_error(), HasSubstr("gradients must not be NULL"));
}

/// `problem`'s pattern, whose kinds are in the same order in C.
onepass_pattern pattern_to_c(Problem problem) {
  onepass_pattern pattern{.kind = static_cast<int>(problem.mask.pattern.index())};
  for (int i = 0; const Tensor* tensor : Fixture::tensors_of(problem.mask.pattern)) {
    pattern.tensors[i++] = to_c(*tensor);
  }
  return pattern;
}

TEST(CApi, PassesOnMasksBiasAndDropout) {
  for (const PatternMaker& pattern :
       {boolean("bqk"), block_lists({128, 128}, true), blocks_and_columns(), documents(40, true),
        prefix_lm({70}), tree(), intervals("123")}) {
    const Case description{
        .heads = 2,
        .head_dim = 8,
        .backward = Backward{},
        .variant = {.pattern = pattern, .bias = bias(DType::kFloat32, "hk"), .dropout = 0.1F}};
    const Fixture fixture(description);
    const BackwardProblem backward = fixture.backward.value_or(BackwardProblem{});
    onepass_problem problem = tensors_to_c(fixture.problem);
    problem.pattern = pattern_to_c(fixture.problem);
    problem.bias = to_c(fixture.problem.bias);
    problem.dropout = 0.1F;
    problem.seed = to_c(fixture.problem.dropout.seed);
    std::int64_t words = 0;
    ASSERT_EQ(onepass_mask_tile_words(&problem, &words), ONEPASS_OK) << onepass_last_error();
    problem.mask_tiles = to_c(fixture.tiles);
    EXPECT_EQ(words, problem.mask_tiles.shape[0]);
    ASSERT_EQ(onepass_make_mask_tiles(&problem, nullptr), ONEPASS_OK);

    const onepass_gradients gradients{.dout = to_c(backward.dout),
                                      .dq = to_c(backward.dq),
                                      .dk = to_c(backward.dk),
                                      .dv = to_c(backward.dv),
                                      .dbias = to_c(backward.dbias)};
    std::size_t bytes = 0;
    ASSERT_EQ(onepass_backward_workspace_bytes(&problem, &gradients, &bytes), ONEPASS_OK);
    std::vector<std::byte> workspace(bytes);
    const onepass_execution execution{.workspace = workspace.data(), .workspace_bytes = bytes};
    ASSERT_EQ(onepass_attention_backward(&problem, &gradients, &execution), ONEPASS_OK);
    EXPECT_EQ(compare_gradients(backward), "");
  }
}

TEST(CApi, RefusesWrongPatternsAndFunctions) {
  const Case description;
  const Fixture fixture(description);
  const auto error_of = [&](const auto& change) {
    onepass_problem problem = tensors_to_c(fixture.problem);
    change(problem);
    EXPECT_EQ(onepass_attention(&problem, nullptr), ONEPASS_INVALID_ARGUMENT);
    return onepass_last_error();
  };
  const onepass_named_tensor named{"key", to_c(fixture.problem.q)};
  EXPECT_THAT(error_of([](auto& p) { p.pattern.kind = 99; }), HasSubstr("pattern.kind (99)"));
  EXPECT_THAT(error_of([](auto& p) { p.pattern.kind = ONEPASS_TREE; }), HasSubstr("tensors[0]"));
  EXPECT_THAT(error_of([](auto& p) { p.mask_function.tensor_count = 1; }), HasSubstr("are NULL"));
  EXPECT_THAT(error_of([&](auto& p) { p.score_function = {"return 0;", nullptr, &named, 1}; }),
              HasSubstr("score_function's tensor \"key\""));
}

TEST(CApi, PassesOnEveryField) {
  for (int seed = 0; seed < 100; ++seed) {
    Case description = seed < 40 ? random_case(seed) : random_serving_case(seed);
    description.cache.float8_queries = description.cache.dtype == DType::kFloat8;
    const Fixture fixture(description);
    onepass_problem problem = tensors_to_c(fixture.problem);
    const Mask& mask = description.mask;
    problem.causal = mask.causal;
    problem.alignment =
        mask.alignment == Alignment::kTopLeft ? ONEPASS_TOP_LEFT : ONEPASS_BOTTOM_RIGHT;
    problem.window_left = mask.window_left;
    problem.window_right = mask.window_right;
    problem.chunk = mask.chunk;
    if (description.scale) problem.scale = &*description.scale;
    problem.softcap = description.softcap;
    problem.world_size = description.ranks.world_size;
    problem.rank = description.ranks.rank;
    const onepass_execution execution{.threads = 1};
    ASSERT_EQ(onepass_attention(&problem, &execution), ONEPASS_OK) << onepass_last_error();
    EXPECT_EQ(compare(fixture.problem), "") << "seed " << seed;
  }
}

void expect_refused(onepass_status status, const char* message) {
  EXPECT_EQ(status, ONEPASS_INVALID_ARGUMENT) << message;
  EXPECT_THAT(onepass_last_error(), HasSubstr(message));
}

TEST(CApi, MakesTheSamePlan) {
  for (const Lengths& queries : {dense(3, 1), dense(3, 4), packed({2, 30, 1})}) {
    const Case description{.queries = queries,
                           .keys = cached({700, 690, 610}),
                           .cache = {.page_size = 16, .prefixes = {{608, {0, 1, 2}}}},
                           .plan = Planning::kFresh};
    const Fixture fixture(description);
    std::int64_t count = 0;
    ASSERT_EQ(onepass_plan_words(3, &count), ONEPASS_OK);
    std::vector<int> words(count, -1);
    onepass_problem problem = tensors_to_c(fixture.problem);
    problem.plan.data = words.data();
    ASSERT_EQ(onepass_make_plan(&problem, nullptr), ONEPASS_OK) << onepass_last_error();
    make_plan(fixture.problem);
    const int* expected = static_cast<int*>(fixture.problem.plan.value_or(Tensor{}).data);
    EXPECT_THAT(words, testing::ElementsAreArray(expected, count));
    expect_refused(onepass_plan_words(-1, &count), "batch (-1)");
  }
  expect_refused(onepass_make_plan(nullptr, nullptr), "problem must not be NULL");
  expect_refused(onepass_plan_words(1, nullptr), "words must not be NULL");
}

TEST(CApi, PassesOnBatchInvariance) {
  const Case description{.queries = packed({1}),
                         .keys = cached({3000}),
                         .batch_invariant = true,
                         .dtype = DType::kFloat32};
  const Fixture expected(description);
  attention(expected.problem);
  for (const bool invariant : {true, false}) {
    const Fixture fixture(description);
    onepass_problem problem = tensors_to_c(fixture.problem);
    problem.batch_invariant = invariant;
    ASSERT_EQ(onepass_attention(&problem, nullptr), ONEPASS_OK);
    EXPECT_EQ(
        std::memcmp(fixture.problem.out.data, expected.problem.out.data, sizeof(float[4][64])) == 0,
        invariant);
  }
}

TEST(CApi, PassesOnTheFastMode) {
  const Case description;
  const Fixture fixture(description);
  onepass_problem problem = tensors_to_c(fixture.problem);
  problem.quantize = true;
  EXPECT_EQ(onepass_attention(&problem, nullptr), ONEPASS_UNSUPPORTED);
  EXPECT_THAT(onepass_last_error(), testing::HasSubstr("quantize needs a Hopper GPU"));
}

TEST(CApi, TurnsMistakesIntoAStatusAndAMessage) {
  const Case description;
  const Fixture fixture(description);
  const onepass_problem good = tensors_to_c(fixture.problem);
  expect_refused(onepass_attention(nullptr, nullptr), "problem must not be NULL");
  expect_refused(onepass_workspace_bytes(&good, nullptr), "bytes must not be NULL");
  const onepass_execution no_memory{.workspace_bytes = 8};
  expect_refused(onepass_attention(&good, &no_memory), "workspace is NULL");

  onepass_problem bad{};
  expect_refused(onepass_attention(&bad, nullptr), "onepass_problem_init");
  bad = good;
  bad.q.dtype = 99;
  expect_refused(onepass_attention(&bad, nullptr), "but is an unknown type");
  bad = good;
  bad.q.device_kind = 99;
  expect_refused(onepass_attention(&bad, nullptr), "q's device");
  bad = good;
  bad.alignment = 99;
  expect_refused(onepass_attention(&bad, nullptr), "alignment");
  bad = good;
  bad.max_seqlen_q = -1;
  expect_refused(onepass_attention(&bad, nullptr), "max_seqlen_q (-1)");
  bad = good;
  bad.lse.rank = 0;
  expect_refused(onepass_attention(&bad, nullptr), "lse must have shape");
}

TEST(CApi, KeepsEachThreadsErrorApart) {
  expect_refused(onepass_attention(nullptr, nullptr), "problem must not be NULL");
  std::thread([] {
    EXPECT_STREQ(onepass_last_error(), "");
    expect_refused(onepass_workspace_bytes(nullptr, nullptr), "bytes must not be NULL");
  }).join();
  EXPECT_THAT(onepass_last_error(), HasSubstr("problem must not be NULL"));
}

TEST(CApi, ReportsTheVersion) { EXPECT_STREQ(onepass_version(), ONEPASS_VERSION); }

}  // namespace
}  // namespace onepass::conformance
