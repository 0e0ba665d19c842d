// The ring through which the copy engine brings a 16-bit bias.
#pragma once

#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

/// As a base class, it takes no room in kernels that have none.
template <typename Slot, int kSlots>
struct BiasRing {
  using BiasCursor = RingCursor<Slot, kSlots>;

  Slot bias_slots[kSlots];

  BiasCursor bias_cursor(RingBarriers<kSlots>& barriers) { return {bias_slots, barriers}; }
};

template <typename Slot>
struct BiasRing<Slot, 0> {
  struct BiasCursor {};

  static BiasCursor bias_cursor(RingBarriers<1>& /*barriers*/) { return {}; }
};

}  // namespace onepass::cuda
