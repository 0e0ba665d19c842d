// A `Problem` that has passed validation, in the one form that back ends read.
#pragma once

#include <bit>
#include <cmath>
#include <optional>

#include "core/portable/batch.hpp"
#include "core/portable/dropout.hpp"
#include "core/portable/prefix_plan.hpp"
#include "core/portable/score_options.hpp"
#include "core/portable/table.hpp"
#include "core/portable/tile_builder.hpp"
#include "core/portable/views.hpp"
#include "core/portable/visibility.hpp"
#include "onepass/problem.hpp"
#include "onepass/system.hpp"

namespace onepass {

constexpr int kMaxHeadDim = 512;
/// The most query rows, counted over all heads. It keeps every count of work items inside an `int`.
constexpr Offset kMaxQueryRows = Offset{1} << 30;
/// A plan starts with this many words that are the back end's own. A `PrefixPlan` follows.
constexpr int kScheduleWords = 110 * 1024;
constexpr int kPlanAlignment = 16;  ///< In bytes.

struct Call {
  Device device;
  DType dtype = DType::kFloat32;  ///< Of out and qv.
  DType query_dtype = DType::kFloat32;
  DType key_dtype = DType::kFloat32;
  DType value_dtype = DType::kFloat32;
  int head_dim = 0;  ///< In values, of which an element may hold several.
  int value_dim = 0;
  Batch batch;
  Visibility visibility;
  ScoreOptions scores;
  Scales scales;
  /// The stride of an axis with one entry is 0.
  HeadsView q;
  HeadsView k;
  HeadsView v;
  HeadsView out;
  HeadsView lse;  ///< Its data is null if LSE is not wanted.
  HeadsView qv;   ///< Its data is null if there is none.
  bool batch_invariant = false;
  bool quantize = false;
  int max_seqlen_q = 0;  ///< A hint. 0: unknown.
  int* plan = nullptr;   ///< Null if none was given. Only `Backend::make_plan` writes to it.
  /// There is a plan, and its groups hold for this layer.
  bool may_share_prefixes = false;

  /// If the mask has a pattern or a function. It has memory only if the caller brought the tiles.
  std::optional<Sparsity> sparsity;
  Table bias;  ///< (batch, heads, queries, keys).
  float max_bias = 0;
  DropoutRule dropout;
  /// The problem's own, or null if they are empty.
  const Function* mask_function = nullptr;
  const Function* score_function = nullptr;

  /// Whether it has any of the options above.
  [[nodiscard]] bool is_variant() const {
    return sparsity || bias || dropout || score_function != nullptr;
  }

  /// The factor of one head's bias. The heads past a power of two fall between the earlier ones.
  [[nodiscard]] float bias_slope(int head) const {
    if (max_bias == 0) return 1;
    const auto first_heads = static_cast<int>(std::bit_floor<unsigned>(batch.heads));
    const int half_steps = head < first_heads ? 2 * head + 2 : 2 * (head - first_heads) + 1;
    return static_cast<float>(std::exp2(-0.5 * max_bias * half_steps / first_heads));
  }

  static constexpr Offset plan_words(Offset sequences) {
    return kScheduleWords + PrefixPlan<int>::words(sequences);
  }

  /// There must be a plan.
  [[nodiscard]] int* prefix_plan() const { return plan + kScheduleWords; }

  /// There is no row to write. Back ends never get such a call.
  [[nodiscard]] bool empty() const {
    return batch.queries.entries == 0 || batch.queries.tokens == 0 || batch.heads == 0;
  }
};

/// Throws `Error`, naming the argument and the rule, unless the problem is well formed. Lengths are
/// read and checked too if they are on the CPU.
Call validate(const Problem& problem);

/// Throws `Error`, naming the obstacle, unless the fast mode can serve such a layer.
void require_quantizable(const LayerKind& layer);

}  // namespace onepass
