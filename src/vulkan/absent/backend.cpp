// What stands in for the Vulkan back end in a build that could not compile its shaders.
#include "vulkan/backend.hpp"

#include "core/absent_backend.hpp"
#include "onepass/vulkan.hpp"

namespace onepass::vulkan {
namespace {

constexpr const char* kReason =
    "this build of onepass has no Vulkan back end, because Vulkan's headers or a glslc of 2025 or "
    "later were not found; install the Vulkan SDK, or conda-forge's shaderc and libvulkan-headers, "
    "set VULKAN_SDK to its folder, and build again";

}  // namespace

const Backend& backend() {
  static const Backend* const kBackend = new AbsentBackend("vulkan", kReason);
  return *kBackend;
}

Device attach(const CallersDevice& /*device*/) { fail(ErrorCode::kUnavailable, kReason); }

void detach(Device /*device*/) { fail(ErrorCode::kUnavailable, kReason); }

}  // namespace onepass::vulkan
