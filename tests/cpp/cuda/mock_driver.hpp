// A driver that runs nothing. It keeps the real one's rules about contexts and captures, and
// records what it is asked, so that the runtime's logic is tested on machines with no GPU.
#pragma once

#include <cuda.h>

#include <atomic>
#include <vector>

struct CUstream_st {
  unsigned long long id = 0;
  unsigned flags = CU_STREAM_NON_BLOCKING;
  CUgraph capturing = nullptr;
  cuuint64_t capture_id = 0;
};

struct CUuserObject_st {
  void* pointer;
  CUhostFn destroy;
};

struct CUgraph_st {
  /// What the driver does once the graph and its executables are destroyed.
  void destroy() {
    for (const CUuserObject_st& object : objects) object.destroy(object.pointer);
    objects.clear();
  }

  std::vector<CUuserObject_st> objects;
};

struct CUfunc_st {
  int max_dynamic_shared_bytes = 48 * 1024;
};

namespace mock {

constexpr int kGpus = 64;
constexpr int kTuringGpu = 0;
constexpr int kAmpereGpu = kGpus - 8;  ///< The others are Hoppers.
constexpr int kSharedBytes = 227 * 1024;
constexpr int kStaticSharedBytes = 1024;

struct Settings {
  int version = 13000;
  CUresult init_result = CUDA_SUCCESS;
  bool global_capture = false;  ///< Some thread is capturing a graph in global mode.
  bool last_launch_started_early = false;
  unsigned last_launch_blocks = 0;
};

Settings& settings();
std::atomic<int>& modules_loaded();

/// Of the calling thread.
std::vector<CUcontext>& context_stack();
CUstreamCaptureMode& capture_mode();

}  // namespace mock
