// Writing caches and merging results, on a team of `threads` threads.
#pragma once

#include "core/portable/cache_write.hpp"
#include "core/portable/merge.hpp"

namespace onepass::cpu {

void write_cache(const CacheWrite& write, int threads);
void merge(const Merge& merge, int threads);

}  // namespace onepass::cpu
