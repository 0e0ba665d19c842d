#include "cuda/driver.hpp"

#include <string>

#include "core/errors.hpp"
#include "core/os.hpp"

namespace onepass::cuda {
namespace {

constexpr const char* kLibraryName = "libcuda.so.1";
constexpr const char* kRemedy =
    "install NVIDIA's driver, release 525 or later, and give a container access to the GPU "
    "(docker run --gpus all)";

std::string describe(const Driver& api, CUresult result) {
  const char* name = nullptr;
  const char* meaning = nullptr;
  api.cuGetErrorName(result, &name);
  api.cuGetErrorString(result, &meaning);
  if (name == nullptr || meaning == nullptr) return concat("error ", static_cast<int>(result));
  return concat(meaning, " (", name, ")");
}

template <typename FunctionPointer>
void resolve(const os::Library& library, const char* name, int version, FunctionPointer& function) {
  const auto look_up = library.function<PFN_cuGetProcAddress_v12000>("cuGetProcAddress_v2");
  void* address = nullptr;
  if (look_up != nullptr) {
    look_up(name, &address, version, CU_GET_PROC_ADDRESS_LEGACY_STREAM, nullptr);
  }
  if (address == nullptr) {
    fail(ErrorCode::kUnavailable, "the CUDA driver at ", library.path().string(),
         " is a stub or older than CUDA 12, as it lacks ", name, "; ", kRemedy);
  }
  function = reinterpret_cast<FunctionPointer>(address);
}

Driver open_driver() {
  std::string why;
  const auto library = os::Library::open(kLibraryName, &why);
  if (!library) {
    fail(ErrorCode::kUnavailable, "no CUDA driver was found (", why, "); ", kRemedy);
  }

  Driver api;
#define ONEPASS_RESOLVE(name, version) resolve(*library, #name, version, api.name);
  ONEPASS_DRIVER_FUNCTIONS(ONEPASS_RESOLVE)
#undef ONEPASS_RESOLVE

  if (const CUresult result = api.cuInit(0); result != CUDA_SUCCESS) {
    fail(ErrorCode::kUnavailable, "the CUDA driver did not start: ", describe(api, result));
  }
  return api;
}

}  // namespace

const Driver& driver() {
  static const Driver kDriver = open_driver();
  return kDriver;
}

std::optional<CudaVersion> driver_version() {
  const auto library = os::Library::open(kLibraryName);
  if (!library) return std::nullopt;
  const auto get_version = library->function<PFN_cuDriverGetVersion_v2020>("cuDriverGetVersion");
  int version = 0;
  if (get_version == nullptr || get_version(&version) != CUDA_SUCCESS) return std::nullopt;
  return CudaVersion{.major = version / 1000, .minor = version % 1000 / 10};
}

bool driver_loads_cubins_of(int compiler_major) {
  const auto version = driver_version();
  return !version || compiler_major <= version->major;
}

void fail_in_driver(CUresult result, const char* what) {
  fail(ErrorCode::kInternal, "CUDA failed while ", what, ": ", describe(driver(), result));
}

Capture capture_of(CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  Capture capture;
  check(driver().cuStreamGetCaptureInfo(stream, &status, &capture.id, &capture.graph, nullptr,
                                        nullptr),
        "asking whether the stream is being captured");
  if (status == CU_STREAM_CAPTURE_STATUS_INVALIDATED) {
    fail_in_driver(CUDA_ERROR_STREAM_CAPTURE_INVALIDATED, "capturing a launch");
  }
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? capture : Capture{};
}

}  // namespace onepass::cuda
