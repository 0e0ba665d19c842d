// The one argument of the kernels that split keys. The host includes this file too.
#pragma once

#include "core/portable/score_options.hpp"
#include "core/portable/split_planner.hpp"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

/// Where the pieces of a task leave their results for the last of them to merge. A record is one
/// row's unnormalised output, then its `Statistics` and two spare words.
struct PartialStore {
  /// It starts with (workers, own_rows) records: the first piece of a task, which ends its worker's
  /// share. The other arrays are given by their first record.
  float* records = nullptr;
  /// (workers, own_rows) and (workers, tile rows): a later piece, which starts its worker's share.
  int continuing_own = 0;
  int continuing_shared = 0;
  /// (sequences, columns, phases, 1 + member_rows): first pieces of sequences that share a prefix,
  /// each after a `Ledger`. A worker may have any number of these.
  int members = 0;
  int own_rows = 0;
  int member_rows = 0;
  /// Zero before and after the kernel: one for each worker, then one for each sequence and column.
  unsigned* arrivals = nullptr;
  /// If given, the next kernel merges the tasks that share no prefix, and this is its list:
  /// (2, workers) pieces, which have no rows where a worker has no such piece.
  Piece* left_pieces = nullptr;
};

/// The part of a plan that holds each block's pieces, ready to start on.
struct ReadyShares {
  static constexpr int kMaxBlocks = 160;
  static constexpr int kMaxPieces = 28;

  struct OfBlock {
    Piece pieces[kMaxPieces];
    int count;
  };

  /// Of the layers that the shares suit. 0 if a block has too many pieces.
  unsigned long long signature;
  OfBlock blocks[kMaxBlocks];
};

struct DecodeParams {
  CacheSource k;
  CacheSource v;
  SplitPlanner planner;
  HeadsView q;
  HeadsView qv;
  HeadsView out;
  HeadsView lse;
  int head_dim = 0;  ///< Of q and out as they are staged: multiples of 8.
  int value_dim = 0;
  ScoreParams scores;
  Scales scales;
  PartialStore partials;
  float prefill_cost = 0;       ///< See `Share`.
  bool has_many_tasks = false;  ///< Blocks should overlap small pieces, rather than hurry each.
  const ReadyShares* ready = nullptr;
  unsigned long long signature = 0;  ///< Of this layer. It is not 0.
  VariantParams variant;

  /// Whether a block reads memory to find its pieces.
  [[nodiscard]] constexpr bool looks_up_pieces() const {
    return ready != nullptr || planner.batch.has_lengths() || planner.plan;
  }
};

constexpr int kPlanThreads = 256;
constexpr int kPlanSharedBytes = sizeof(ReadyShares::OfBlock);

enum class PlanStep : int { kChoose, kJoin, kShare };

struct PlanParams {
  PlanStep step = PlanStep::kChoose;
  SplitPlanner planner;
  bool may_share_prefixes = false;
  int* prefix_plan = nullptr;
  float prefill_cost = 0;
  ReadyShares* ready = nullptr;
  unsigned long long signature = 0;
};

}  // namespace onepass::cuda
