// What the CPU back end needs from the kernel, which is compiled once for each instruction set.
#pragma once

#include <cstddef>

#include "core/call.hpp"
#include "core/portable/planner.hpp"

namespace onepass::cpu {

constexpr int kSlabRows = 64;  ///< Query rows, over all heads, that are multiplied together.
constexpr int kMaxSlabs = 4;   ///< Slabs that share each widened block of K and V.

/// Room for one thread's tile. Its contents mean nothing between work items.
struct alignas(64) Scratch {
  std::byte bytes[5 << 19];
};

/// Writes every row of one work item.
using Kernel = void(const Call& call, const Planner& planner, const WorkItem& item,
                    Scratch& scratch);

Kernel forward_baseline;
Kernel forward_avx2;
Kernel forward_avx512;

}  // namespace onepass::cpu
