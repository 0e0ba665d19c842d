#include "cuda/counters.hpp"

#include <cstddef>
#include <memory>

namespace onepass::cuda {
namespace {

constexpr std::size_t kBlockBytes = kCounterWords * sizeof(unsigned);
constexpr std::size_t kAllocationBytes = 64 * kBlockBytes;

}  // namespace

unsigned* Counters::for_launch_on(CUstream stream) {
  const OutsideCapture outside_capture;
  // A graph can be replayed on any stream, beside work on the stream that captured it.
  if (const Capture capture = capture_of(stream); capture.graph != nullptr) {
    return lend_to(capture.graph, {capture.id, stream, std::this_thread::get_id()});
  }

  // A handle does not identify a stream. Handles are reused while a destroyed stream's work still
  // runs, and every thread's own default stream has the same one.
  unsigned long long stream_id = 0;
  check(driver().cuStreamGetId(stream, &stream_id), "identifying the stream");
  return by_stream_id_.get(stream_id, [this] { return take(); });
}

unsigned* Counters::lend_to(CUgraph graph, const Branch& branch) {
  std::unique_lock lock(blocks_mutex_);
  if (const auto found = lent_.find(branch); found != lent_.end()) return found->second;
  lock.unlock();
  unsigned* const block = take();
  lock.lock();
  lent_.emplace(branch, block);
  lock.unlock();

  struct Loan {
    Counters* lender;
    Branch branch;
  };
  // The driver calls this once the graph, its executables and their launches are all gone.
  const CUhostFn on_death = [](void* pointer) {
    const std::unique_ptr<Loan> loan(static_cast<Loan*>(pointer));
    loan->lender->end_loan(loan->branch);
  };
  CUuserObject object = nullptr;
  check(driver().cuUserObjectCreate(&object, new Loan{.lender = this, .branch = branch}, on_death,
                                    1, CU_USER_OBJECT_NO_DESTRUCTOR_SYNC),
        "creating a graph's counters");
  check(driver().cuGraphRetainUserObject(graph, object, 1, CU_GRAPH_USER_OBJECT_MOVE),
        "giving a graph its counters");
  return block;
}

void Counters::end_loan(const Branch& branch) {
  const std::scoped_lock lock(blocks_mutex_);
  unused_.push_back(lent_.extract(branch).mapped());
}

unsigned* Counters::take() {
  const std::scoped_lock allocation_lock(allocation_mutex_);
  std::unique_lock blocks_lock(blocks_mutex_);
  if (unused_.empty()) {
    blocks_lock.unlock();
    allocate_more();
    blocks_lock.lock();
  }
  unsigned* const block = unused_.back();
  unused_.pop_back();
  return block;
}

void Counters::allocate_more() {
  const Driver& api = driver();
  // The caller's stream may be in capture, and the legacy stream would spoil captures on others.
  if (zeroing_stream_ == nullptr) {
    check(api.cuStreamCreate(&zeroing_stream_, CU_STREAM_NON_BLOCKING), "creating a stream");
  }
  CUdeviceptr memory = 0;
  check(api.cuMemAlloc(&memory, kAllocationBytes), "allocating counters");
  check(api.cuMemsetD8Async(memory, 0, kAllocationBytes, zeroing_stream_), "zeroing counters");
  check(api.cuStreamSynchronize(zeroing_stream_), "waiting for counters to be zeroed");

  const std::scoped_lock lock(blocks_mutex_);
  for (std::size_t offset = 0; offset < kAllocationBytes; offset += kBlockBytes) {
    unused_.push_back(reinterpret_cast<unsigned*>(memory + offset));
  }
}

}  // namespace onepass::cuda
