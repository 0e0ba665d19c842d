// The one place that knows every back end.
#pragma once

#include "core/backend.hpp"
#include "cpu/backend.hpp"
#include "cuda/backend.hpp"
#include "vulkan/backend.hpp"

namespace onepass {

inline const Backend& backend_of(DeviceKind kind) {
  if (kind == DeviceKind::kVulkan) return vulkan::backend();
  return kind == DeviceKind::kCuda ? cuda::backend() : cpu::backend();
}

}  // namespace onepass
