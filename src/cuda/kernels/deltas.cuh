// The one pass before the backward kernel. It finds each query's delta = dO · O - dLSE, writes the
// zero dQ of the queries that no block of keys will visit, and clears the counters. It is
// bound by memory.
//
// The host defines `kDelta` before it includes this file.
#pragma once

#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ptx.cuh"
#include "cuda/kernels/common/widen.cuh"

namespace onepass::cuda {

/// One row of q, as its sequence numbers it.
class Query {
 public:
  Query(const DeltaParams& params, int entry, int token)
      : params_(params),
        sequence_(params.batch.sequence_at(entry, token)),
        query_(token - sequence_.queries.first_row) {}

  [[nodiscard]] bool is_padding() const { return query_ < 0 || query_ >= sequence_.queries.length; }

  /// If not, no block of keys may visit it.
  [[nodiscard]] bool may_see_keys(int head) const {
    if (is_padding()) return false;
    const Range keys = params_.visibility.keys_of(sequence_, query_);
    if (keys.empty() || !params_.tiles) return !keys.empty();
    return params_.tiles.row_at(sequence_, head, query_).any_visited(tiles_of(keys));
  }

 private:
  const DeltaParams& params_;
  Sequence sequence_;
  int query_;
};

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
    const Query query(params_, entry_, token_);
    if (lane() < heads) write_delta(first_head_ + lane(), own_dot, query.is_padding());
    if (!params_.tiles && query.may_see_keys(first_head_)) return;
#pragma unroll 1
    for (int head = first_head_; head < first_head_ + heads; ++head) {
      if (!query.may_see_keys(head)) clear_dq(head);
    }
  }

 private:
  static int lane() { return thread_index() % kDeltaLanes; }

  /// A row in pieces of 8 elements.
  [[nodiscard]] Words<4>* pieces_of(const HeadsView& view, int head) const {
    return reinterpret_cast<Words<4>*>(view.row<unsigned short>(entry_, token_, head));
  }

  void write_delta(int head, float dot, bool is_padding) const {
    const HeadsView& dlse = params_.dlse;
    const float delta = dlse.data == nullptr ? dot : dot - *dlse.row<float>(entry_, token_, head);
    params_.deltas[params_.numbers.row({.batch = entry_}, head, token_)] = is_padding ? 0 : delta;
  }

  void clear_dq(int head) const {
#pragma unroll 1
    for (int piece = lane(); piece < params_.dq.dim / 8; piece += kDeltaLanes) {
      pieces_of(params_.dq.view, head)[piece] = {};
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
