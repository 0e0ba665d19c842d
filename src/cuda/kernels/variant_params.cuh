// What a kernel is told about a call's mask pattern, bias, dropout and user functions, which
// together are its variant. The host includes this file too.
#pragma once

#include "core/portable/dropout.hpp"
#include "core/portable/tile_builder.hpp"

namespace onepass::cuda {

struct VariantConfig {
  bool sparse = false;  ///< There is a pattern, a mask function or both.
  bool mask_function = false;
  bool score_function = false;
  bool bias = false;
  DType bias_dtype = DType::kFloat32;
  bool dropout = false;

  [[nodiscard]] constexpr bool is_plain() const { return !sparse && !in_nats() && !dropout; }

  /// Whether the scale is applied before the softmax, and not as part of its exponent.
  [[nodiscard]] constexpr bool in_nats() const { return score_function || bias; }
};

constexpr int kFunctionTables = 8;

struct VariantParams {
  Sparsity sparsity;
  Table bias;
  DropoutRule dropout;
  Table mask_tables[kFunctionTables];
  Table score_tables[kFunctionTables];
};

struct PlainVariant {
  static constexpr VariantConfig kConfig{};
  using Rule = NoRule;

  static bool mask_function(const Table* /*tables*/, const Place& /*at*/) { return true; }
  static float score_function(const Table* /*tables*/, const Place& /*at*/, float score) {
    return score;
  }
  static float derivative(const Table* /*tables*/, const Place& /*at*/, float /*score*/) {
    return 1;
  }
};

/// For any other variant, the host specialises `ChosenVariant<void>` before a kernel's own text.
template <typename>
struct ChosenVariant : PlainVariant {};

constexpr int kTileThreads = SheetBuilder::kPieceParts;

enum class TileStep : int { kPaint, kClassify, kOrder };

/// The argument of the kernel that makes a mask's tiles.
struct TileParams {
  TileStep step = TileStep::kPaint;
  int sheet_blocks = 1;  ///< That share each sheet.
  Batch batch;
  Visibility visibility;
  VariantParams variant;
};

constexpr int kBiasSumThreads = 256;
constexpr int kBiasSumKeys = 256;  ///< That a warp takes at a time.

/// The argument of the kernel that sums a bias's gradient over the axes that it is broadcast along.
struct BiasSumParams {
  Table sums;
  Table terms;  ///< If it has no data, the sums become zeros.
};

}  // namespace onepass::cuda
