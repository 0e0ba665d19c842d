#include "cuda/ticket_counters.hpp"

#include <cstddef>
#include <memory>

namespace onepass::cuda {
namespace {

/// Each counter has a cache line to itself, so that streams do not slow each other's atomics.
constexpr std::size_t kCounterBytes = 128;
constexpr std::size_t kAllocationBytes = 1024 * kCounterBytes;

}  // namespace

unsigned* TicketCounters::for_launch_on(CUstream stream) {
  const OutsideCapture outside_capture;
  // A graph can be replayed on any stream, beside work on the stream that captured it.
  if (CUgraph graph = graph_capturing(stream)) return lend_to(graph);

  // A handle does not identify a stream. Handles are reused while a destroyed stream's work still
  // runs, and every thread's own default stream has the same one.
  unsigned long long stream_id = 0;
  check(driver().cuStreamGetId(stream, &stream_id), "identifying the stream");
  return by_stream_id_.get(stream_id, [this] { return take(); });
}

unsigned* TicketCounters::lend_to(CUgraph graph) {
  struct Loan {
    TicketCounters* lender;
    unsigned* counter;
  };
  // The driver calls this once the graph, its executables and their launches are all gone.
  const CUhostFn end_loan = [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    loan->lender->give_back(loan->counter);
  };

  unsigned* const counter = take();
  CUuserObject object = nullptr;
  check(driver().cuUserObjectCreate(&object, new Loan{.lender = this, .counter = counter}, end_loan,
                                    1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "creating a graph's counter");
  check(driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
        "giving a graph its counter");
  return counter;
}

unsigned* TicketCounters::take() {
  const std::scoped_lock allocation_lock(allocation_mutex_);
  std::unique_lock unused_lock(unused_mutex_);
  if (unused_.empty()) {
    unused_lock.unlock();
    allocate_more();
    unused_lock.lock();
  }
  unsigned* const counter = unused_.back();
  unused_.pop_back();
  return counter;
}

void TicketCounters::give_back(unsigned* counter) {
  const std::scoped_lock lock(unused_mutex_);
  unused_.push_back(counter);
}

void TicketCounters::allocate_more() {
  const Driver& api = driver();
  // The caller's stream may be in capture, and the legacy stream would spoil captures on others.
  if (zeroing_stream_ == nullptr) {
    check(api.cuStreamCreate(&zeroing_stream_, CU_STREAM_NON_BLOCKING), "creating a stream");
  }
  CUdeviceptr memory = 0;
  check(api.cuMemAlloc(&memory, kAllocationBytes), "allocating counters");
  check(api.cuMemsetD8Async(memory, 0, kAllocationBytes, zeroing_stream_), "zeroing counters");
  check(api.cuStreamSynchronize(zeroing_stream_), "waiting for counters to be zeroed");

  for (std::size_t offset = 0; offset < kAllocationBytes; offset += kCounterBytes) {
    give_back(reinterpret_cast<unsigned*>(memory + offset));
  }
}

}  // namespace onepass::cuda
