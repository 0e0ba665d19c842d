// The CUDA driver, opened at run time so that one binary also runs on machines without it.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include <optional>

#include "cuda/version.hpp"

namespace onepass::cuda {

// Each function with the CUDA version of its signature. NVIDIA changes signatures and keeps the
// names, so asking for an exact version is what lets any headers work with any 12.x or 13.x driver.
#define ONEPASS_DRIVER_FUNCTIONS(X)           \
  X(cuCtxGetCurrent, 4000)                    \
  X(cuCtxPopCurrent, 4000)                    \
  X(cuCtxPushCurrent, 4000)                   \
  X(cuDeviceGet, 2000)                        \
  X(cuDeviceGetAttribute, 2000)               \
  X(cuDeviceGetCount, 2000)                   \
  X(cuDeviceGetName, 2000)                    \
  X(cuDevicePrimaryCtxRetain, 7000)           \
  X(cuFuncGetAttribute, 2020)                 \
  X(cuFuncSetAttribute, 9000)                 \
  X(cuGetErrorName, 6000)                     \
  X(cuGetErrorString, 6000)                   \
  X(cuGraphRetainUserObject, 11030)           \
  X(cuInit, 2000)                             \
  X(cuLaunchKernelEx, 11060)                  \
  X(cuMemAlloc, 3020)                         \
  X(cuMemFree, 3020)                          \
  X(cuMemcpy, 4000)                           \
  X(cuMemsetD8Async, 3020)                    \
  X(cuModuleGetFunction, 2000)                \
  X(cuModuleLoadData, 2000)                   \
  X(cuStreamCreate, 2000)                     \
  X(cuStreamGetCaptureInfo, 11030)            \
  X(cuStreamGetId, 12000)                     \
  X(cuStreamSynchronize, 2000)                \
  X(cuTensorMapEncodeTiled, 12000)            \
  X(cuThreadExchangeStreamCaptureMode, 10010) \
  X(cuUserObjectCreate, 11030)

/// A null stream means the legacy default stream to all of these functions.
struct Driver {
#define ONEPASS_DECLARE(name, version) PFN_##name##_v##version name = nullptr;
  ONEPASS_DRIVER_FUNCTIONS(ONEPASS_DECLARE)
#undef ONEPASS_DECLARE
};

/// The initialised driver. Throws `kUnavailable`, saying what to install, if there is none.
const Driver& driver();

/// The newest CUDA that the driver supports, or nothing if there is no driver. This does not
/// initialise the driver, so the process may still fork.
std::optional<CudaVersion> driver_version();

/// A driver loads the cubins of compilers up to its own major version. True if there is no driver,
/// as when a cache is filled for another machine.
bool driver_loads_cubins_of(int compiler_major);

[[noreturn, gnu::cold]] void fail_in_driver(CUresult result, const char* what);

/// Throws `kInternal` unless the driver succeeded at `what`, such as "launching a kernel".
inline void check(CUresult result, const char* what) {
  if (result != CUDA_SUCCESS) fail_in_driver(result, what);
}

/// While any graph is being captured in global mode, the driver refuses calls that the graph would
/// not replay, such as allocations, and spoils the capture. This lifts the ban for this thread.
class OutsideCapture {
 public:
  OutsideCapture() {
    check(api_->cuThreadExchangeStreamCaptureMode(&mode_), "relaxing the capture mode");
  }
  ~OutsideCapture() { api_->cuThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCapture(const OutsideCapture&) = delete;
  OutsideCapture& operator=(const OutsideCapture&) = delete;

 private:
  const Driver* api_ = &driver();
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

struct Capture {
  CUgraph graph = nullptr;  ///< Null if the stream is not being captured.
  cuuint64_t id = 0;        ///< Unique in the process, while several captures may fill one graph.
};

Capture capture_of(CUstream stream);

}  // namespace onepass::cuda
