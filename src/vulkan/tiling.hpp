// Chooses how a block's work is laid over its threads and its shared memory.
#pragma once

#include <bit>

#include "vulkan/capabilities.hpp"
#include "vulkan/config.hpp"

namespace onepass::vulkan {

inline int power_of_two_from(int count) { return static_cast<int>(std::bit_ceil<unsigned>(count)); }

struct Demand {
  Operands operands;
  int product_dims = 0;  ///< Of q, and of qv.
  int value_dims = 0;
  int rows = 0;  ///< Query rows for each sequence and KV head.
};

/// Throws `kUnsupported` if the heads do not fit.
Tiling choose_tiling(const Demand& demand, const Capabilities& device);

}  // namespace onepass::vulkan
