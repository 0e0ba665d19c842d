// The arguments of the backward pass's kernels. The host includes this file too.
#pragma once

#include "core/portable/key_planner.hpp"
#include "cuda/kernels/forward_params.cuh"
#include "cuda/kernels/heads_tensor.cuh"

namespace onepass::cuda {

/// Numbers the query rows, or the key rows, of a batch for the arrays in the workspace. Nothing is
/// rounded up to a tile, so the arrays follow the real count of tokens.
struct RowNumbers {
  static constexpr int kRowsPerCounter = 16;

  int entry_tokens = 0;
  Offset head_rows = 0;
  Offset head_counters = 0;  ///< `head_rows / kRowsPerCounter`, and one more for each sequence.

  [[nodiscard]] constexpr Offset row(const Span& span, int head, int token) const {
    return head * head_rows + in_head(span, token);
  }

  /// `token` is a multiple of `kRowsPerCounter`.
  [[nodiscard]] constexpr Offset counter(const Span& span, int sequence, int head,
                                         int token) const {
    return head * head_counters + (in_head(span, token) >> 4) + sequence;
  }

 private:
  [[nodiscard]] constexpr Offset in_head(const Span& span, int token) const {
    return Offset{span.batch} * entry_tokens + (span.first_row + token);
  }
};

/// float32 sums that several blocks add to in a fixed order, and how many terms each has so far.
struct OrderedSums {
  RowNumbers numbers;
  float* sums = nullptr;         ///< They may hold anything before the kernel.
  unsigned* counters = nullptr;  ///< Zero before the kernel.
};

struct GradientScales {
  float to_tanh = 0;  ///< Under a softcap: from q · k to the argument of tanh.
  float to_nats = 0;  ///< From q · k, or its tanh.
  float to_bits = 0;  ///< `to_nats / ln 2`.
  float scale = 0;    ///< The caller's.
};

struct BackwardParams {
  TensorMap q;
  TensorMap k;
  TensorMap v;
  TensorMap dout;
  /// In place of the maps, where there is no copy engine.
  struct {
    CacheRows q, k, v, dout;
  } rows;
  HeadsView lse;
  const float* deltas = nullptr;  ///< By `query_sums.numbers`.
  HeadsTensor dq;
  HeadsTensor dk;
  HeadsTensor dv;
  OrderedSums query_sums;
  OrderedSums key_sums;  ///< Unused if the planner has one part.
  KeyPlanner planner;
  GradientScales scales;
  PerHeadView alibi_slopes;
  int most_items = 0;                  ///< `planner.most_items()`.
  unsigned* ticket_counter = nullptr;  ///< Zero before the kernel.
  /// The kernel before this one sums the call's other gradients, and has waited for the deltas.
  bool runs_beside = false;
  VariantParams variant;
  TensorMap bias;  ///< If it comes in tiles.
  /// For each score's gradient, in the bias's type. It is not broadcast, and holds zeros.
  Table bias_terms;

  /// Items wait for earlier ones, so a ticket must not be held by a block that has yet to start.
  [[nodiscard]] static constexpr bool draws_first_ticket() { return true; }
};

constexpr int kDeltaThreads = 256;
constexpr int kDeltaLanes = 8;  ///< That share a row.
constexpr int kDeltaHeads = 4;  ///< That those lanes take at once.

/// The argument of the kernel that runs before the main one.
struct DeltaParams {
  Batch batch;
  Visibility visibility;
  HeadsTensor out;
  HeadsView dout;
  HeadsView dlse;
  HeadsTensor dq;
  RowNumbers numbers;
  Divisor head_sets;     ///< Of `kDeltaHeads` heads.
  Divisor entry_tokens;  ///< At least 1.
  float* deltas = nullptr;
  unsigned* counters = nullptr;  ///< It clears these.
  Offset counter_count = 0;
  TileMap tiles;  ///< Of a sparse mask.
};

constexpr int kSinkThreads = 1024;

struct SinkParams {
  PerHeadView sinks;
  HeadsView lse;
  const float* deltas = nullptr;
  int head_rows = 0;
  Divisor entry_tokens;
  HeadsView dsinks;
};

}  // namespace onepass::cuda
