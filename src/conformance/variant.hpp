// The part of a case that describes its mask pattern, bias, dropout and functions.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>
#include <vector>

#include "conformance/random.hpp"
#include "onepass/masks.hpp"

namespace onepass::conformance {

/// The indices of one entry in a table's last four axes.
struct Cell {
  int batch;
  int head;
  int row;
  int column;
  Random& random;
};

/// A tensor to look things up in.
struct Contents {
  std::vector<int> shape;
  std::function<double(const Cell&)> value;
  std::optional<DType> dtype;  ///< Default: that of the case's indices.
  int offset = 0;              ///< Elements past an aligned address.
  int row_gap = 0;             ///< Unused elements after each row.
  int stride = 1;              ///< Of the last axis.
  bool transposed = false;     ///< The last two axes swap their order in memory.
};

/// Lays out tables for one case. Its queries and keys are those of the longest sequences.
struct TableMaker {
  int batch;
  int heads;
  int queries;
  int keys;
  std::function<Tensor(const Contents&)> make;
};

using PatternMaker = std::function<Pattern(const TableMaker&)>;
using TensorMaker = std::function<Tensor(const TableMaker&)>;

/// Its texts are those of `functions.hpp`, and its tensors are named `first` and `second`.
struct FunctionMaker {
  std::string_view body;
  std::string_view derivative;
  std::vector<TensorMaker> tensors;
};

/// A sparse case runs once more with prepared tiles, which must change no bit.
struct Variant {
  PatternMaker pattern;
  FunctionMaker mask_function;
  TensorMaker bias;
  float max_bias = 0;
  bool dbias = true;  ///< If there are gradients, and a bias.
  FunctionMaker score_function;
  float dropout = 0;

  bool garbage_tiles = false;
  bool bad_indices = false;  ///< The pattern breaks a rule that only the CPU can check.
  bool needs_cpu = false;    ///< Hidden keys hold values that CUDA would read.

  [[nodiscard]] bool has_function() const {
    return !mask_function.body.empty() || !score_function.body.empty();
  }
  [[nodiscard]] bool is_plain() const {
    return !pattern && !bias && dropout == 0 && !has_function();
  }
};

}  // namespace onepass::conformance
