// The one argument of the kernels that split keys. The host includes this file too.
#pragma once

#include "core/portable/score_options.hpp"
#include "core/portable/split_planner.hpp"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

/// Where the pieces of a task leave their results for the last of them to merge. A record is one
/// row's unnormalised output, then its reference, its sum and two spare words.
struct PartialStore {
  /// (workers, own_rows) records: the first piece of a task, which ends its worker's share.
  float* opening = nullptr;
  /// (workers, own_rows) and (workers, tile rows): a later piece, which starts its worker's share.
  float* continuing_own = nullptr;
  float* continuing_shared = nullptr;
  /// (sequences, columns, phases, 1 + member_rows): first pieces of sequences that share a prefix,
  /// each after a `Ledger`. A worker may have any number of these.
  float* members = nullptr;
  int own_rows = 0;
  int member_rows = 0;
  /// Zero before and after the kernel: one for each worker, then one for each sequence and column.
  unsigned* arrivals = nullptr;
};

constexpr int record_floats(int value_dim) { return value_dim + 4; }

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
  /// If the prefill kernel runs beside this one: the units of cost that one pair of a query and a
  /// key takes it.
  float prefill_cost = 0;
};

constexpr int kPlanThreads = 256;

struct PlanParams {
  Batch batch;
  int* plan = nullptr;
  int step = 1;
};

}  // namespace onepass::cuda
