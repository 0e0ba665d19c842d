// Which kernels serve a call.
#pragma once

#include "core/call.hpp"
#include "cuda/kernels/architectures.cuh"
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

/// Throws `kUnsupported` if the layer asks for what the architecture lacks.
void require_served(const LayerKind& layer, const Architecture& architecture);

/// Whether the prefill kernel cannot serve the layer, however long its queries.
[[nodiscard]] bool only_decodes(const LayerKind& layer, const Architecture& architecture);

[[nodiscard]] Route choose_route(const Call& call, const Architecture& architecture,
                                 int multiprocessors);

}  // namespace onepass::cuda
