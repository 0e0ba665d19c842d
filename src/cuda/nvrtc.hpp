// Finding NVRTC, NVIDIA's run-time compiler. It is opened only when a kernel must be compiled.
#pragma once

#include <nvrtc.h>

#include <filesystem>
#include <type_traits>

#include "cuda/version.hpp"

namespace onepass::cuda {

// These have the same signatures in NVRTC 12 and 13.
#define ONEPASS_NVRTC_FUNCTIONS(X) \
  X(nvrtcCompileProgram)           \
  X(nvrtcCreateProgram)            \
  X(nvrtcDestroyProgram)           \
  X(nvrtcGetCUBIN)                 \
  X(nvrtcGetCUBINSize)             \
  X(nvrtcGetErrorString)           \
  X(nvrtcGetProgramLog)            \
  X(nvrtcGetProgramLogSize)        \
  X(nvrtcVersion)

struct Nvrtc {
  std::filesystem::path path;
  CudaVersion version;

#define ONEPASS_DECLARE(name) std::add_pointer_t<decltype(::name)> name{};  // NOLINT(*-parentheses)
  ONEPASS_NVRTC_FUNCTIONS(ONEPASS_DECLARE)
#undef ONEPASS_DECLARE
};

/// An NVRTC whose cubins the driver loads. Throws `kUnavailable`, saying what to install, if there
/// is none.
const Nvrtc& nvrtc();

}  // namespace onepass::cuda
