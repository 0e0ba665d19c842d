// Writing caches and merging results.
#pragma once

#include "core/portable/cache_write.hpp"
#include "core/portable/merge.hpp"
#include "cpu/team.hpp"

namespace onepass::cpu {

void write_cache(const CacheWrite& write, const Team& team);
void merge(const Merge& merge, const Team& team);

}  // namespace onepass::cpu
