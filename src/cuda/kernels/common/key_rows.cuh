// A warp's keys in one step of the backward pass, and what variants need to know of them. Rows are
// keys here, and columns queries.
#pragma once

#include "cuda/kernels/backward_config.cuh"
#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/variant.cuh"

namespace onepass::cuda {

/// One warpgroup's keys in one step.
struct KeyRows {
  const KeyItem& item;
  int slab;
  int sweep;
  int step;
  bool masked;              ///< By `Visibility`.
  bool is_partial = false;  ///< By a sparse mask.

  [[nodiscard]] int key(int half) const {
    return item.keys.begin + slab * kSlabRows + row_in_slab(half);
  }
};

/// The places of a thread's elements. Absent queries copy the last one.
class StepPlaces {
 public:
  StepPlaces(const KeyPlanner& planner, const KeyRows& rows)
      : step_(planner.step(rows.item, rows.sweep, rows.step)),
        batch_(rows.item.sequence.index),
        first_key_(rows.key(0)),
        first_position_(planner.visibility().position(rows.item.sequence, 0)) {}

  Place operator()(int half, int column) const {
    const int query = lesser(step_.queries.begin + column, step_.queries.end - 1);
    return {batch_, step_.head, query, first_key_ + 8 * half, first_position_ + query};
  }

  [[nodiscard]] Place of_slot(int half, int slot) const { return (*this)(half, column_of(slot)); }

 private:
  static int column_of(int slot) {
    return Accumulator<kSlabRows>::first_column() + Accumulator<kSlabRows>::column_offset(slot);
  }

  KeyStep step_;
  int batch_;
  int first_key_;
  int first_position_;
};

/// What dropout keeps of a thread's elements in one step.
template <int kQueries>
class KeptSlots {
 public:
  KeptSlots(const DropoutStream& first_stream, const BackwardParams& params, const KeyRows& rows) {
    if constexpr (kVariant.dropout) {
      static_assert(kQueries <= 64);
      const KeyStep step = params.planner.step(rows.item, rows.sweep, rows.step);
      const int plane = rows.item.sequence.index * params.dq.heads + step.head;
      const Draws<RowsAre::kKeys, kQueries> draws(first_stream.planes_later(plane),
                                                  rows.key(0) - row_in_warp(0), step.queries.begin);
      draws.for_each(
          [&](int half, int slot, bool is_kept) { bits_ |= is_kept ? bit_of(half, slot) : 0; });
      asm volatile("" : "+r"(bits_));  // Or the draws are put off until they are needed.
    }
  }

  [[nodiscard]] bool has(int half, int slot) const {
    return !kVariant.dropout || (bits_ & bit_of(half, slot)) != 0;
  }

  void drop_others(Operand<kQueries>& weights) const {
    unrolled<kQueries / 2>([&](int index) {
      const int half = index % 2;
      const int slot = index / 2;
      if (!has(half, slot)) weights.pair_at(half, slot) &= slot % 2 == 0 ? 0xffff0000U : 0xffffU;
    });
  }

 private:
  static constexpr unsigned bit_of(int half, int slot) { return 1U << (16 * half + slot); }

  unsigned bits_ = 0;
};

/// Where a thread writes its scores' gradients, if the bias wants them.
template <BackwardConfig kConfig>
class BiasGradient {
 public:
  BiasGradient(const BackwardParams& params, const KeyRows& rows) : terms_(params.bias_terms) {
    const KeyStep step = params.planner.step(rows.item, rows.sweep, rows.step);
    const int query = step.queries.begin + Scores::first_column();
    first_ = &terms_.at<char>(rows.item.sequence.index, step.head, query, rows.key(0));
    queries_ = lesser(step.queries.end, terms_.size(-2)) - query;
    keys_ = lesser(rows.item.sequence.keys.length, terms_.size(-1)) - rows.key(0);
  }

  void write(int half, int slot, float gradient) const {
    const int query = Scores::column_offset(slot);
    const int key = 8 * half;
    if (kConfig.bias_gradient && query < queries_ && key < keys_) {
      store_number<kVariant.bias_dtype>(
          first_ + query * terms_.byte_strides[2] + key * terms_.byte_strides[3], gradient);
    }
  }

 private:
  using Scores = Accumulator<kConfig.query_rows>;

  const Table& terms_;
  char* first_;
  int queries_;  ///< That exist, from the thread's first on.
  int keys_;
};

}  // namespace onepass::cuda
