// Regroups accumulator columns for wide stores, through a few bytes of shared memory for each warp.
#pragma once

#include "cuda/kernels/common/fragments.cuh"

namespace onepass::cuda {

template <int kCount>
class QuadExchange {
 public:
  static constexpr int kWords = kCount;

  /// A quad's words are pairs of columns of one row. They come in word by word, each dealt over the
  /// four lanes, and go out lane by lane.
  Words<kWords> transpose(const Words<kWords>& in) {
    const unsigned to = shared_address(row_of(lane_index() / 8 % kWords, lane_index() % 8));
    sync_warp();
    if constexpr (kWords == 4) {
      store_matrices(to, in);
    } else {
      asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(to),
                   "r"(in.word[0]), "r"(in.word[1])
                   : "memory");
    }
    sync_warp();
    return row_of(lane_in_quad() / kPieces, lane_index() / 4)[lane_in_quad() % kPieces];
  }

 private:
  static constexpr int kPieces = 4 / kWords;  ///< In one 16-byte row of a matrix.

  /// Each matrix's rows are rotated, so that reading across the matrices meets no bank twice.
  Words<kWords>* row_of(int matrix, int row) {
    return matrices_[matrix][(row + matrix * 2 * kPieces) % 8];
  }

  alignas(16) Words<kWords> matrices_[kWords][8][kPieces];
};

}  // namespace onepass::cuda
