// A `Call` in the form that the shaders read.
#pragma once

#include <cstdint>

#include "core/call.hpp"

namespace onepass::vulkan {

using std::int64_t, std::uint32_t, std::uint64_t;

#include "vulkan/shaders/params.inc"

static_assert(sizeof(Params) == 256 && sizeof(Store) <= sizeof(Params));
static_assert(sizeof(Extras) <= sizeof(Store::words) * 2 &&
              sizeof(Store::words) * 2 <= kExtrasBytes);

struct Arguments {
  /// Throws `kUnsupported` for a stride that is too long.
  explicit Arguments(const Call& call);

  /// Whether every chunk of q, K and V is whole, and aligned for one load.
  [[nodiscard]] bool has_dense_rows() const;
  [[nodiscard]] bool has_dense_bias() const;

  Params params;  ///< Its workspace, splits and first block are not yet set.
  Extras extras;
  bool has_extras;
};

}  // namespace onepass::vulkan
