#include "vulkan/gpu.hpp"

#include <tuple>
#include <vector>

#include "core/cache_folder.hpp"
#include "core/errors.hpp"
#include "vulkan/params.hpp"

namespace onepass::vulkan {

Gpu::Gpu(const PhysicalDevice& physical, VkDevice device, VkPipelineCreateFlags flags)
    : physical_(physical), device_(physical.instance, device), flags_(flags) {
  const VkPushConstantRange range{.stageFlags = VK_SHADER_STAGE_COMPUTE_BIT,
                                  .size = sizeof(Params)};
  const VkPipelineLayoutCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                        .pushConstantRangeCount = 1,
                                        .pPushConstantRanges = &range};
  check(device_.vkCreatePipelineLayout(device, &info, nullptr, &layout_.handle),
        "making a pipeline layout");
}

VkPipeline Gpu::pipeline_for(Shader shader, std::string_view constants) {
  std::string key(constants);
  key += static_cast<char>(shader);
  return pipelines_.get(key, [&] { return load(shader, constants); })->handle;
}

/// Each pipeline has a cache and a file of its own, so processes never overwrite each other's.
std::shared_ptr<Gpu::Pipeline> Gpu::load(Shader shader, std::string_view constants) const {
  const auto code = std::as_bytes(spirv_of(shader));
  const std::string key =
      concat(physical_.name, physical_.driver,
             checksum({reinterpret_cast<const char*>(code.data()), code.size()}), constants);
  const CacheFolder folder = CacheFolder::from_environment();
  const std::string stored = folder.find(key).value_or("");

  const VkPipelineCacheCreateInfo info{.sType = VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO,
                                       .initialDataSize = stored.size(),
                                       .pInitialData = stored.data()};
  Owned<VkPipelineCache, &DeviceFunctions::vkDestroyPipelineCache> cache(device_);
  check(device_.vkCreatePipelineCache(device_.handle, &info, nullptr, &cache.handle),
        "making a pipeline cache");
  std::shared_ptr<Pipeline> pipeline = compile(shader, constants, cache.handle);
  if (!stored.empty()) return pipeline;

  std::size_t bytes = 0;
  check(device_.vkGetPipelineCacheData(device_.handle, cache.handle, &bytes, nullptr),
        "sizing a pipeline cache");
  std::string compiled(bytes, '\0');
  check(device_.vkGetPipelineCacheData(device_.handle, cache.handle, &bytes, compiled.data()),
        "reading a pipeline cache");
  std::ignore = folder.store(key, compiled);  // The cache is optional.
  return pipeline;
}

std::shared_ptr<Gpu::Pipeline> Gpu::compile(Shader shader, std::string_view constants,
                                            VkPipelineCache cache) const {
  const std::span code = spirv_of(shader);
  const VkShaderModuleCreateInfo source{.sType = VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO,
                                        .codeSize = code.size_bytes(),
                                        .pCode = code.data()};
  Owned<VkShaderModule, &DeviceFunctions::vkDestroyShaderModule> module(device_);
  check(device_.vkCreateShaderModule(device_.handle, &source, nullptr, &module.handle),
        "loading a shader");

  std::vector<VkSpecializationMapEntry> entries(constants.size() / 4);
  for (std::uint32_t id = 0; id < entries.size(); ++id) entries[id] = {id, 4 * id, 4};
  const VkSpecializationInfo specialization{
      .mapEntryCount = static_cast<std::uint32_t>(entries.size()),
      .pMapEntries = entries.data(),
      .dataSize = constants.size(),
      .pData = constants.data()};
  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo subgroup{
      .sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO,
      .requiredSubgroupSize = static_cast<std::uint32_t>(capabilities().subgroup_size)};
  const VkComputePipelineCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
      .flags = flags_,
      .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                .pNext = physical_.chooses_subgroup_size ? &subgroup : nullptr,
                .flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT,
                .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                .module = module.handle,
                .pName = "main",
                .pSpecializationInfo = &specialization},
      .layout = layout()};
  auto pipeline = std::make_shared<Pipeline>(device_);
  check(
      device_.vkCreateComputePipelines(device_.handle, cache, 1, &info, nullptr, &pipeline->handle),
      "compiling a shader");
  return pipeline;
}

}  // namespace onepass::vulkan
