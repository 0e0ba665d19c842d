// Tilings for devices that no test can run on, and what AMD's compiler makes of them.
#include "vulkan/tiling.hpp"

#include <gmock/gmock.h>

#include <iostream>
#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "core/errors.hpp"
#include "vulkan/forward.hpp"

namespace onepass::vulkan {
namespace {

/// What the shaders assume of their constants.
bool is_sound(const Tiling& tiling, const Demand& demand, const Capabilities& device) {
  const int product_dims = tiling.key_panels.total();
  const int value_dims = tiling.value_panels.total();
  const int keys = tiling.workers.tile_keys();
  const bool fits = tiling.threads <= device.max_threads &&
                    tiling.threads % device.subgroup_size == 0 && (keys & (keys - 1)) == 0 &&
                    product_dims >= demand.product_dims && value_dims >= demand.value_dims &&
                    16 * (tiling.stage_words + tiling.resident_words) < device.shared_bytes;
  if (tiling.streams()) {
    return fits && tiling.threads <= kMergedParts * device.subgroup_size &&
           tiling.workers.rows <= tiling.workers.lanes;
  }
  return fits && 8 <= keys && keys <= 64 && product_dims % tiling.query_slab_dims == 0 &&
         value_dims % tiling.output_slab_dims == 0 && tiling.output_slab_dims % kChunk == 0;
}

void expect_every_head_fits(const Capabilities& device) {
  for (const DType dtype : {DType::kFloat32, DType::kFloat16, DType::kQ4_0}) {
    for (const int rows : {1, 4, 7, 12, 20, 40, 100, 4096}) {
      for (const auto& [product_dims, value_dims] : {std::pair{8, 1},
                                                     {40, 40},
                                                     {80, 80},
                                                     {128, 128},
                                                     {192, 128},
                                                     {256, 256},
                                                     {320, 256},
                                                     {576, 512},
                                                     {1024, 512}}) {
        const Demand demand{
            {.key_dtype = dtype, .value_dtype = dtype, .bias_dtype = kFloat16, .has_slopes = 1},
            product_dims,
            value_dims,
            rows};
        SCOPED_TRACE(concat(device.subgroup_size, " lanes, ", device.shared_bytes, " bytes, ",
                            name_of(dtype), ", ", rows, " rows of ", product_dims));
        EXPECT_NO_THROW(EXPECT_TRUE(is_sound(choose_tiling(demand, device), demand, device)));
      }
    }
  }
}

TEST(Tilings, FitEveryKindOfDevice) {
  using Offer = std::optional<MatrixShape>;
  for (const int subgroup_size : {4, 8, 16, 32, 64, 128}) {
    for (const int shared_bytes : {32 << 10, 48 << 10, 64 << 10}) {
      for (const Offer matrices : {Offer{}, Offer{{16, 16, 16}}, Offer{{8, 16, 16}},
                                   Offer{{16, 8, 16}}, Offer{{32, 32, 16}}}) {
        for (const int max_threads : {128, 1024}) {
          Capabilities device{subgroup_size, shared_bytes, max_threads, 16, matrices};
          expect_every_head_fits(device);
          device.holds_wide_outputs = true;
          expect_every_head_fits(device);
        }
      }
    }
  }
}

/// As llama.cpp calls it. The tensors are never read.
Problem layer(DType cache, std::int64_t queries, std::int64_t head_dim, std::int64_t value_dim) {
  std::uintptr_t address = 0;
  const auto tensor = [&](DType dtype, std::int64_t tokens, std::int64_t heads, std::int64_t size) {
    const std::int64_t dims = size / values_in(dtype);
    return Tensor{reinterpret_cast<void*>(address += 256),
                  dtype,
                  {DeviceKind::kVulkan, 0},
                  4,
                  {1, tokens, heads, dims},
                  {0, heads * dims, dims, 1}};
  };
  Problem problem{.q = tensor(DType::kFloat32, queries, 32, head_dim),
                  .k = tensor(cache, 4096, 8, head_dim),
                  .v = tensor(cache, 4096, 8, value_dim),
                  .out = tensor(DType::kFloat32, queries, 32, value_dim)};
  if (head_dim > kMaxHeadDim) {
    problem.qv = tensor(DType::kFloat32, queries, 32, value_dim);
    problem.q.shape[3] = problem.k.shape[3] = head_dim - value_dim;
  }
  problem.bias = tensor(DType::kFloat16, 1, queries, 4096);
  return problem;
}

void expect_no_spills(const PhysicalDevice& physical) {
  VkPhysicalDevicePipelineExecutablePropertiesFeaturesKHR feature{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PIPELINE_EXECUTABLE_PROPERTIES_FEATURES_KHR, nullptr,
      VK_TRUE};
  VkDevice device =
      physical.create_device({VK_KHR_PIPELINE_EXECUTABLE_PROPERTIES_EXTENSION_NAME}, &feature);
  const auto list_statistics = reinterpret_cast<PFN_vkGetPipelineExecutableStatisticsKHR>(
      physical.instance.vkGetDeviceProcAddr(device, "vkGetPipelineExecutableStatisticsKHR"));
  Gpu gpu(physical, device, VK_PIPELINE_CREATE_CAPTURE_STATISTICS_BIT_KHR);

  for (const auto& [cache, head_dim, value_dim] : {std::tuple{DType::kFloat16, 64, 64},
                                                   {DType::kFloat16, 128, 128},
                                                   {DType::kQ8_0, 128, 128},
                                                   {DType::kQ4_0, 128, 128},
                                                   {DType::kQ5_1, 128, 128},
                                                   {DType::kFloat16, 256, 256},
                                                   {DType::kQ8_0, 256, 256},
                                                   {DType::kFloat16, 576, 512}}) {
    for (const int queries : {1, 2, 16, 512}) {
      const Forward forward(validate(layer(cache, queries, head_dim, value_dim)),
                            physical.capabilities);
      const VkPipelineExecutableInfoKHR executable{VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_INFO_KHR,
                                                   nullptr, forward.pipelines(gpu).attend};
      std::map<std::string, std::uint64_t> counts;
      for (const auto& statistic : listed<VkPipelineExecutableStatisticKHR>(
               [&](auto* count, auto* items) {
                 list_statistics(device, &executable, count, items);
               },
               {VK_STRUCTURE_TYPE_PIPELINE_EXECUTABLE_STATISTIC_KHR})) {
        counts[statistic.name] = statistic.value.u64;
      }
      const std::string name =
          concat("wave", physical.capabilities.subgroup_size, ", ", name_of(cache), ", head ",
                 head_dim, ", ", queries, " queries");
      std::cout << name << ": " << counts.at("VGPRs") << " VGPRs, " << counts.at("LDS size")
                << " bytes of LDS\n";
      EXPECT_EQ(counts.at("Spilled VGPRs") + counts.at("Spilled SGPRs") + counts.at("Scratch size"),
                0)
          << name;
    }
  }
}

TEST(Radv, SpillsNothing) {
  PhysicalDevice physical = PhysicalDevice::all().at(0);
  ASSERT_THAT(physical.name, testing::HasSubstr("RADV"));
  ASSERT_EQ(physical.unavailable, "");
  ASSERT_EQ(physical.capabilities.float16_matrices.has_value(),
            physical.name.find("NAVI31") != std::string::npos);
  expect_no_spills(physical);
  if (physical.capabilities.float16_matrices) return;
  physical.capabilities.subgroup_size = 64;
  expect_no_spills(physical);
}

}  // namespace
}  // namespace onepass::vulkan
