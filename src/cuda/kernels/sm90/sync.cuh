// How the warpgroups of a Hopper block take turns.
#pragma once

#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/ring.cuh"

namespace onepass::cuda {

/// Gives the tensor cores to the warpgroups in turn, so that one's softmax runs under another's
/// products. Left alone they fall into step, and all want the same unit at once.
template <int kWarpgroups>
class Turns {
 public:
  explicit Turns(int warpgroup) : warpgroup_(warpgroup) {
    if (warpgroup == kWarpgroups - 1) pass();
  }

  /// All warpgroups must take the same number of turns while they are enabled.
  void enable(bool enabled) { enabled_ = enabled ? 1 : 0; }

  /// Runs `start_products` in this warpgroup's turn.
  template <typename Body>
  void take(Body start_products) const {
    wait();
    start_products();
    pass();
  }

 private:
  void wait() const {
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.sync %1, %2; }" ::"r"(enabled_),
                 "r"(1 + warpgroup_), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }

  void pass() const {
    const int next = warpgroup_ == kWarpgroups - 1 ? 0 : warpgroup_ + 1;
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p bar.arrive %1, %2; }" ::"r"(enabled_),
                 "r"(1 + next), "n"(2 * kWarpgroupThreads)
                 : "memory");
  }

  int warpgroup_;
  int enabled_ = 1;
};

}  // namespace onepass::cuda
