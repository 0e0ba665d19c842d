#include "cuda/mask_tiles.hpp"

#include "cuda/variant.hpp"

namespace onepass::cuda {
namespace {

/// More would only queue.
constexpr Offset kMostBlocks = 1 << 14;

LayerKind mask_of(const LayerKind& layer) {
  return {.mask = layer.mask, .mask_function = layer.mask_function};
}

KernelSource source() {
  return {.name = "mask tiles",
          .entry = "onepass_mask_tiles",
          .text = "#include \"cuda/kernels/mask_tiles.cuh\"\n"};
}

}  // namespace

Offset mask_tile_words(const Call& call) {
  if (!call.sparsity || call.sparsity->has_memory()) return 0;
  return call.sparsity->words();
}

void make_mask_tiles(Gpu& gpu, const Call& call, int* tile_memory, CUstream stream,
                     TilesWanted wanted) {
  const LayerKind layer = common_layer(call);
  TileParams params{.batch = call.batch, .visibility = call.visibility};
  fill_variant(params.variant, call, tile_memory);
  const auto run_step = [&](TileStep step, Offset blocks) {
    if (blocks == 0) return;
    params.step = step;
    gpu.launch(variant_kernel(gpu, {"mask tiles"}, mask_of(layer), source),
               {.blocks = static_cast<int>(blocks), .threads = kTileThreads, .stream = stream},
               &params);
  };

  const Sparsity& sparsity = params.variant.sparsity;
  run_step(
      TileStep::kPaint,
      lesser(ceil_div<Offset>(BitPainter::stretches(sparsity.pattern), kTileThreads), kMostBlocks));
  const int sheets = SheetBuilder::sheets(call.batch, sparsity.tiles);
  if (wanted == TilesWanted::kBitsOnly || sheets == 0) return;
  const Offset most_pieces =
      Offset{ceil_div(call.batch.queries.tokens, SheetBuilder::kPieceRows * kTileQueries)} *
      sparsity.tiles.row_words;
  params.sheet_blocks =
      static_cast<int>(greater<Offset>(lesser(most_pieces, kMostBlocks / sheets), 1));
  run_step(TileStep::kClassify, Offset{sheets} * params.sheet_blocks);
  params.sheet_blocks = 1;
  run_step(TileStep::kOrder, sheets);
}

std::vector<KernelSource> mask_tile_kernels(const LayerKind& layer) {
  if (!variant_config(layer).sparse) return {};
  return {with_variant(source(), mask_of(layer))};
}

}  // namespace onepass::cuda
