#include "cuda/warp_tiling.hpp"

#include "cuda/variant.hpp"

namespace onepass::cuda {
namespace {

constexpr int kRegistersOfAThread = 255;
constexpr int kMostResidentBlocks = 4;

/// 0 if a block does not fit.
int resident_blocks(const PrefillShape& shape, const LayerKind& layer,
                    const Architecture& architecture) {
  // Besides its matrices.
  int spare = layer.alibi || shape.config.gather ? 72 : 40;
  if (!variant_config(layer).is_plain()) spare = 96;
  const int registers = shape.tile_registers() + spare;
  if (registers > kRegistersOfAThread + 1) return 0;
  int blocks = lesser(64 * 1024 / (shape.threads() * round_up(registers, 8)), kMostResidentBlocks);
  while (blocks > 0 && shape.shared_bytes() > architecture.shared_bytes(blocks)) --blocks;
  return blocks;
}

}  // namespace

std::optional<ForwardConfig> fit_warps(ForwardConfig config, const LayerKind& layer,
                                       const Architecture& architecture) {
  if (config.slabs > 2) return std::nullopt;
  config.bias_stages = 0;
  // With fewer than two warps for each scheduler, nothing runs while one waits.
  for (const int keys : {64, 32}) {
    config.key_rows = keys;
    const PrefillShape shape{config};
    config.resident_blocks = resident_blocks(shape, layer, architecture);
    if (config.resident_blocks * shape.threads() >= 2 * kWarpgroupThreads) return config;
  }
  const bool is_last_resort = config.slabs == 1 || !variant_config(layer).is_plain();
  return is_last_resort ? std::optional(config) : std::nullopt;
}

BackwardConfig fit_warps(BackwardConfig config, const LayerKind& layer,
                         const Architecture& architecture) {
  const bool is_plain = variant_config(layer).is_plain() && !adjusts_scores(layer);
  const int tile_registers = is_plain ? 192 : 160;
  for (;; config.query_rows /= 2) {
    const GradientShape shape{config};
    if (shape.tile_registers() <= tile_registers &&
        shape.shared_bytes() <= architecture.shared_bytes()) {
      return config;
    }
  }
}

}  // namespace onepass::cuda
