// Warps that work in step, and sums over their threads.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// `kThreads` neighbouring threads, from `kFirstThread` on, with a barrier of their own.
/// The object lies in shared memory. All threads call each function together.
template <int kThreads, int kBarrier, int kFirstThread = 0>
class Team {
 public:
  static constexpr int size() { return kThreads; }
  static int rank() { return static_cast<unsigned>(thread_index() - kFirstThread) % kThreads; }
  static void sync() { asm volatile("bar.sync %0, %1;" ::"n"(kBarrier), "n"(kThreads) : "memory"); }

  /// Calls `body(warp, value)` with the value of each warp's last lane.
  template <typename Value, typename Body>
  void gather(const Value& value, Body body) {
    static_assert(sizeof(Value) <= sizeof(slots_[0]));
    auto& own_slot = reinterpret_cast<Value&>(slots_[warp()]);
    if (lane_index() == kWarpThreads - 1) own_slot = value;
    sync();
    unrolled<kWarps>([&](int from) { body(from, reinterpret_cast<const Value&>(slots_[from])); });
    sync();
  }

  int sum(int value) {
    int total = 0;
    gather(sum_of_lanes(value), [&](int, int part) { total += part; });
    return total;
  }

  int least(int value) {
    gather(least_of_lanes(value), [&](int, int part) { value = lesser(value, part); });
    return value;
  }

  static int warp() { return uniform(rank() / kWarpThreads); }

 private:
  static constexpr int kWarps = kThreads / kWarpThreads;

  Words<4> slots_[kWarps];
};

}  // namespace onepass::cuda
