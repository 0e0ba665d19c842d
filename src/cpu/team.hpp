// Shares a planner's work items among a team of threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <memory>

#include "core/portable/planner.hpp"
#include "cpu/kernel.hpp"
#include "onepass/attention.hpp"

namespace onepass::cpu {

inline int team_size(const Execution& execution) {
  // OpenMP ends the process if it cannot start a thread, so a wild request is cut down.
  constexpr int kMaxThreads = 1024;
  return lesser(execution.threads > 0 ? execution.threads : omp_get_max_threads(), kMaxThreads);
}

inline Offset count_items(const Planner& planner) {
  Offset items = 0;
  for (int run = 0; run < planner.runs(); ++run) items += planner.items_in(run);
  return items;
}

/// Each calling thread keeps its team's scratch, since fresh pages cost more than a short call.
inline Scratch* scratch_for(int threads) {
  thread_local std::unique_ptr<Scratch[]> scratch;
  thread_local int capacity = 0;
  if (capacity < threads) {
    scratch = std::make_unique_for_overwrite<Scratch[]>(threads);
    capacity = threads;
  }
  return scratch.get();
}

/// Calls `work(item, scratch)` for every item. Items start in the planner's order, so one may wait
/// for an earlier one.
template <typename Work>
void share_items(const Planner& planner, int threads, const Work& work) {
  Scratch* scratch = scratch_for(threads);
  std::atomic<Offset> next_item = 0;  // Items are numbered on through the runs.

  // The team keeps its size even if there are fewer items: resizing it restarts threads.
#pragma omp parallel num_threads(threads) if (count_items(planner) > 1)
  {
    Offset item = next_item++;
    Offset run_start = 0;
    for (int run = 0; run < planner.runs(); ++run) {
      const Offset run_end = run_start + planner.items_in(run);
      for (; item < run_end; item = next_item++) {
        work(planner.item(run, static_cast<int>(item - run_start)), scratch[omp_get_thread_num()]);
      }
      run_start = run_end;
    }
  }
}

}  // namespace onepass::cpu
