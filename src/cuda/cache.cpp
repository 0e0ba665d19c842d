#include "cuda/cache.hpp"

#include <bit>

#include "core/errors.hpp"
#include "cuda/kernels/cache_params.cuh"

namespace onepass::cuda {
namespace {

struct RowKernel {
  const char* name;

  [[nodiscard]] KernelSource source(bool aligned) const {
    return {.name = concat(name, aligned ? "" : ", any alignment"),
            .entry = concat("onepass_", name),
            .text = concat("constexpr bool kRowsAreAligned = ", aligned,
                           ";\n#include \"cuda/kernels/", name, ".cuh\"\n")};
  }

  void launch(Gpu& gpu, bool aligned, int blocks, CUstream stream, const void* params) const {
    if (blocks == 0) return;
    gpu.launch(gpu.kernel({name, {aligned ? 1 : 0}}, [&] { return source(aligned); }),
               {.blocks = blocks, .threads = kRowKernelThreads, .stream = stream}, params);
  }
};

constexpr RowKernel kWriteKernel{.name = "write_cache"};
constexpr RowKernel kMergeKernel{.name = "merge"};

/// A lane for each chunk of a row, up to a warp.
int lane_bits_for(int row_size) {
  const auto chunks = static_cast<unsigned>(clamped(ceil_div(row_size, kChunkValues), 1, 32));
  return std::countr_zero(std::bit_ceil(chunks));
}

/// A team that takes several of a token's heads finds the token's place only once. So teams take
/// as many as still leave the GPU a few waves of blocks.
int teams_per_token(const Gpu& gpu, const Transfer& transfer, int teams_per_block) {
  constexpr int kBlocksPerMultiprocessor = 32;
  const int wanted = kBlocksPerMultiprocessor * gpu.multiprocessors() * teams_per_block;
  const int heads = greater(transfer.heads, 1);
  const int teams = ceil_div(wanted, greater(transfer.tokens, 1));
  return ceil_div(heads, ceil_div(heads, teams));
}

}  // namespace

void write_cache(Gpu& gpu, const CacheWrite& write, CUstream stream) {
  CacheWriteParams params{.write = write};
  int blocks = write.new_lengths != nullptr ? ceil_div(write.sequences, kRowKernelThreads) : 0;
  for (int part = 0; part < CacheWrite::kTransfers; ++part) {
    const Transfer& transfer = write.transfers[part];
    TeamGrid& grid = params.grids[part];
    grid = {.first_block = blocks, .lane_bits = lane_bits_for(transfer.from.size)};
    grid.teams_per_token = teams_per_token(gpu, transfer, grid.teams_per_block());
    blocks += ceil_div(transfer.tokens * grid.teams_per_token, grid.teams_per_block());
  }
  kWriteKernel.launch(gpu, write.is_aligned(), blocks, stream, &params);
}

void merge(Gpu& gpu, const Merge& merge, CUstream stream) {
  const MergeParams params{.grid = {.lane_bits = lane_bits_for(merge.merged.out.size)},
                           .merge = merge};
  const int blocks = ceil_div(merge.rows, params.grid.teams_per_block());
  kMergeKernel.launch(gpu, merge.is_aligned(), blocks, stream, &params);
}

std::vector<KernelSource> cache_kernels() {
  return {kWriteKernel.source(true), kWriteKernel.source(false), kMergeKernel.source(true),
          kMergeKernel.source(false)};
}

}  // namespace onepass::cuda
