// A device that the library makes for itself, with a queue and memory. Its calls wait for the GPU.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>

#include "core/backend.hpp"
#include "vulkan/gpu.hpp"

namespace onepass::vulkan {

/// It is safe to use from many threads, which take turns. It must outlive its memory.
class OwnDevice {
 public:
  /// It takes `device`, which is from `physical.create_device`.
  OwnDevice(const PhysicalDevice& physical, VkDevice device);

  [[nodiscard]] Gpu& gpu() { return gpu_; }

  /// Runs what `record` puts in the command buffer of its `Execution`, after all earlier work.
  void run(const std::function<void(const Execution&)>& record);

  /// The result is a device address.
  [[nodiscard]] std::shared_ptr<std::byte> allocate(std::size_t bytes);
  void copy(void* to, const void* from, std::size_t bytes, Direction direction);

 private:
  struct Handle : DeviceFunctions {
    using DeviceFunctions::DeviceFunctions;
    Handle(const Handle&) = delete;
    Handle& operator=(const Handle&) = delete;
    ~Handle() { vkDestroyDevice(handle, nullptr); }
  };

  struct Buffer {
    Buffer(const OwnDevice& owner, std::size_t bytes, VkMemoryPropertyFlags properties);

    Owned<VkDeviceMemory, &DeviceFunctions::vkFreeMemory> memory;
    Owned<VkBuffer, &DeviceFunctions::vkDestroyBuffer> buffer;
    std::size_t bytes;
  };

  void begin();
  void submit();

  Handle device_;
  Gpu gpu_;
  std::mutex mutex_;  ///< Guards all that follows.
  VkQueue queue_ = VK_NULL_HANDLE;
  Owned<VkCommandPool, &DeviceFunctions::vkDestroyCommandPool> pool_{device_};
  VkCommandBuffer commands_ = VK_NULL_HANDLE;
  Buffer staging_;
  void* staged_ = nullptr;
  std::map<std::uintptr_t, std::unique_ptr<Buffer>, std::greater<>> buffers_;  ///< By address.
};

}  // namespace onepass::vulkan
