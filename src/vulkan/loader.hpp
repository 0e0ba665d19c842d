// Vulkan's functions. The loader is opened at run time, so a machine without one can still import.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <cstdint>
#include <vector>

namespace onepass::vulkan {

// clang-format off
#define ONEPASS_INSTANCE_FUNCTIONS(each)                    \
  each(vkCreateDevice)                                      \
  each(vkEnumerateDeviceExtensionProperties)                \
  each(vkEnumeratePhysicalDevices)                          \
  each(vkGetDeviceProcAddr)                                 \
  each(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)   \
  each(vkGetPhysicalDeviceFeatures2)                        \
  each(vkGetPhysicalDeviceMemoryProperties)                 \
  each(vkGetPhysicalDeviceProperties)                       \
  each(vkGetPhysicalDeviceProperties2)                      \
  each(vkGetPhysicalDeviceQueueFamilyProperties)

#define ONEPASS_DEVICE_FUNCTIONS(each)                                                           \
  each(vkAllocateCommandBuffers) each(vkAllocateMemory) each(vkBeginCommandBuffer)               \
  each(vkBindBufferMemory) each(vkCmdBindPipeline) each(vkCmdCopyBuffer) each(vkCmdDispatch)     \
  each(vkCmdPipelineBarrier) each(vkCmdPushConstants) each(vkCreateBuffer)                       \
  each(vkCreateCommandPool) each(vkCreateComputePipelines) each(vkCreatePipelineCache)           \
  each(vkCreatePipelineLayout) each(vkCreateShaderModule) each(vkDestroyBuffer)                  \
  each(vkDestroyCommandPool) each(vkDestroyDevice) each(vkDestroyPipeline)                       \
  each(vkDestroyPipelineCache) each(vkDestroyPipelineLayout) each(vkDestroyShaderModule)         \
  each(vkEndCommandBuffer) each(vkFreeMemory) each(vkGetBufferDeviceAddress)                     \
  each(vkGetBufferMemoryRequirements) each(vkGetDeviceQueue) each(vkGetPipelineCacheData)        \
  each(vkMapMemory) each(vkQueueSubmit) each(vkQueueWaitIdle) each(vkResetCommandPool)

// clang-format on

#define ONEPASS_DECLARE(name) PFN_##name name = nullptr;

struct Instance {
  explicit Instance(VkInstance instance);

  /// Ours. It is made once, and lasts until the process ends.
  static const Instance& own();

  VkInstance handle;
  ONEPASS_INSTANCE_FUNCTIONS(ONEPASS_DECLARE)
};

/// It does not own the device.
struct DeviceFunctions {
  DeviceFunctions(const Instance& instance, VkDevice device);

  VkDevice handle;
  ONEPASS_DEVICE_FUNCTIONS(ONEPASS_DECLARE)
};

#undef ONEPASS_DECLARE

/// Throws unless `result` is a success. `doing` is such as "making a buffer".
void check(VkResult result, const char* doing);

/// What a Vulkan function lists, when it is called once for the count and once for the items.
template <typename Item, typename List>
std::vector<Item> listed(const List& list, const Item& blank = {}) {
  std::uint32_t count = 0;
  list(&count, static_cast<Item*>(nullptr));
  std::vector<Item> items(count, blank);
  list(&count, items.data());
  items.resize(count);
  return items;
}

/// Puts `link` in the `pNext` chain of `head`.
template <typename Head, typename Link>
void chain(Head& head, Link& link) {
  link.pNext = const_cast<void*>(static_cast<const void*>(head.pNext));
  head.pNext = &link;
}

/// A handle that is destroyed with this object, by the function `kDestroy` of its device.
template <typename Handle, auto kDestroy>
class Owned {
 public:
  explicit Owned(const DeviceFunctions& device) : device_(device) {}
  Owned(const Owned&) = delete;
  Owned& operator=(const Owned&) = delete;
  ~Owned() { (device_.*kDestroy)(device_.handle, handle, nullptr); }

  Handle handle = VK_NULL_HANDLE;

 private:
  const DeviceFunctions& device_;
};

}  // namespace onepass::vulkan
