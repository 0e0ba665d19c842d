// What a driver says of a GPU, and a logical device with the features that the shaders use.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "vulkan/capabilities.hpp"
#include "vulkan/loader.hpp"

namespace onepass::vulkan {

struct PhysicalDevice {
  PhysicalDevice(const Instance& instance, VkPhysicalDevice physical_device);

  /// Those of our own instance: discrete GPUs first, and software ones last.
  static const std::vector<PhysicalDevice>& all();

  /// It has one queue, of `queue_family`. `more_features` is a `pNext` chain.
  [[nodiscard]] VkDevice create_device(std::vector<const char*> extensions = {},
                                       void* more_features = nullptr) const;

  Instance instance;
  VkPhysicalDevice handle;
  std::string name;
  std::string driver;       ///< Its name, version and cache id.
  std::string unavailable;  ///< Why attention cannot run on it. Empty if it can.
  VkPhysicalDeviceType type{};
  Capabilities capabilities;
  /// Pipelines may ask for `capabilities.subgroup_size`. If not, it is the only one.
  bool chooses_subgroup_size = false;
  std::uint32_t queue_family = 0;
  VkDeviceSize max_allocation_bytes = 0;
};

}  // namespace onepass::vulkan
