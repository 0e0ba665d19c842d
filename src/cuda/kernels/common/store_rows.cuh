// From a warp's accumulator to rows of a 16-bit tensor.
#pragma once

#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

/// Where rows go. The counts may pass the accumulator's, and `columns` is a multiple of 8.
struct RowsTarget {
  unsigned short* first_row;
  Offset row_stride;
  int rows;
  int columns;
};

/// Writes `values * factor`, 16 bytes from each lane at a time. `upper_row` is the thread's.
template <DType kType, int kColumns, typename Exchange>
void store_rows(Accumulator<kColumns>& values, float factor, Exchange& exchange,
                const RowsTarget& target, int upper_row) {
  constexpr int kPieceColumns = 32;
  constexpr int kPieces = 2 * ceil_div(kColumns, kPieceColumns);  // Of the two halves in turn.
  constexpr int kBatch = 4;
  const int lanes_column = lane_in_quad() * 8;

  // A few pieces are exchanged before any is stored, so that their latencies overlap.
  unrolled<ceil_div(kPieces, kBatch)>([&](int batch) {
    Words<4> pieces[kBatch] = {};
    unrolled<kBatch>([&](int index) {
      const int piece = batch * kBatch + index;
      if (piece >= kPieces) return;
      unrolled<4>([&](int word) {
        const int slot = piece / 2 * 8 + 2 * word;
        if (slot >= Accumulator<kColumns>::kSlots) return;
        pieces[index].word[word] = narrow_pair<kType>(values.at(piece % 2, slot) * factor,
                                                      values.at(piece % 2, slot + 1) * factor);
      });
      pieces[index] = exchange.transpose(pieces[index]);
    });
    unrolled<kBatch>([&](int index) {
      const int piece = batch * kBatch + index;
      if (piece >= kPieces) return;
      const int row = upper_row + piece % 2 * 8;
      const int offset = piece / 2 * kPieceColumns;
      store_global(target.first_row + row * target.row_stride + lanes_column + offset,
                   pieces[index], row < target.rows && offset < target.columns - lanes_column);
    });
  });
}

}  // namespace onepass::cuda
