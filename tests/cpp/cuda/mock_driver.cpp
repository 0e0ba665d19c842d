#include "mock_driver.hpp"

#include <cudaTypedefs.h>

#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <string>
#include <string_view>
#include <utility>

struct CUctx_st {};

namespace mock {

Settings& settings() {
  static Settings settings;
  return settings;
}

std::atomic<int>& modules_loaded() {
  static std::atomic<int> count;
  return count;
}

std::vector<CUcontext>& context_stack() {
  thread_local std::vector<CUcontext> stack;
  return stack;
}

CUstreamCaptureMode& capture_mode() {
  thread_local CUstreamCaptureMode mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
  return mode;
}

namespace {

/// A new object that lives until the process ends.
template <typename Object>
Object* keep(Object object) {
  static std::mutex mutex;
  static std::list<Object> objects;
  const std::scoped_lock lock(mutex);
  return &objects.emplace_back(std::move(object));
}

template <typename Value, typename Given>
CUresult answer(Value* out, Given value) {
  *out = value;
  return CUDA_SUCCESS;
}

/// For a call that needs a context and that no graph would replay.
template <typename Value, typename Given>
CUresult answer_outside_capture(Value* out, Given value) {
  if (context_stack().empty()) return CUDA_ERROR_INVALID_CONTEXT;
  if (settings().global_capture && capture_mode() != CU_STREAM_CAPTURE_MODE_RELAXED) {
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  }
  return answer(out, value);
}

CUresult require_private_stream(CUstream stream) {
  const bool is_private =
      stream != nullptr && stream->flags == CU_STREAM_NON_BLOCKING && stream->capturing == nullptr;
  return is_private ? CUDA_SUCCESS : CUDA_ERROR_STREAM_CAPTURE_IMPLICIT;
}

int attribute_of(CUdevice device, CUdevice_attribute attribute) {
  int capability = 90;
  if (device == kTuringGpu) capability = 75;
  if (device == kAmpereGpu) capability = 86;
  const std::map<CUdevice_attribute, int> attributes{
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR, capability / 10},
      {CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR, capability % 10},
      {CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, 132},
      {CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN, kSharedBytes},
  };
  return attributes.at(attribute);
}

using Functions = std::map<std::pair<std::string, int>, void*>;

// The cast checks the lambda against the signature of that version.
#define MOCK(name, version, ...) \
  {{#name, version}, reinterpret_cast<void*>(static_cast<PFN_##name##_v##version>(__VA_ARGS__))}

Functions device_functions() {
  return {
      MOCK(cuInit, 2000, [](unsigned) { return settings().init_result; }),
      MOCK(cuGetErrorName, 6000, [](CUresult, auto name) { return answer(name, "MOCK_ERROR"); }),
      MOCK(cuGetErrorString, 6000,
           [](CUresult result, auto text) {
             return answer(text, keep("error " + std::to_string(result))->c_str());
           }),
      MOCK(cuDeviceGetCount, 2000, [](int* count) { return answer(count, kGpus); }),
      MOCK(cuDeviceGet, 2000, [](CUdevice* device, int index) { return answer(device, index); }),
      MOCK(cuDeviceGetName, 2000,
           [](char* name, int bytes, CUdevice) {
             std::string_view("Mock GPU").copy(name, static_cast<std::size_t>(bytes));
             return CUDA_SUCCESS;
           }),
      MOCK(cuDeviceGetAttribute, 2000,
           [](int* value, CUdevice_attribute attribute, CUdevice device) {
             return answer(value, attribute_of(device, attribute));
           }),
      MOCK(cuDevicePrimaryCtxRetain, 7000,
           [](CUcontext* context, CUdevice) { return answer(context, keep(CUctx_st{})); }),
      MOCK(cuCtxGetCurrent, 4000,
           [](CUcontext* context) {
             return answer(context, context_stack().empty() ? nullptr : context_stack().back());
           }),
      MOCK(cuCtxPushCurrent, 4000,
           [](CUcontext context) {
             context_stack().push_back(context);
             return CUDA_SUCCESS;
           }),
      MOCK(cuCtxPopCurrent, 4000,
           [](CUcontext*) {
             context_stack().pop_back();
             return CUDA_SUCCESS;
           }),
      MOCK(cuMemAlloc, 3020,
           [](CUdeviceptr* memory, std::size_t bytes) {
             const char* dirty = keep(std::string(bytes, '\xff'))->data();
             return answer_outside_capture(memory, reinterpret_cast<CUdeviceptr>(dirty));
           }),
      MOCK(cuMemsetD8Async, 3020,
           [](CUdeviceptr memory, unsigned char value, std::size_t bytes, CUstream stream) {
             std::memset(reinterpret_cast<void*>(memory), value, bytes);
             return require_private_stream(stream);
           }),
  };
}

Functions kernel_functions() {
  return {
      MOCK(cuModuleLoadData, 2000,
           [](CUmodule* module, const void* image) {
             if (std::memcmp(image, "\177ELF", 4) != 0) return CUDA_ERROR_INVALID_IMAGE;
             ++modules_loaded();
             return answer_outside_capture(module, nullptr);
           }),
      MOCK(cuModuleGetFunction, 2000,
           [](CUfunction* function, CUmodule, const char*) {
             return answer_outside_capture(function, keep(CUfunc_st{}));
           }),
      MOCK(cuFuncGetAttribute, 2020,
           [](int* value, auto, CUfunction) { return answer(value, kStaticSharedBytes); }),
      MOCK(cuFuncSetAttribute, 9000,
           [](CUfunction function, auto, int bytes) {
             return answer(&function->max_dynamic_shared_bytes, bytes);
           }),
      MOCK(cuTensorMapEncodeTiled, 12000, [](auto...) { return CUDA_SUCCESS; }),
      MOCK(cuLaunchKernelEx, 11060,
           [](const CUlaunchConfig* config, CUfunction, void**, void**) {
             if (config->gridDimX == 0) return CUDA_ERROR_INVALID_VALUE;
             settings().last_launch_blocks = config->gridDimX;
             return answer(&settings().last_launch_started_early, config->numAttrs == 1);
           }),
  };
}

Functions stream_functions() {
  return {
      MOCK(cuStreamCreate, 2000,
           [](CUstream* stream, unsigned flags) {
             return answer_outside_capture(stream, keep(CUstream_st{.flags = flags}));
           }),
      MOCK(cuStreamSynchronize, 2000, require_private_stream),
      MOCK(cuStreamGetId, 12000,
           [](CUstream stream, unsigned long long* id) {
             if (stream->capturing != nullptr) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
             return answer_outside_capture(id, stream->id);
           }),
      MOCK(cuStreamGetCaptureInfo, 11030,
           [](CUstream stream, CUstreamCaptureStatus* status, cuuint64_t* id, CUgraph* graph, auto,
              auto) {
             *id = stream->capture_id;
             *graph = stream->capturing;
             return answer(status, *graph != nullptr ? CU_STREAM_CAPTURE_STATUS_ACTIVE
                                                     : CU_STREAM_CAPTURE_STATUS_NONE);
           }),
      MOCK(cuThreadExchangeStreamCaptureMode, 10010,
           [](CUstreamCaptureMode* mode) {
             return answer(mode, std::exchange(capture_mode(), *mode));
           }),
      MOCK(cuUserObjectCreate, 11030,
           [](CUuserObject* object, void* pointer, CUhostFn destroy, unsigned, unsigned) {
             return answer(object, keep(CUuserObject_st{.pointer = pointer, .destroy = destroy}));
           }),
      MOCK(cuGraphRetainUserObject, 11030,
           [](CUgraph graph, CUuserObject object, unsigned, unsigned) {
             graph->objects.push_back(*object);
             return CUDA_SUCCESS;
           }),
  };
}

CUresult not_mocked() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace
}  // namespace mock

// The two functions that the runtime finds by their symbols. cuda.h fixes the parameters' names.
// NOLINTBEGIN(readability-identifier-naming)
CUresult cuDriverGetVersion(int* driverVersion) {
  return mock::answer(driverVersion, mock::settings().version);
}

CUresult cuGetProcAddress(const char* symbol, void** pfn, int cudaVersion, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
  if (cudaVersion > mock::settings().version) return mock::answer(pfn, nullptr);
  for (const mock::Functions& functions :
       {mock::device_functions(), mock::kernel_functions(), mock::stream_functions()}) {
    const auto found = functions.find({symbol, cudaVersion});
    if (found != functions.end()) return mock::answer(pfn, found->second);
  }
  return mock::answer(pfn, reinterpret_cast<void*>(mock::not_mocked));
}
// NOLINTEND(readability-identifier-naming)
