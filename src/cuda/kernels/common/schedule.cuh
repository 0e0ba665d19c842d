// Hands the planner's work items to the blocks of a persistent kernel, with no plan in memory.
#pragma once

#include "cuda/kernels/common/ptx.cuh"
#include "cuda/kernels/forward_params.cuh"

namespace onepass::cuda {

/// A ticket is an item's number, counted over all runs. A block's first ticket is its own index,
/// and it draws one more from the counter for each item that it works on. One whole warp calls
/// these functions.
class Schedule {
 public:
  explicit Schedule(const ForwardParams& params) : params_(params) {}

  /// Moves to the run that holds the ticket. Returns false if the ticket is past the last item.
  /// Tickets only grow, so a block reads through the lengths once, 32 runs at a time.
  [[nodiscard]] bool seek() {
    const Planner& planner = params_.planner;
    if (planner.runs() == 1) {
      if (ticket_ < params_.most_items) return true;
      first_ticket_ = params_.most_items;
      return false;
    }
#pragma unroll 1
    while (run_ < planner.runs()) {
      const int run = run_ + lane_index();
      const int end = running_sum(run < planner.runs() ? planner.items_in(run) : 0);
      const int passed = sum_of_lanes(end <= ticket_ ? 1 : 0);
      if (passed > 0) first_ticket_ = from_lane(end, passed - 1);
      run_ += passed;
      if (passed < kWarpThreads) return true;
    }
    return false;
  }

  /// Requires that `seek` returned true.
  [[nodiscard]] WorkItem item() const {
    return params_.planner.item(run_, ticket_ - first_ticket_);
  }

  void draw() {
    if (params_.ticket_counter == nullptr) {
      ticket_ = params_.most_items;
      return;
    }
    if (lane_index() == 0) ticket_ = static_cast<int>(fetch_and_increment(params_.ticket_counter));
    ticket_ = uniform(ticket_) + block_count();
  }

  /// Requires that `seek` returned false. There are as many draws as items, so a block can tell
  /// that its draw was the last of the whole grid, and that the counter is free to be cleared.
  void finish() const {
    const int items = first_ticket_;
    if (params_.ticket_counter != nullptr && ticket_ == block_count() + items - 1) {
      *params_.ticket_counter = 0;
    }
  }

 private:
  /// The ticket after each lane's run. Bad lengths could make any number of items, so it saturates.
  [[nodiscard]] int running_sum(int items) const {
    const auto add = [&](int a, int b) { return a + lesser(b, params_.most_items - a); };
    int sum = add(0, items);
#pragma unroll
    for (int step = 1; step < kWarpThreads; step *= 2) {
      const int before = from_lane(sum, lane_index() - step);
      if (lane_index() >= step) sum = add(sum, before);
    }
    return add(first_ticket_, sum);
  }

  const ForwardParams& params_;
  int ticket_ = block_index();
  int run_ = 0;
  int first_ticket_ = 0;  ///< Of `run_`.
};

}  // namespace onepass::cuda
