// One GPU: its context, the kernels loaded on it, and launches. Safe from many threads, and while
// any thread captures a graph.
#pragma once

#include <array>
#include <mutex>
#include <string>
#include <utility>

#include "core/memo.hpp"
#include "cuda/counters.hpp"
#include "cuda/driver.hpp"
#include "cuda/kernel_source.hpp"
#include "cuda/kernels/architectures.cuh"
#include "onepass/system.hpp"

namespace onepass::cuda {

/// False if `ONEPASS_NO_COMPILE` makes a kernel that is not in the disk cache an error.
bool may_compile();

int gpu_count();

/// Creates no context, so it takes none of the GPU's memory.
DeviceInfo describe_gpu(int index);

struct Launch {
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  CUstream stream = nullptr;
  bool leaves_margin = false;  ///< The multiprocessors that it does not use must stay free.
};

/// `kernel`, `counters` and `launch` need a `Scope`.
class Gpu {
 public:
  /// Makes a GPU's primary context current, and restores the caller's at the end.
  class Scope {
   public:
    explicit Scope(const Gpu& gpu);
    ~Scope();
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    const Driver* api_ = &driver();
    bool pushed_ = false;
  };

  /// Throws `kUnsupported` for a GPU that has no kernels. The result is never destroyed, because
  /// the driver may shut down before static destructors run.
  static Gpu& at(int index);

  /// Whose kernels it runs.
  [[nodiscard]] const Architecture& architecture() const { return architecture_; }
  [[nodiscard]] int multiprocessors() const { return multiprocessors_; }
  /// How many a call may use. Throws if `sm_margin` leaves none.
  [[nodiscard]] int multiprocessors_less(int sm_margin) const;

  /// The kernel that `key` and `variant` stand for, allowed all of the device's shared memory.
  /// `make_source()` gives its `KernelSource`, and is called only if the kernel is not loaded yet.
  template <typename MakeSource>
  CUfunction kernel(const KernelKey& key, MakeSource make_source, std::string variant = {}) {
    return kernels_.get({key, std::move(variant)}, [&] { return load(make_source()); });
  }

  /// `kCounterWords` device words for the next launch on `stream`. They are zero, and the kernel
  /// must leave them so.
  unsigned* counters(CUstream stream) { return counters_.for_launch_on(stream); }

  /// `params` points to the kernel's one parameter. The kernel may start before the one ahead of it
  /// in the stream has ended, so it must execute `griddepcontrol.wait` before it touches memory.
  void launch(CUfunction function, const Launch& launch, const void* params) const;

  /// While this is held, no other thread launches on `stream`.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> hold(CUstream stream) const;

 private:
  struct StreamState {
    std::recursive_mutex lock;
    bool left_margin = false;  ///< Of its latest launch.
  };

  explicit Gpu(int index);

  [[nodiscard]] StreamState& state_of(CUstream stream) const;
  [[nodiscard]] CUfunction load(KernelSource source) const;

  CUcontext context_ = nullptr;
  Architecture own_architecture_;
  Architecture architecture_;
  int multiprocessors_ = 0;
  int max_shared_bytes_ = 0;
  bool graphs_allow_early_start_ = false;
  Memo<std::pair<KernelKey, std::string>, CUfunction> kernels_;
  mutable std::array<StreamState, 251> streams_;  ///< By the stream's address.
  Counters counters_;
};

}  // namespace onepass::cuda
