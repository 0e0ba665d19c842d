// The rules of the calls that write caches and merge results. Each function throws `Error`, naming
// the argument and the rule, unless the call is well formed. Indices are checked if on the CPU.
#pragma once

#include <span>

#include "core/portable/cache_write.hpp"
#include "core/portable/merge.hpp"
#include "onepass/cache.hpp"

namespace onepass {

CacheWrite validate(const WriteProblem& problem);
CacheWrite validate(const AppendProblem& problem);
Merge validate(std::span<const AttentionResult> parts, const AttentionResult& merged);

}  // namespace onepass
