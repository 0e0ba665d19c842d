// A logical device, ours or the caller's, and our pipelines on it.
#pragma once

#include <memory>
#include <string>
#include <string_view>

#include "core/memo.hpp"
#include "vulkan/physical_device.hpp"
#include "vulkan/shaders.hpp"

namespace onepass::vulkan {

/// It does not own the device. It is safe to use from many threads.
class Gpu {
 public:
  /// Every pipeline is made with `flags`.
  Gpu(const PhysicalDevice& physical, VkDevice device, VkPipelineCreateFlags flags = 0);

  /// From this process, from the cache folder, or else from the driver's compiler. `constants` is a
  /// struct of 32-bit specialization constants, numbered from 0.
  template <typename Constants>
  VkPipeline pipeline(Shader shader, const Constants& constants) {
    return pipeline_for(shader, {reinterpret_cast<const char*>(&constants), sizeof constants});
  }

  [[nodiscard]] const PhysicalDevice& physical() const { return physical_; }
  [[nodiscard]] const Capabilities& capabilities() const { return physical_.capabilities; }
  [[nodiscard]] const DeviceFunctions& device() const { return device_; }
  [[nodiscard]] VkPipelineLayout layout() const { return layout_.handle; }

 private:
  using Pipeline = Owned<VkPipeline, &DeviceFunctions::vkDestroyPipeline>;

  VkPipeline pipeline_for(Shader shader, std::string_view constants);
  [[nodiscard]] std::shared_ptr<Pipeline> load(Shader shader, std::string_view constants) const;
  [[nodiscard]] std::shared_ptr<Pipeline> compile(Shader shader, std::string_view constants,
                                                  VkPipelineCache cache) const;

  PhysicalDevice physical_;
  DeviceFunctions device_;
  VkPipelineCreateFlags flags_;
  Owned<VkPipelineLayout, &DeviceFunctions::vkDestroyPipelineLayout> layout_{device_};
  Memo<std::string, std::shared_ptr<Pipeline>> pipelines_;
};

}  // namespace onepass::vulkan
