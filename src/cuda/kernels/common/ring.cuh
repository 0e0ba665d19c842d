// Rings of buffers in shared memory, between the warps that load and those that compute.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// Makes the writes to shared memory that this thread has seen visible to the copy engine and the
/// tensor cores.
inline void publish_to_async_units() {
  if constexpr (kIsHopper) asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

template <int kRegisters>
void shrink_registers() {
  if constexpr (kIsHopper) asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
void grow_registers() {
  if constexpr (kIsHopper) asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

/// True in one lane of the warp.
inline bool elected() {
  if constexpr (!kIsHopper) return lane_index() == 0;
  int result;
  asm volatile("{ .reg .pred p; elect.sync _|p, -1; selp.b32 %0, 1, 0, p; }" : "=r"(result));
  return result != 0;
}

/// A barrier in shared memory. A phase ends when all its arrivals, and all the bytes that they
/// announced, are in. Most arrivals are of a whole warp.
class Barrier {
 public:
  void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  void arrive() { arrive_if(elected()); }

  /// Each lane that is `enabled` arrives.
  void arrive_if(bool enabled) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            address()),
        "r"(static_cast<int>(enabled))
        : "memory");
  }

  /// Every lane arrives, once the copies that it has started are done.
  void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  /// For the elected lane alone.
  void arrive_expecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// For one lane alone.
  void expect(int bytes) {
    asm volatile("mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  /// Waits for the end of the even (0) or odd (1) phase.
  void wait(int parity) {
    if constexpr (kIsHopper) {
      asm volatile(
          "{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;"
          "  @!p bra again; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    } else {
      asm volatile(
          "{ .reg .pred p; again: mbarrier.test_wait.parity.shared::cta.b64 p, [%0], %1;"
          "  @!p bra again; }" ::"r"(address()),
          "r"(parity)
          : "memory");
    }
  }

  [[nodiscard]] unsigned address() const { return shared_address(&state_); }

 private:
  unsigned long long state_;
};

/// The barriers of a ring of slots, which one warp fills and others read.
template <int kSlots>
struct RingBarriers {
  Barrier filled[kSlots];
  Barrier emptied[kSlots];

  void init(int reading_warps, int filling_arrivals = 1) {
    for (int slot = 0; slot < kSlots; ++slot) {
      filled[slot].init(filling_arrivals);
      emptied[slot].init(reading_warps);
    }
  }
};

/// One warp's place in a ring.
template <typename Slot, int kSlots>
class RingCursor {
 public:
  RingCursor(Slot (&slots)[kSlots], RingBarriers<kSlots>& barriers, int first = 0)
      : slots_(slots), barriers_(barriers), index_(first) {}

  [[nodiscard]] Slot& slot() const { return slots_[index_]; }
  [[nodiscard]] int index() const { return index_; }
  [[nodiscard]] int parity() const { return parity_; }

  void advance(int count = 1) {
    index_ += count;
    if (index_ >= kSlots) {
      index_ -= kSlots;
      parity_ ^= 1;
    }
  }

  // The writer's side.

  /// Waits until the slot may be written, and returns the barrier that says when it has been.
  [[nodiscard]] Barrier& reserve() const {
    await_empty();
    return filled();
  }

  /// The same in two parts.
  void await_empty() const { barriers_.emptied[index_].wait(parity_ ^ 1); }
  [[nodiscard]] Barrier& filled() const { return barriers_.filled[index_]; }

  // A reader's side.

  // NOLINTNEXTLINE(modernize-use-nodiscard): some callers only wait.
  const Slot& acquire() const {
    barriers_.filled[index_].wait(parity_);
    return slot();
  }

  void release(int advance_by = 1) {
    barriers_.emptied[index_].arrive();
    advance(advance_by);
  }

  /// Releases the slot on behalf of so many warps.
  void release_for(int warps) {
    barriers_.emptied[index_].arrive_if(lane_index() < warps);
    advance();
  }

  /// Lets a slot go by unread. It must be waited for, or the arrival would count in the last phase.
  void skip(int advance_by = 1) {
    acquire();
    release(advance_by);
  }

 private:
  Slot (&slots_)[kSlots];
  RingBarriers<kSlots>& barriers_;
  int index_;
  int parity_ = 0;  ///< Of the lap.
};

}  // namespace onepass::cuda
