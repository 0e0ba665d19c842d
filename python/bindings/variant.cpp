#include "variant.hpp"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <optional>
#include <span>
#include <sstream>
#include <string_view>

#include "values.hpp"

namespace onepass::python {
namespace {

// Places in `Variant.arrays`.
constexpr std::size_t kSeed = 0;
constexpr std::size_t kTiles = 1;
constexpr std::size_t kPatternArrays = 2;
constexpr std::size_t kFunctionArrays = 6;

Pattern pattern_of(Arrays& arrays, std::string_view kind, const nb::tuple& tensors,
                   BlockShape block) {
  const auto given = [&](std::size_t index) { return tensors[kPatternArrays + index]; };
  const auto needed = [&](std::size_t index, const char* name) {
    return arrays.view(name, given(index));
  };
  const auto optional = [&](std::size_t index, const char* name) {
    return arrays.view_unless_none(name, given(index));
  };
  if (kind == "blocks") return BooleanMask{needed(0, "mask"), block};
  if (kind == "block_lists") {
    BlockLists lists{.blocks = {needed(0, "block_counts"), needed(1, "block_indices")},
                     .block = block};
    if (!given(2).is_none() || !given(3).is_none()) {
      lists.more_blocks = {needed(2, "full_counts"), needed(3, "full_indices")};
    }
    return lists;
  }
  if (kind == "blocks_and_columns") {
    return BlocksAndColumns{.blocks = {needed(0, "block_counts"), needed(1, "block_offsets")},
                            .columns = {needed(2, "column_counts"), needed(3, "column_indices")},
                            .block = block};
  }
  if (kind == "documents") return Documents{needed(0, "ids"), optional(1, "query_ids")};
  if (kind == "prefix_lm") return PrefixLm{needed(0, "lengths")};
  if (kind == "tree") return Tree{needed(0, "parents")};
  if (kind == "intervals") {
    return Intervals{needed(0, "begin"), optional(1, "end"), optional(2, "second_begin"),
                     optional(3, "second_end")};
  }
  if (!kind.empty()) throw nb::value_error("mask must come from a function of onepass.masks");
  return {};
}

}  // namespace

void Variant::add(Arrays& arrays, const nb::tuple& given, Problem& problem) {
  const auto [bias, given_tensors, settings] = unpack<3>(given);
  const auto tensors = nb::borrow<nb::tuple>(given_tensors);
  const auto [kind, block_queries, block_keys, mask_body, mask_names, score_body, score_names,
              derivative, dropout] = unpack<9>(nb::borrow<nb::tuple>(settings));
  const BlockShape block{integer("block", block_queries), integer("block", block_keys)};

  tensors_.reserve(tensors.size());  // The first function's span must outlast the second's.
  problem.mask.pattern = pattern_of(arrays, nb::cast<std::string_view>(kind), tensors, block);
  problem.mask.function = function_of(arrays, mask_body, mask_names, tensors);
  problem.mask.tiles = arrays.view_unless_none("tiles", tensors[kTiles]);
  bias_ = bias;
  problem.bias = arrays.view_unless_none("bias", bias);
  problem.score_function = function_of(arrays, score_body, score_names, tensors);
  problem.score_function.derivative = nb::cast<std::string_view>(derivative);
  problem.dropout = {.rate = number("dropout", dropout).value_or(0),
                     .seed = arrays.view_unless_none("seed", tensors[kSeed])};
}

Function Variant::function_of(Arrays& arrays, nb::handle body, nb::handle names,
                              const nb::tuple& tensors) {
  const std::size_t first = tensors_.size();
  if (nb::len(names) > 0) {
    std::istringstream words(nb::cast<std::string>(names));
    for (std::string word; words >> word;) {
      const std::string& name = names_.emplace_back(word);
      tensors_.push_back(
          {name, arrays.view(name.c_str(), tensors[kFunctionArrays + tensors_.size()])});
    }
  }
  return {.body = nb::cast<std::string_view>(body), .tensors = std::span(tensors_).subspan(first)};
}

}  // namespace onepass::python
