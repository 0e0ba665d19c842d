// Which kernels serve a call.
#pragma once

#include "core/call.hpp"
#include "onepass/system.hpp"

namespace onepass::cuda {

struct Route {
  LayerKind layer;
  /// K and V are read where they lie even if that is slow: a copy would cost as much as the whole
  /// cache, however little of it the call reads.
  bool cache_in_place = false;
  bool cache_aligned = true;
  /// Sequences with up to this many query rows go to the decode kernel, and the rest to prefill.
  int decode_tokens = 0;
  bool decodes = false;
  bool prefills = false;
};

[[nodiscard]] Route choose_route(const Call& call, int multiprocessors);

}  // namespace onepass::cuda
