// Lends ggml's threads to one call.
#pragma once

#include <atomic>
#include <thread>

#include "onepass/attention.hpp"

namespace onepass::ggml {

/// ggml enters an op on all of its threads at once. The first makes the call with `pool()` and then
/// dismisses the others, which meanwhile follow. They spin as they do in ggml's own barriers.
class Crew {
 public:
  [[nodiscard]] ThreadPool pool() { return {.run = run, .context = this}; }

  void follow(int thread) {
    for (int round = 1;; ++round) {
      wait_until(rounds_, round);
      if (task_ == nullptr) return;
      task_(argument_, thread);
      finished_.fetch_add(1, std::memory_order_release);
    }
  }

  void dismiss() { start_round(nullptr, nullptr); }

 private:
  static void run(void* context, int count, ThreadPool::Task* task, const void* argument) {
    Crew& crew = *static_cast<Crew*>(context);
    crew.start_round(task, argument);
    task(argument, 0);
    wait_until(crew.finished_, count - 1);
  }

  static void wait_until(const std::atomic<int>& counter, int count) {
    while (counter.load(std::memory_order_acquire) < count) std::this_thread::yield();
  }

  void start_round(ThreadPool::Task* task, const void* argument) {
    task_ = task;
    argument_ = argument;
    finished_.store(0, std::memory_order_relaxed);
    rounds_.fetch_add(1, std::memory_order_release);
  }

  ThreadPool::Task* task_ = nullptr;
  const void* argument_ = nullptr;
  std::atomic<int> rounds_ = 0;
  std::atomic<int> finished_ = 0;
};

}  // namespace onepass::ggml
