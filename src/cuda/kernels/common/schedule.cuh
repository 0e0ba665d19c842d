// Hands the planner's work items to the blocks of a persistent kernel, with no plan in memory.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// A ticket is an item's number, counted over all runs. A block's first ticket is its own index,
/// unless `Params::draws_first_ticket()`, and it draws one more from the counter for each item that
/// it works on. One whole warp calls these functions.
template <typename Params>
class Schedule {
 public:
  explicit Schedule(const Params& params) : params_(params) {
    if (params.planner.runs() == 1) {
      window_ = 0;
      run_end_ = params.most_items;
    }
    if (params.draws_first_ticket()) draw();
  }

  /// Finds the run that holds the ticket. Returns false if the ticket is past the last item.
  /// Tickets only grow, so a block reads through the lengths once, a window of 32 runs at a time.
  [[nodiscard]] bool seek() {
    const auto& planner = params_.planner;
    ticket_ = uniform(drawn_) + dealt();
#pragma unroll 1
    while ((runs_passed_ = sum_of_lanes(run_end_ <= ticket_ ? 1 : 0)) == kWarpThreads) {
      window_begin_ = from_lane(run_end_, kWarpThreads - 1);
      window_ += kWarpThreads;
      if (window_ >= planner.runs()) return false;
      const int run = window_ + lane_index();
      run_end_ = running_sum(run < planner.runs() ? planner.items_in(run) : 0);
    }
    return true;
  }

  /// Requires that `seek` returned true.
  [[nodiscard]] auto item() const {
    const int before = from_lane(run_end_, runs_passed_ - 1);
    const int run_begin = runs_passed_ > 0 ? before : window_begin_;
    return params_.planner.item(window_ + runs_passed_, ticket_ - run_begin);
  }

  /// Asks for the next ticket. Only `seek` waits for the answer.
  void draw() {
    drawn_ = params_.most_items;
    if (params_.ticket_counter != nullptr && lane_index() == 0) {
      drawn_ = static_cast<int>(fetch_and_increment(params_.ticket_counter));
    }
  }

  /// Requires that `seek` returned false. Each block ends on one ticket past the items, so a block
  /// can tell that its draw was the last of the whole grid, and that the counter is free to be
  /// cleared.
  void finish() const {
    const int items = window_begin_;
    if (params_.ticket_counter != nullptr && ticket_ == block_count() + items - 1) {
      *params_.ticket_counter = 0;
    }
  }

 private:
  /// The ticket after each lane's run. Bad lengths could make any number of items, so it saturates.
  [[nodiscard]] int running_sum(int items) const {
    const unsigned sum = running_sum_of_lanes(items, params_.most_items);
    return static_cast<int>(lesser<unsigned>(window_begin_ + sum, params_.most_items));
  }

  /// The tickets that blocks start with.
  [[nodiscard]] int dealt() const { return params_.draws_first_ticket() ? 0 : block_count(); }

  const Params& params_;
  int drawn_ = block_index() - block_count();  ///< From the counter, in lane 0.
  int ticket_ = 0;
  int window_ = -kWarpThreads;  ///< The run of lane 0.
  int window_begin_ = 0;        ///< That run's first ticket.
  int run_end_ = 0;             ///< The ticket after this lane's run.
  int runs_passed_ = 0;         ///< Runs of the window before the one that holds the ticket.
};

}  // namespace onepass::cuda
