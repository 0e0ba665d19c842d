// Attention on a Vulkan device that the caller made.
//
// A tensor's `data` is then a `VkDeviceAddress`: `vkGetBufferDeviceAddress` of its buffer, plus its
// offset. So is the workspace's, and `Execution::stream` is a `VkCommandBuffer` that is recording.
#pragma once

#include "onepass/tensor.hpp"

namespace onepass::vulkan {

/// The instance is for Vulkan 1.2 or later. The device has these features enabled:
/// `bufferDeviceAddress`, `shaderInt64`, `storageBuffer16BitAccess`, `storageBuffer8BitAccess`,
/// `subgroupSizeControl` and `computeFullSubgroups`.
struct CallersDevice {
  void* instance = nullptr;         ///< `VkInstance`
  void* physical_device = nullptr;  ///< `VkPhysicalDevice`
  void* device = nullptr;           ///< `VkDevice`
  /// It also has `cooperativeMatrix`, `vulkanMemoryModel`, `shaderFloat16` and `shaderInt16`.
  bool cooperative_matrix = false;
  /// It also has `shaderBFloat16Type` and `shaderBFloat16CooperativeMatrix`.
  bool bfloat16 = false;
};

/// Returns what `Tensor::device` calls it. Throws `kUnsupported`, with the reason, if it cannot run
/// attention. No queue is used and no memory is allocated on it, ever.
Device attach(const CallersDevice& device);

/// Destroys our pipelines. Call it when all recorded work has run, and before `vkDestroyDevice`.
void detach(Device device);

}  // namespace onepass::vulkan
