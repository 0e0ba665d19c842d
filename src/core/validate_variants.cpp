#include "core/validate_variants.hpp"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <string>
#include <variant>

#include "core/argument_views.hpp"
#include "core/errors.hpp"
#include "core/validate_pattern.hpp"

namespace onepass {
namespace {

Table bias_of(const Argument& bias, const Batch& batch, const Inputs& input) {
  bias.require_float();
  const ScoreAxes axes(bias, batch, input);
  axes.require_batch(-4);
  axes.require_heads_or_one(-3);
  axes.require_queries(-2);
  axes.require_keys(-1);
  return table_of(bias);
}

DropoutRule dropout_of(const Dropout& dropout, const Inputs& input) {
  require(0 <= dropout.rate && dropout.rate <= 1, "dropout (", dropout.rate,
          ") must be from 0 to 1");
  if (dropout.rate == 0) return {};
  if (!dropout.seed) fail(ErrorCode::kInvalidArgument, "dropout needs a seed");
  const Argument seed = input("seed", *dropout.seed);
  seed.require_dtype(DType::kInt64);
  seed.require_shape({1}, "one number");
  return {
      .seed = static_cast<const Offset*>(seed.data()),
      .dropped_chances = static_cast<unsigned>(std::lround(dropout.rate * DropoutRule::kChances)),
      .scale = dropout.rate < 1 ? 1 / (1 - dropout.rate) : 0};
}

bool is_identifier(std::string_view name) {
  constexpr std::string_view kCharacters =
      "0123456789_abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ";
  return !name.empty() && name.find_first_not_of(kCharacters) == std::string_view::npos &&
         name.front() > '9';
}

/// Null if the function is empty.
const Function* checked(const char* name, const Function& function, const Inputs& input) {
  if (function.body.empty()) {
    require(function.derivative.empty() && function.tensors.empty(), name, " needs a body");
    return nullptr;
  }
  require(function.tensors.size() <= Function::kMaxTensors, name, " has ", function.tensors.size(),
          " tensors, but may have at most ", Function::kMaxTensors);
  constexpr auto kVariables =
      std::to_array<std::string_view>({"batch", "head", "query", "key", "position", "score"});
  for (const auto& [tensor_name, tensor] : function.tensors) {
    require(is_identifier(tensor_name) && std::ranges::count(kVariables, tensor_name) == 0 &&
                std::ranges::count(function.tensors, tensor_name, &NamedTensor::name) == 1,
            name, "'s tensor \"", tensor_name,
            "\" needs a C++ name that no variable or other tensor has");
    const std::string text(tensor_name);
    const Argument argument = input(text.c_str(), tensor);
    require(static_cast<bool>(table_of(argument)), text, " must not be empty");
    require(argument.dtype() <= DType::kBool && argument.dtype() != DType::kFloat8, text,
            " must be bool, an integer, float32, float16 or bfloat16, but is ", argument.dtype());
  }
  return &function;
}

/// Sequences and heads share their tiles unless the mask can tell them apart.
TileMap layout_of(const PatternView& pattern, const Function& function, const Batch& batch) {
  const bool has_pattern = pattern.kind != PatternKind::kNone;
  const bool is_painted = has_pattern && pattern.kind < PatternKind::kDocuments;
  const bool by_sequence = batch.queries.starts || mentions(function, "batch") ||
                           mentions(function, "position") ||
                           (is_painted ? pattern.bits.sizes[0] > 1 : has_pattern);
  int head_group = has_pattern ? int{pattern.head_group} : greater<int>(batch.heads, 1);
  if (mentions(function, "head")) head_group = 1;

  const int bands = ceil_div(batch.queries.tokens, kBandQueries);
  TileMap tiles{.head_group = head_group,
                .planes = batch.heads / head_group,
                .plane_bands = bands,
                .row_words = ceil_div(batch.keys.tokens, 32 * kTileKeys)};
  if (by_sequence) {
    tiles.sequence_bands = batch.queries.starts ? 1 : bands;
    tiles.plane_bands = batch.queries.starts ? bands + batch.size : bands * batch.size;
  }
  return tiles;
}

Sparsity sparsity_of(const Mask& mask, const Batch& batch, const Inputs& input) {
  const PatternView pattern = validate_pattern(mask.pattern, batch, input);
  Sparsity sparsity{.pattern = pattern, .tiles = layout_of(pattern, mask.function, batch)};
  if (!mask.tiles) return sparsity;

  const Argument tiles = input("tiles", *mask.tiles);
  tiles.require_dtype(DType::kInt32);
  tiles.require_shape({sparsity.words()}, "what this mask takes for these tokens and heads");
  require(tiles.size(-1) < 2 || tiles.stride(-1) == 1, "tiles must be dense, but has stride ",
          tiles.stride(-1));
  require(std::bit_cast<std::uintptr_t>(tiles.data()) % kPlanAlignment == 0,
          "tiles' address must be a multiple of ", kPlanAlignment, " bytes");
  sparsity.place_at(tiles.data());
  return sparsity;
}

}  // namespace

void add_variants(Call& call, const Problem& problem, const Inputs& input) {
  const Mask& mask = problem.mask;
  call.mask_function = checked("mask_function", mask.function, input);
  require(mask.function.derivative.empty(), "mask_function takes no derivative");
  if (call.mask_function != nullptr || !std::holds_alternative<std::monostate>(mask.pattern)) {
    call.sparsity = sparsity_of(mask, call.batch, input);
  } else {
    require(!mask.tiles, "tiles need the pattern or the function that they were made for");
  }
  if (problem.bias) call.bias = bias_of(input("bias", *problem.bias), call.batch, input);
  constexpr float kMostBias = 100;  // No slope is then 0, which would turn -inf into NaN.
  require(0 <= problem.max_bias && problem.max_bias <= kMostBias, "max_bias (", problem.max_bias,
          ") must be from 0 to ", kMostBias);
  require(problem.max_bias == 0 || problem.bias.has_value(), "max_bias needs bias");
  call.max_bias = problem.max_bias;
  call.dropout = dropout_of(problem.dropout, input);
  call.score_function = checked("score_function", problem.score_function, input);
  require(!call.is_variant() || call.visibility.world_size == 1,
          "a world_size above 1 cannot go with a mask pattern, bias, dropout or function");
}

}  // namespace onepass
