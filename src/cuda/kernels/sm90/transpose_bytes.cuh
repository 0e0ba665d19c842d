// An 8-bit `wgmma` cannot transpose its right operand, so producer warps do that to V.
#pragma once

#include "cuda/kernels/common/narrow_types.cuh"
#include "cuda/kernels/common/shared_tile.cuh"

namespace onepass::cuda {

/// One of `kWarps` warps moves its share of `from`, whose rows are keys, to `to`, whose rows are
/// the columns of V. Each 16 keys end in the order that `round_to_bytes` gives their weights.
///
/// `ldmatrix` transposes pairs of bytes. So a lane gets two neighbouring columns of four keys, and
/// sorts them into one word for each column.
template <int kWarps, int kKeys, int kUnits, int kRows>
void transpose_bytes(const SharedTile<kKeys, kUnits>& from, SharedTile<kRows, kKeys / 2>& to,
                     int warp) {
  constexpr int kRuns = kKeys / kWarpThreads / kWarps;  // Of 32 keys, for this warp.
  constexpr int kChunks = kUnits / 8;
  constexpr int kAtOnce = kChunks % 2 == 0 ? 2 : 1;
  // Read afresh, so that what follows from it is not kept in registers between calls.
  unsigned lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  const unsigned first_run = warp * kRuns;

  // Half of a matrix's rows take the odd column first, so that its stores meet no bank twice.
  const unsigned first_bytes = lane < 16 ? 0x6420 : 0x7531;
  const unsigned second_bytes = first_bytes ^ 0x1111;
  const unsigned column = 2 * (lane % 8) + (lane / 4 ^ lane / 8) % 2;
  const unsigned source =
      shared_address(&from.chunks[0][first_run * kWarpThreads + lane][lane % 8]);
  const unsigned target =
      shared_address(&to.chunks[0][column][(2 * first_run + lane / 16 ^ column) % 8]);

  // Unrolled, each address would be kept in a register of its own.
#pragma unroll 1
  for (unsigned first = 0; first < kChunks; first += kAtOnce) {
    Words<4> pairs[kAtOnce][kRuns];
    unrolled<kAtOnce * kRuns>([&](int index) {
      const unsigned chunk = first + index / kRuns;
      const unsigned address = (source ^ chunk % 8 * 16) + chunk / 8 * from.kPanelBytes;
      pairs[index / kRuns][index % kRuns] =
          load_matrices_transposed(address + index % kRuns * kWarpThreads * kPanelRowBytes);
    });
    unrolled<kAtOnce * kRuns>([&](int index) {
      const unsigned chunk = first + index / kRuns;
      const auto& [a, b, c, d] = pairs[index / kRuns][index % kRuns].word;
      store_matrices((target ^ index % kRuns * 32) + chunk * 16 * kPanelRowBytes,
                     {pick_bytes(a, b, first_bytes), pick_bytes(a, b, second_bytes),
                      pick_bytes(c, d, first_bytes), pick_bytes(c, d, second_bytes)});
    });
  }
}

}  // namespace onepass::cuda
