// A ring that only some kernels have. As a `[[no_unique_address]]` member, it takes no room in the
// others.
#pragma once

#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

template <typename Slot, int kSlots>
struct OptionalRing {
  using Cursor = RingCursor<Slot, kSlots>;
  using Barriers = RingBarriers<kSlots>;

  Slot slots[kSlots];

  Cursor cursor(Barriers& barriers) { return {slots, barriers}; }
};

template <typename Slot>
struct OptionalRing<Slot, 0> {
  struct Cursor {};
  struct Barriers {
    void init(int /*reading_warps*/, int /*filling_arrivals*/ = 1) {}
  };

  Cursor cursor(Barriers& /*barriers*/) { return {}; }
};

}  // namespace onepass::cuda
