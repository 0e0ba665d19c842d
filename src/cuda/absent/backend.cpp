// What stands in for the CUDA back end in a build that found no CUDA headers.
#include "cuda/backend.hpp"

#include "core/absent_backend.hpp"

namespace onepass {
namespace {

constexpr const char* kReason =
    "this build of onepass has no CUDA back end, which needs Linux, cuda.h and nvrtc.h; there, "
    "install a CUDA 12 or 13 toolkit, set CUDA_HOME to it, and build again";

}  // namespace

const Backend& cuda::backend() {
  static const Backend* const kBackend = new AbsentBackend("cuda", kReason);
  return *kBackend;
}

void add_library_folder(const std::string&) {}

void warm(const std::string&, std::span<const LayerKind>,
          const std::function<void(const WarmedKernel&)>&) {
  fail(ErrorCode::kUnavailable, kReason);
}

}  // namespace onepass
