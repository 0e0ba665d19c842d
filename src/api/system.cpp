#include "onepass/system.hpp"

#include "api/dispatch.hpp"

namespace onepass {

const char* version() { return ONEPASS_VERSION; }

std::vector<BackendInfo> backends() {
  return {backend_of(DeviceKind::kCpu).info(), backend_of(DeviceKind::kCuda).info(),
          backend_of(DeviceKind::kVulkan).info()};
}

}  // namespace onepass
