// Hands the planner's work items to the blocks of a persistent kernel, with no plan in memory.
#pragma once

#include "cuda/kernels/common/ptx.cuh"

namespace onepass::cuda {

/// One lane's view of 32 neighbouring runs.
struct RunWindow {
  int first_run;
  int first_ticket;
  int run_end;  ///< The ticket after this lane's run.
};

/// A ticket is an item's number, counted over all runs. A block's first ticket is its own index,
/// unless `Params::draws_first_ticket()`, and it draws one more from the counter for each item that
/// it works on. One whole warp calls these functions.
template <typename Params, typename Window = RunWindow>
class Schedule {
 public:
  explicit Schedule(const Params& params) : params_(params) { start(); }

  /// For a warp with no registers to spare. It must call `start`.
  Schedule(const Params& params, RunWindow (&of_lanes)[kWarpThreads])
      : params_(params), window_(of_lanes[lane_index()]) {}

  void start() {
    window_ = {.first_run = -kWarpThreads};
    if (params_.planner.runs() == 1) window_ = {.run_end = params_.most_items};
    if (params_.draws_first_ticket()) draw();
  }

  /// Finds the run that holds the ticket. Returns false if the ticket is past the last item.
  /// Tickets only grow, so a block reads through the lengths once, a window of 32 runs at a time.
  [[nodiscard]] bool seek() {
    const auto& planner = params_.planner;
    ticket_ = uniform(from_lane(drawn_, 0)) + dealt();
#pragma unroll 1
    while ((runs_passed_ = sum_of_lanes(window_.run_end <= ticket_ ? 1 : 0)) == kWarpThreads) {
      window_.first_ticket = from_lane(window_.run_end, kWarpThreads - 1);
      window_.first_run += kWarpThreads;
      if (any_lane(window_.first_run >= planner.runs())) return false;
      const int run = window_.first_run + lane_index();
      window_.run_end = running_sum(run < planner.runs() ? planner.items_in(run) : 0);
    }
    return true;
  }

  /// Requires that `seek` returned true.
  [[nodiscard]] auto item() const {
    const int before = from_lane(window_.run_end, runs_passed_ - 1);
    const int run_begin = runs_passed_ > 0 ? before : window_.first_ticket;
    return params_.planner.item(window_.first_run + runs_passed_, ticket_ - run_begin);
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
    const int items = window_.first_ticket;
    if (params_.ticket_counter != nullptr && ticket_ == block_count() + items - 1) {
      *params_.ticket_counter = 0;
    }
  }

 private:
  /// The ticket after each lane's run. Bad lengths could make any number of items, so it saturates.
  [[nodiscard]] int running_sum(int items) const {
    const unsigned sum = running_sum_of_lanes(items, params_.most_items);
    return static_cast<int>(lesser<unsigned>(window_.first_ticket + sum, params_.most_items));
  }

  /// The tickets that blocks start with.
  [[nodiscard]] int dealt() const { return params_.draws_first_ticket() ? 0 : block_count(); }

  const Params& params_;
  int drawn_ = block_index() - block_count();  ///< From the counter, in lane 0.
  int ticket_ = 0;
  Window window_;
  int runs_passed_ = 0;  ///< Runs of the window before the one that holds the ticket.
};

}  // namespace onepass::cuda
