// From Hopper on, a kernel may start while the one before it in the stream drains.
#pragma once

#include "cuda/kernels/common/target.cuh"

namespace onepass::cuda {

/// A kernel must touch no global memory before this, unless it knows what the one before it is.
inline void wait_for_previous_kernel() {
  if constexpr (kTarget.starts_early()) asm volatile("griddepcontrol.wait;" ::: "memory");
}

inline void let_next_kernel_start() {
  if constexpr (kTarget.starts_early())
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
}

/// Both, so that the next kernel may read this one's inputs without waiting. One that `runs_beside`
/// the kernel before it, of the same call, counts on that.
inline void follow_previous_kernel(bool runs_beside = false) {
  if (!runs_beside) wait_for_previous_kernel();
  let_next_kernel_start();
}

}  // namespace onepass::cuda
