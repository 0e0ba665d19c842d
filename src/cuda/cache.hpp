// The launches that write caches and merge results. `gpu`'s context must be current.
#pragma once

#include <vector>

#include "core/portable/cache_write.hpp"
#include "core/portable/merge.hpp"
#include "cuda/gpu.hpp"

namespace onepass::cuda {

void write_cache(Gpu& gpu, const CacheWrite& write, CUstream stream);
void merge(Gpu& gpu, const Merge& merge, CUstream stream);

/// These kernels read types and sizes from their arguments, so they serve every layer.
[[nodiscard]] std::vector<KernelSource> cache_kernels();

}  // namespace onepass::cuda
