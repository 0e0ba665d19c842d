// Patterns and biases that fit a case of any size. Each pattern leaves tiles hidden, partial and
// full, if the case has enough of them.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "conformance/variant.hpp"

namespace onepass::conformance {

/// Which of a table's axes have more than one entry: those whose letters of "bhqk" are in `axes`.
/// "g" stands for half of the heads. Leading axes of one entry are left out.
std::vector<int> broadcast_shape(const TableMaker& tables, std::string_view axes);

/// `layout` gives all but the shape, type and values.
PatternMaker boolean(std::string_view axes, BlockShape block = {}, const Contents& layout = {});
/// Uncounted entries hold garbage. `wild` ones are counted too.
PatternMaker block_lists(BlockShape block, bool has_more, bool wild = false);
PatternMaker blocks_and_columns(bool wild = false);
/// Runs of about `length` keys. Ids are multiples of `unit`, and recur.
PatternMaker documents(int length, bool has_query_ids = false, double unit = 1);
PatternMaker prefix_lm(const std::vector<double>& lengths);
PatternMaker tree(bool wild = false);
/// `bounds` says which of the last three tensors it has, by their numbers 1 to 3.
PatternMaker intervals(std::string_view bounds);

/// Normal random numbers, unless `layout` has values.
TensorMaker bias(DType dtype, std::string_view axes = "bhqk", const Contents& layout = {});

// A mask function and a score function that read tensors.
FunctionMaker window_of_each_head();
FunctionMaker relative_bias();

}  // namespace onepass::conformance
