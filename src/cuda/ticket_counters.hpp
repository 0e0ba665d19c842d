// The device words from which a persistent kernel's blocks draw their work.
#pragma once

#include <mutex>
#include <vector>

#include "cuda/driver.hpp"
#include "cuda/memo.hpp"

namespace onepass::cuda {

/// A counter is zero between launches, because each kernel resets its own. So no launch needs a
/// memset before it, but two launches that can run at once must never share a counter.
///
/// Graphs call back into this object when they die, so it must outlive them all.
class TicketCounters {
 public:
  /// The counter for the next launch on `stream`. The device's context must be current.
  unsigned* for_launch_on(CUstream stream);

 private:
  unsigned* lend_to(CUgraph graph);
  unsigned* take();
  void give_back(unsigned* counter);
  void allocate_more();

  Memo<unsigned long long, unsigned*> by_stream_id_;

  std::mutex unused_mutex_;  // Never held in a driver call: the driver's own thread takes it.
  std::vector<unsigned*> unused_;

  std::mutex allocation_mutex_;
  CUstream zeroing_stream_ = nullptr;
};

}  // namespace onepass::cuda
