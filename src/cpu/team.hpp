// Shares work among OpenMP's threads, or the caller's.
#pragma once

#include <omp.h>

#include <atomic>
#include <memory>

#include "core/os.hpp"
#include "cpu/kernel.hpp"
#include "onepass/attention.hpp"

namespace onepass::cpu {

inline Offset count_items(const auto& planner) {
  Offset items = 0;
  for (int run = 0; run < planner.runs(); ++run) items += planner.items_in(run);
  return items;
}

/// Work starts in the order of its numbers, so one piece may wait for an earlier one.
class Team {
 public:
  explicit Team(const Execution& execution)
      : pool_(execution.pool.run != nullptr ? execution.pool : ThreadPool{.run = run_on_openmp}),
        size_(lesser(execution.threads > 0 ? execution.threads : omp_get_max_threads(),
                     kMaxThreads)) {}

  [[nodiscard]] int size() const { return size_; }

  /// Calls `work(index, scratch)` for each index below `count`.
  template <typename Work>
  void share(Offset count, const Work& work) const {
    std::atomic<Offset> next = 0;
    on_each_thread(count, [&](Scratch& scratch) {
      for (Offset index = next++; index < count; index = next++) work(index, scratch);
    });
  }

  /// Calls `work(item, scratch)` for each of a planner's items, which are numbered on through its
  /// runs.
  template <typename Work>
  void share_items(const auto& planner, const Work& work) const {
    std::atomic<Offset> next = 0;
    on_each_thread(count_items(planner), [&](Scratch& scratch) {
      Offset item = next++;
      Offset run_start = 0;
      for (int run = 0; run < planner.runs(); ++run) {
        const Offset run_end = run_start + planner.items_in(run);
        for (; item < run_end; item = next++) {
          work(planner.item(run, static_cast<int>(item - run_start)), scratch);
        }
        run_start = run_end;
      }
    });
  }

 private:
  /// OpenMP ends the process if it cannot start a thread, so a wild request is cut down.
  static constexpr int kMaxThreads = 1024;

  /// If OpenMP grants fewer threads than `count`, they find all of the work by themselves.
  static void run_on_openmp(void* /*context*/, int count, ThreadPool::Task* task,
                            const void* argument) {
#pragma omp parallel num_threads(count)
    task(argument, omp_get_thread_num());
  }

  /// Each calling thread keeps its team's scratch, since fresh pages cost more than a short call.
  [[nodiscard]] Scratch* scratch() const {
    os::ThreadMemory& memory = os::thread_memory();
    const std::size_t bytes = size_ * sizeof(Scratch);
    if (memory.bytes < bytes) memory = {std::make_unique_for_overwrite<Scratch[]>(size_), bytes};
    return static_cast<Scratch*>(memory.data.get());
  }

  template <typename Body>
  void on_each_thread(Offset pieces, const Body& body) const {
    if (pieces == 0) return;
    const auto task = [&body, all = scratch()](int thread) { body(all[thread]); };
    if (pieces == 1 || size_ == 1) return task(0);
    const auto call = [](const void* argument, int thread) {
      (*static_cast<decltype(&task)>(argument))(thread);
    };
    // The team keeps its size even if there are fewer pieces: resizing it restarts threads.
    pool_.run(pool_.context, size_, call, &task);
  }

  ThreadPool pool_;
  int size_;
};

}  // namespace onepass::cpu
