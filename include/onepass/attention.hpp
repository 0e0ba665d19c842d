// Exact attention. These functions are safe to call from many threads, and throw `Error`.
#pragma once

#include <cstddef>
#include <span>

#include "onepass/error.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// Gives a call its workspace, which saves asking `workspace_bytes` and so validating twice.
struct Allocator {
  /// Returns `bytes` bytes on the tensors' device, which must last until the stream has run the
  /// call. It is called at most once, on the calling thread, before anything is written. It may
  /// throw.
  std::byte* (*allocate)(void* context, std::size_t bytes) = nullptr;
  void* context = nullptr;
};

/// The caller's own CPU threads, in the place of OpenMP's.
struct ThreadPool {
  using Task = void(const void* argument, int index);

  /// Calls `task(argument, index)` once for each index below `count`, in any order and on any
  /// threads, and returns when all have returned. Tasks do not throw.
  void (*run)(void* context, int count, Task* task, const void* argument) = nullptr;
  void* context = nullptr;
};

/// Lets a long call on Vulkan be cut into submissions that are too short for a driver's watchdog.
struct Submitter {
  /// Ends and submits the command buffer, and returns one that is recording, for the same queue.
  void* (*submit)(void* context) = nullptr;
  void* context = nullptr;
};

/// The caller's resources that a call runs on.
struct Execution {
  /// CUDA: a `cudaStream_t` of the tensors' device. Vulkan: a `VkCommandBuffer`.
  void* stream = nullptr;
  std::span<std::byte> workspace;  ///< `workspace_bytes(problem)` bytes on the tensors' device.
  int threads = 0;                 ///< CPU: how many threads to use. 0: OpenMP's setting.
  Allocator allocator;  ///< Asked only if the call needs a workspace and `workspace` is empty.
  /// CUDA: multiprocessors that the attention kernels leave free, for another stream's transfers.
  int sm_margin = 0;
  ThreadPool pool;  ///< CPU: it is asked to run `threads` tasks at a time.
  Submitter submitter;
};

/// The scratch memory that `attention` needs on a GPU: for the partial results of split keys, and
/// for tensors that must be copied to a layout that the copy engine can read. It is linear in the
/// tokens, but for a mask's tiles if `Mask::tiles` does not bring them.
std::size_t workspace_bytes(const Problem& problem);

/// Fills `problem.out` and `problem.lse` on the device that holds the tensors. On CUDA it queues
/// the work on the stream, never waits for the GPU, and can be captured in a graph.
void attention(const Problem& problem, const Execution& execution = {});

/// Runs a problem in host memory on one of the Vulkan devices that `backends` lists. It copies the
/// inputs there and the results back, and waits.
void attention_on(Device device, const Problem& problem);

}  // namespace onepass
