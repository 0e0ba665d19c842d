// A call's mask pattern, bias, dropout and user functions, as text and arguments for its kernels.
#pragma once

#include <cstdint>
#include <string>

#include "core/call.hpp"
#include "cuda/gpu.hpp"
#include "cuda/kernels/forward_params.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// What both passes need to know of a call: its sizes, score options and variant.
[[nodiscard]] LayerKind common_layer(const Call& call);

/// Whether a score is anything but `scale * q · k` before it is masked.
[[nodiscard]] bool adjusts_scores(const LayerKind& layer);

[[nodiscard]] VariantConfig variant_config(const LayerKind& layer);

/// `source`, compiled with the layer's variant.
[[nodiscard]] KernelSource with_variant(KernelSource source, const LayerKind& layer);

/// Differs between any two variants, and is empty for the plain one.
[[nodiscard]] std::string variant_key(const LayerKind& layer);

/// `Gpu::kernel`, for the layer's variant.
template <typename MakeSource>
CUfunction variant_kernel(Gpu& gpu, const KernelKey& key, const LayerKind& layer,
                          MakeSource make_source) {
  return gpu.kernel(key, [&] { return with_variant(make_source(), layer); }, variant_key(layer));
}

/// If the caller brought no tiles, they lie at `tile_memory`.
void fill_variant(VariantParams& params, const Call& call, int* tile_memory);

/// Whether the copy engine can bring the layer's bias, if there is room for it.
[[nodiscard]] bool has_bias_tiles(const LayerKind& layer);

/// For boxes of `queries` rows, or of the one row that all share. Requires `has_bias_tiles`.
[[nodiscard]] TensorMap encode_bias_map(const Call& call, int queries);

}  // namespace onepass::cuda
