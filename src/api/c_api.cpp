// The C API: its structs become a `Problem`, and exceptions become status codes.
#include <optional>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "api/c_bridge.hpp"
#include "core/errors.hpp"
#include "onepass/attention.hpp"
#include "onepass/backward.hpp"
#include "onepass/onepass.h"
#include "onepass/plan.hpp"
#include "onepass/system.hpp"

namespace onepass {
namespace {

template <typename Enum>
constexpr bool same(int constant, Enum value) {
  return constant == static_cast<int>(value);
}

// The constants cross by a cast.
static_assert(same(ONEPASS_INVALID_ARGUMENT, ErrorCode::kInvalidArgument) &&
              same(ONEPASS_UNSUPPORTED, ErrorCode::kUnsupported) &&
              same(ONEPASS_UNAVAILABLE, ErrorCode::kUnavailable) &&
              same(ONEPASS_INTERNAL, ErrorCode::kInternal));
static_assert(same(ONEPASS_FLOAT32, DType::kFloat32) && same(ONEPASS_FLOAT16, DType::kFloat16) &&
              same(ONEPASS_BFLOAT16, DType::kBFloat16) && same(ONEPASS_INT32, DType::kInt32) &&
              same(ONEPASS_INT64, DType::kInt64) && same(ONEPASS_FLOAT8, DType::kFloat8) &&
              same(ONEPASS_INT8, DType::kInt8) && same(ONEPASS_INT4_PAIR, DType::kInt4Pair) &&
              same(ONEPASS_BOOL, DType::kBool));
static_assert(same(ONEPASS_Q8_0, DType::kQ8_0) && same(ONEPASS_Q4_0, DType::kQ4_0) &&
              same(ONEPASS_Q4_1, DType::kQ4_1) && same(ONEPASS_Q5_0, DType::kQ5_0) &&
              same(ONEPASS_Q5_1, DType::kQ5_1) && same(ONEPASS_IQ4_NL, DType::kIq4Nl));
static_assert(same(ONEPASS_CPU, DeviceKind::kCpu) && same(ONEPASS_CUDA, DeviceKind::kCuda));
static_assert(same(ONEPASS_BOTTOM_RIGHT, Alignment::kBottomRight) &&
              same(ONEPASS_TOP_LEFT, Alignment::kTopLeft));

Pattern pattern_from(const onepass_pattern& pattern) {
  const auto given = [&](int index) { return optional_from(pattern.tensors[index]); };
  const auto needed = [&](int index) {
    require(given(index).has_value(), "this pattern needs tensors[", index, "]");
    return tensor_from(pattern.tensors[index]);
  };
  const auto with_block = [&](auto mask) {
    if (pattern.block_queries != 0) mask.block.queries = pattern.block_queries;
    if (pattern.block_keys != 0) mask.block.keys = pattern.block_keys;
    return mask;
  };
  switch (pattern.kind) {
    case ONEPASS_NO_PATTERN:
      return {};
    case ONEPASS_BOOLEAN_MASK:
      return with_block(BooleanMask{needed(0)});
    case ONEPASS_BLOCK_LISTS:
      if (!given(2) && !given(3)) return with_block(BlockLists{{needed(0), needed(1)}});
      return with_block(BlockLists{{needed(0), needed(1)}, IndexLists{needed(2), needed(3)}});
    case ONEPASS_BLOCKS_AND_COLUMNS:
      return with_block(BlocksAndColumns{{needed(0), needed(1)}, {needed(2), needed(3)}});
    case ONEPASS_DOCUMENTS:
      return Documents{needed(0), given(1)};
    case ONEPASS_PREFIX_LM:
      return PrefixLm{needed(0)};
    case ONEPASS_TREE:
      return Tree{needed(0)};
    case ONEPASS_INTERVALS:
      return Intervals{needed(0), given(1), given(2), given(3)};
    default:
      fail(ErrorCode::kInvalidArgument, "pattern.kind (", pattern.kind, ") is no pattern");
  }
}

std::string_view text_from(const char* text) { return text == nullptr ? "" : text; }

Function function_from(const onepass_function& function, std::vector<NamedTensor>& tensors) {
  require(function.tensors != nullptr || function.tensor_count == 0,
          "a function's tensors are NULL, but tensor_count is not 0");
  require(function.tensor_count <= Function::kMaxTensors, "tensor_count (", function.tensor_count,
          ") must be at most ", Function::kMaxTensors);
  for (const auto& [name, tensor] : std::span(function.tensors, function.tensor_count)) {
    tensors.push_back({text_from(name), tensor_from(tensor)});
  }
  return {text_from(function.body), text_from(function.derivative), tensors};
}

/// What a problem's functions point to. As a default argument, it lasts until the end of the
/// caller's statement.
struct FunctionTensors {
  std::vector<NamedTensor> of_mask;
  std::vector<NamedTensor> of_scores;
};

Problem problem_from(const onepass_problem* problem, FunctionTensors&& held = {}) {
  require(problem != nullptr, "problem must not be NULL");
  require(problem->size == sizeof *problem,
          "problem must be set up by onepass_problem_init, with this version's onepass.h");
  return {.q = tensor_from(problem->q),
          .k = tensor_from(problem->k),
          .v = tensor_from(problem->v),
          .out = tensor_from(problem->out),
          .lse = optional_from(problem->lse),
          .cu_seqlens_q = optional_from(problem->cu_seqlens_q),
          .cu_seqlens_k = optional_from(problem->cu_seqlens_k),
          .seqused_q = optional_from(problem->seqused_q),
          .seqused_k = optional_from(problem->seqused_k),
          .cache = {.page_table = optional_from(problem->page_table),
                    .batch_indices = optional_from(problem->batch_indices),
                    .left_padding = optional_from(problem->left_padding)},
          .quantization = {.q_descale = optional_from(problem->q_descale),
                           .k_descale = optional_from(problem->k_descale),
                           .v_descale = optional_from(problem->v_descale),
                           .k_scale = optional_from(problem->k_scale),
                           .v_scale = optional_from(problem->v_scale)},
          .interleave = {.world_size = problem->world_size,
                         .rank = problem->rank,
                         .total_seqused_k = optional_from(problem->total_seqused_k)},
          .qv = optional_from(problem->qv),
          .mask = {.causal = problem->causal,
                   .window_left = problem->window_left,
                   .window_right = problem->window_right,
                   .chunk = problem->chunk,
                   .alignment = static_cast<Alignment>(problem->alignment),
                   .pattern = pattern_from(problem->pattern),
                   .function = function_from(problem->mask_function, held.of_mask),
                   .tiles = optional_from(problem->mask_tiles)},
          .scale = problem->scale != nullptr ? std::optional(*problem->scale) : std::nullopt,
          .softcap = problem->softcap,
          .alibi_slopes = optional_from(problem->alibi_slopes),
          .sinks = optional_from(problem->sinks),
          .bias = optional_from(problem->bias),
          .score_function = function_from(problem->score_function, held.of_scores),
          .dropout = {.rate = problem->dropout, .seed = optional_from(problem->seed)},
          .batch_invariant = problem->batch_invariant,
          .quantize = problem->quantize,
          .max_seqlen_q = problem->max_seqlen_q,
          .plan = optional_from(problem->plan)};
}

BackwardProblem backward_from(const onepass_problem* problem, const onepass_gradients* gradients,
                              FunctionTensors&& held = {}) {
  require(gradients != nullptr, "gradients must not be NULL");
  return {.forward = problem_from(problem, std::move(held)),
          .dout = tensor_from(gradients->dout),
          .dlse = optional_from(gradients->dlse),
          .dq = tensor_from(gradients->dq),
          .dk = tensor_from(gradients->dk),
          .dv = tensor_from(gradients->dv),
          .dsinks = optional_from(gradients->dsinks),
          .dbias = optional_from(gradients->dbias)};
}

}  // namespace
}  // namespace onepass

void onepass_problem_init(onepass_problem* problem) {
  if (problem != nullptr)
    *problem = {.size = sizeof *problem, .window_left = -1, .window_right = -1, .world_size = 1};
}

onepass_status onepass_workspace_bytes(const onepass_problem* problem, size_t* bytes) {
  return onepass::status_of([&] {
    onepass::require(bytes != nullptr, "bytes must not be NULL");
    *bytes = onepass::workspace_bytes(onepass::problem_from(problem));
  });
}

onepass_status onepass_attention(const onepass_problem* problem,
                                 const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::attention(onepass::problem_from(problem), onepass::execution_from(execution));
  });
}

onepass_status onepass_plan_words(int64_t batch, int64_t* words) {
  return onepass::status_of([&] {
    onepass::require(words != nullptr, "words must not be NULL");
    *words = onepass::plan_words(batch);
  });
}

onepass_status onepass_make_plan(const onepass_problem* problem,
                                 const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::make_plan(onepass::problem_from(problem), onepass::execution_from(execution));
  });
}

onepass_status onepass_mask_tile_words(const onepass_problem* problem, int64_t* words) {
  return onepass::status_of([&] {
    onepass::require(words != nullptr, "words must not be NULL");
    *words = onepass::mask_tile_words(onepass::problem_from(problem));
  });
}

onepass_status onepass_make_mask_tiles(const onepass_problem* problem,
                                       const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::make_mask_tiles(onepass::problem_from(problem), onepass::execution_from(execution));
  });
}

onepass_status onepass_backward_workspace_bytes(const onepass_problem* problem,
                                                const onepass_gradients* gradients, size_t* bytes) {
  return onepass::status_of([&] {
    onepass::require(bytes != nullptr, "bytes must not be NULL");
    *bytes = onepass::backward_workspace_bytes(onepass::backward_from(problem, gradients));
  });
}

onepass_status onepass_attention_backward(const onepass_problem* problem,
                                          const onepass_gradients* gradients,
                                          const onepass_execution* execution) {
  return onepass::status_of([&] {
    onepass::attention_backward(onepass::backward_from(problem, gradients),
                                onepass::execution_from(execution));
  });
}

const char* onepass_last_error(void) { return onepass::last_error.data(); }

const char* onepass_version(void) { return onepass::version(); }
