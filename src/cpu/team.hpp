// Shares a planner's work items among a team of threads.
#pragma once

#include <omp.h>

#include <atomic>
#include <memory>

#include "core/portable/planner.hpp"
#include "cpu/kernel.hpp"
#include "onepass/attention.hpp"

namespace onepass::cpu {

inline int threads_of(const Execution& execution) {
  // OpenMP ends the process if it cannot start a thread, so a wild request is cut down.
  constexpr int kMaxThreads = 1024;
  return lesser(execution.threads > 0 ? execution.threads : omp_get_max_threads(), kMaxThreads);
}

inline Offset count_items(const auto& planner) {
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

/// One thread's share. Items are numbered on through the runs and start in that order, so one may
/// wait for an earlier one.
template <typename Work>
void take_items(const auto& planner, std::atomic<Offset>& next_item, const Work& work) {
  Offset item = next_item++;
  Offset run_start = 0;
  for (int run = 0; run < planner.runs(); ++run) {
    const Offset run_end = run_start + planner.items_in(run);
    for (; item < run_end; item = next_item++) {
      work(planner.item(run, static_cast<int>(item - run_start)));
    }
    run_start = run_end;
  }
}

}  // namespace onepass::cpu
