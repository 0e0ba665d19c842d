// The end of a work item: one warp's 16 rows of dK or dV.
#pragma once

#include "cuda/kernels/backward_params.cuh"
#include "cuda/kernels/common/ordered_sum.cuh"
#include "cuda/kernels/common/store_rows.cuh"

namespace onepass::cuda {

/// Where the heads are divided into parts, each adds its rows to those of the earlier parts: the
/// last in registers, and the others in memory. Only the last stores a result.
class KeySums {
 public:
  /// `first_row` counts from the item's first key. A row of the sums has `columns` columns.
  KeySums(const BackwardParams& params, const KeyItem& item, int first_row, int columns)
      : params_(params),
        item_(item),
        place_(params.planner.place_of_part(uniform(item.part))),
        first_row_(first_row),
        rows_(uniform(params.planner.parts() > 1 ? item.sequence.keys.length - token() : 0)),
        columns_(columns) {}

  /// `terms_in_part` warps of each part pass the turn of these rows.
  void await_turn(int terms_in_part) const {
    if (rows_ > 0) await_terms(counter(), terms_in_part * place_.earlier_terms);
  }

  template <int kColumns>
  void join(Accumulator<kColumns>& gradient, int first_column) const {
    if (rows_ <= 0) return;
    const auto& [numbers, sums, counters] = params_.key_sums;
    const PartialSum sum(sums + numbers.row(item_.sequence.keys, item_.kv_head, token()) * columns_,
                         rows_);
    if (place_.is_last) {
      sum.add_into(gradient, first_column);
    } else {
      sum.contribute(gradient, first_column, place_.earlier_terms == 0);
    }
  }

  void pass_turn() const {
    if (rows_ > 0 && !place_.is_last) count_term(counter());
  }

  template <DType kType, int kColumns, typename Exchange>
  void store(Accumulator<kColumns>& gradient, float factor, const HeadsTensor& to,
             Exchange& exchange) const {
    if (!place_.is_last) return;
    const Span& span = item_.sequence.keys;
    store_rows<kType>(gradient, factor, exchange,
                      {.first_row = to.view.row<unsigned short>(
                           span.batch, span.first_row + token(), item_.kv_head),
                       .row_stride = to.view.token_stride,
                       .rows = item_.keys.end - token(),
                       .columns = to.dim},
                      row_in_warp(0));
  }

 private:
  /// The item is in shared memory, so this needs no register while the sums fill them.
  [[nodiscard]] int token() const { return item_.keys.begin + first_row_; }

  [[nodiscard]] unsigned* counter() const {
    const auto& [numbers, sums, counters] = params_.key_sums;
    const Sequence& sequence = item_.sequence;
    return counters + numbers.counter(sequence.keys, sequence.index, item_.kv_head, token());
  }

  const BackwardParams& params_;
  const KeyItem& item_;
  TermPlace place_;
  int first_row_;
  int rows_;  ///< That are summed over parts. It may be any number.
  int columns_;
};

}  // namespace onepass::cuda
