// The device words through which a kernel's blocks share out work and meet.
#pragma once

#include <map>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "core/memo.hpp"
#include "cuda/driver.hpp"

namespace onepass::cuda {

constexpr int kCounterWords = 8192;

/// A block of counters is zero between launches, because each kernel resets those it used. So no
/// launch needs a memset before it, but two launches that can run at once must never share a block.
///
/// Graphs call back into this object when they die, so it must outlive them all.
class Counters {
 public:
  /// The block for the next launch on `stream`. The device's context must be current.
  unsigned* for_launch_on(CUstream stream);

 private:
  /// One stream's part of one capture, whose launches the graph runs in order: a stream stays in a
  /// capture to its end, and waiting for an event only adds to what its next launch depends on.
  /// The driver gives no ID for a stream in capture, so the thread tells default streams apart.
  using Branch = std::tuple<cuuint64_t, CUstream, std::thread::id>;

  unsigned* lend_to(CUgraph graph, const Branch& branch);
  void end_loan(const Branch& branch);
  unsigned* take();
  void allocate_more();

  /// The driver does not say when a stream dies, so these are never given back.
  Memo<unsigned long long, unsigned*> by_stream_id_;

  std::mutex blocks_mutex_;  // Never held in a driver call: the driver's own thread takes it.
  std::map<Branch, unsigned*> lent_;
  std::vector<unsigned*> unused_;

  std::mutex allocation_mutex_;
  CUstream zeroing_stream_ = nullptr;
};

}  // namespace onepass::cuda
