// Views of the caller's memory.
#pragma once

#include <array>
#include <cstdint>

#include "onepass/dtype.hpp"

namespace onepass {

enum class DeviceKind : int { kCpu, kCuda, kVulkan };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A view of the caller's memory. Strides count elements, and may have any value.
struct Tensor {
  static constexpr int kMaxRank = 4;
  using Extents = std::array<std::int64_t, kMaxRank>;

  void* data = nullptr;  ///< On Vulkan, a `VkDeviceAddress`.
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  Extents shape{};
  Extents strides{};
};

}  // namespace onepass
