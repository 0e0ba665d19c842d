// The one pass before the backward kernel. It finds each query's delta = dO · O - dLSE, writes the
// zero dQ of the queries that no block of keys will visit, and clears the counters.
//
// The host defines `kDelta` before it includes this file.
#pragma once

#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/widen.cuh"
#include "cuda/kernels/sm90/sync.cuh"

namespace onepass::cuda {

enum class QueryKind : char { kPadding, kBlind, kSeesKeys };

inline QueryKind kind_of(const DeltaParams& params, int entry, int token) {
  const Batch& batch = params.batch;
  if (batch.size == 0) return QueryKind::kPadding;
  int index = entry;
  if (batch.queries.starts) {
    // Finds the last sequence that starts at or before the token.
    for (int after = batch.size; after - index > 1;) {
      const int middle = index + (after - index) / 2;
      (batch.queries.start(middle) <= token ? index : after) = middle;
    }
  }
  const Sequence sequence = batch[index];
  const int query = token - sequence.queries.first_row;
  if (query < 0 || query >= sequence.queries.length) return QueryKind::kPadding;
  return params.visibility.keys_of(sequence, query).empty() ? QueryKind::kBlind
                                                            : QueryKind::kSeesKeys;
}

inline float dot_product(const Words<4>& a, const Words<4>& b) {
  float sum = 0;
  unrolled<8>([&](int i) {
    sum += widen<kDelta.dtype>(a.word[i / 2], i % 2) * widen<kDelta.dtype>(b.word[i / 2], i % 2);
  });
  return sum;
}

/// A few neighbouring heads of one token, which `kDeltaLanes` lanes work on together.
class DeltaRows {
 public:
  DeltaRows(const DeltaParams& params, int set)
      : params_(params),
        entry_(params.entry_tokens.quotient(params.head_sets.quotient(set))),
        token_(params.entry_tokens.remainder(params.head_sets.quotient(set))),
        first_head_(params.head_sets.remainder(set) * kDeltaHeads) {}

  /// Every lane of the warp must call this. Only those that are `enabled` write.
  void run(bool enabled) const {
    float dots[kDeltaHeads] = {};
    for (int piece = lane(); piece < params_.out.dim / 8; piece += kDeltaLanes) {
      unrolled<kDeltaHeads>([&](int index) {
        const int head = lesser(first_head_ + index, params_.out.heads - 1);
        dots[index] += dot_product(pieces_of(params_.out.view, head)[piece],
                                   pieces_of(params_.dout, head)[piece]);
      });
    }
    float own_dot = 0;
    unrolled<kDeltaHeads>([&](int index) {
      for (int mask = 1; mask < kDeltaLanes; mask *= 2)
        dots[index] += from_lane_xor(dots[index], mask);
      if (lane() == index) own_dot = dots[index];
    });
    if (!enabled) return;

    const int heads = lesser(kDeltaHeads, params_.out.heads - first_head_);
    const QueryKind kind = kind_of(params_, entry_, token_);
    if (lane() < heads) write_delta(first_head_ + lane(), own_dot, kind);
    if (kind != QueryKind::kSeesKeys) clear_dq(heads);
  }

 private:
  static int lane() { return thread_index() % kDeltaLanes; }

  /// A row in pieces of 8 elements.
  [[nodiscard]] Words<4>* pieces_of(const HeadsView& view, int head) const {
    return reinterpret_cast<Words<4>*>(view.row<unsigned short>(entry_, token_, head));
  }

  void write_delta(int head, float dot, QueryKind kind) const {
    const HeadsView& dlse = params_.dlse;
    const float delta = dlse.data == nullptr ? dot : dot - *dlse.row<float>(entry_, token_, head);
    params_.deltas[params_.numbers.row({.batch = entry_}, head, token_)] =
        kind == QueryKind::kPadding ? 0 : delta;
  }

  void clear_dq(int heads) const {
#pragma unroll 1
    for (int head = first_head_; head < first_head_ + heads; ++head) {
#pragma unroll 1
      for (int piece = lane(); piece < params_.dq.dim / 8; piece += kDeltaLanes) {
        pieces_of(params_.dq.view, head)[piece] = {};
      }
    }
  }

  const DeltaParams& params_;
  int entry_;
  int token_;
  int first_head_;
};

extern "C" __global__ __launch_bounds__(kDeltaThreads, 4) void onepass_deltas(
    const __grid_constant__ DeltaParams params) {
  const Offset thread = Offset{block_index()} * kDeltaThreads + thread_index();
  const Offset sets = params.numbers.head_rows * params.head_sets;

  let_next_kernel_start();
  wait_for_previous_kernel();
  for (Offset index = thread; index < params.counter_count;
       index += Offset{block_count()} * kDeltaThreads) {
    params.counters[index] = 0;
  }
  if (sets == 0) return;
  const Offset set = thread / kDeltaLanes;
  DeltaRows(params, static_cast<int>(lesser(set, sets - 1))).run(/*enabled=*/set < sets);
}

}  // namespace onepass::cuda
