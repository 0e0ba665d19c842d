// Making a sparse mask's tiles on a GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "core/call.hpp"
#include "cuda/gpu.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// The workspace that the tiles take: none if the caller brought them.
[[nodiscard]] Offset mask_tile_words(const Call& call);

/// The decode kernel asks the rule about every score, so it needs no map.
enum class TilesWanted : bool { kBitsOnly, kAll };

/// Fills the caller's tiles if the call has them, and else `tile_memory`.
void make_mask_tiles(Gpu& gpu, const Call& call, int* tile_memory, CUstream stream,
                     TilesWanted wanted = TilesWanted::kAll);

/// None if the layer has no sparse mask.
[[nodiscard]] std::vector<KernelSource> mask_tile_kernels(const LayerKind& layer);

}  // namespace onepass::cuda
