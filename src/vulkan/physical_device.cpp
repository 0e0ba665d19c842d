#include "vulkan/physical_device.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <map>
#include <string_view>
#include <utility>

#include "core/cache_folder.hpp"
#include "core/errors.hpp"
#include "vulkan/params.hpp"

namespace onepass::vulkan {
namespace {

/// The structs point at each other, so it cannot be copied.
struct Features {
  Features(bool with_matrices, bool with_bfloat16) {
    chain(core, vulkan11);
    chain(core, vulkan12);
    chain(core, vulkan13);
    if (with_matrices) chain(core, matrices);
    if (with_bfloat16) chain(core, bfloat16);
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  using Named = std::pair<const char*, VkBool32*>;

  std::vector<Named> needed() {
    return {{"shaderInt64", &core.features.shaderInt64},
            {"storageBuffer16BitAccess", &vulkan11.storageBuffer16BitAccess},
            {"storageBuffer8BitAccess", &vulkan12.storageBuffer8BitAccess},
            {"bufferDeviceAddress", &vulkan12.bufferDeviceAddress},
            {"subgroupSizeControl", &vulkan13.subgroupSizeControl},
            {"computeFullSubgroups", &vulkan13.computeFullSubgroups}};
  }
  std::vector<VkBool32*> for_matrices() {
    return {&matrices.cooperativeMatrix, &vulkan12.vulkanMemoryModel, &vulkan12.shaderFloat16,
            &core.features.shaderInt16};
  }
  std::vector<VkBool32*> for_bfloat16() {
    return {&bfloat16.shaderBFloat16Type, &bfloat16.shaderBFloat16CooperativeMatrix};
  }

  VkPhysicalDeviceFeatures2 core{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features vulkan11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features vulkan12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features vulkan13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  VkPhysicalDeviceCooperativeMatrixFeaturesKHR matrices{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_COOPERATIVE_MATRIX_FEATURES_KHR};
  VkPhysicalDeviceShaderBfloat16FeaturesKHR bfloat16{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_BFLOAT16_FEATURES_KHR};
};

/// Asks the driver about one device of Vulkan 1.3 or later.
class Inquiry {
 public:
  Inquiry(const Instance& instance, VkPhysicalDevice device)
      : instance_(instance),
        device_(device),
        extensions_(listed<VkExtensionProperties>([&](auto* count, auto* items) {
          check(instance.vkEnumerateDeviceExtensionProperties(device, nullptr, count, items),
                "listing a device's extensions");
        })),
        features_(has(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME),
                  has(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME)) {
    instance.vkGetPhysicalDeviceFeatures2(device, &features_.core);
    chain(core_, vulkan11_);
    chain(core_, vulkan12_);
    chain(core_, vulkan13_);
    if (has(VK_NV_SHADER_SM_BUILTINS_EXTENSION_NAME)) chain(core_, nvidia_);
    if (has(VK_AMD_SHADER_CORE_PROPERTIES_2_EXTENSION_NAME)) chain(core_, amd_);
    instance.vkGetPhysicalDeviceProperties2(device, &core_);
  }

  void describe(PhysicalDevice& device) {
    const auto& uuid = core_.properties.pipelineCacheUUID;
    device.driver = concat(vulkan12_.driverName, ' ', vulkan12_.driverInfo, ", cache ", std::hex,
                           checksum({reinterpret_cast<const char*>(uuid), sizeof uuid}));
    device.chooses_subgroup_size = chooses_subgroup_size();
    device.max_allocation_bytes = vulkan11_.maxMemoryAllocationSize;
    device.unavailable = what_is_lacking();
    if (device.unavailable.empty()) device.capabilities = capabilities();
  }

 private:
  [[nodiscard]] bool has(std::string_view extension) const {
    return std::ranges::any_of(extensions_,
                               [&](const auto& each) { return each.extensionName == extension; });
  }

  [[nodiscard]] bool is_lavapipe() const {
    return vulkan12_.driverID == VK_DRIVER_ID_MESA_LLVMPIPE;
  }

  [[nodiscard]] bool chooses_subgroup_size() const {
    return (vulkan13_.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0;
  }

  /// 32 lanes shuffle fastest on AMD. Intel's lanes have more registers when there are fewer.
  [[nodiscard]] int subgroup_size() const {
    constexpr std::uint32_t kIntel = 0x8086;
    const std::uint32_t wanted = core_.properties.vendorID == kIntel ? 16 : 32;
    return static_cast<int>(chooses_subgroup_size() ? std::clamp(wanted, vulkan13_.minSubgroupSize,
                                                                 vulkan13_.maxSubgroupSize)
                                                    : vulkan11_.subgroupSize);
  }

  std::string what_is_lacking() {
    for (const auto& [name, feature] : features_.needed()) {
      if (*feature == VK_FALSE) return concat("it lacks the feature ", name);
    }
    const VkPhysicalDeviceLimits& limits = core_.properties.limits;
    constexpr VkSubgroupFeatureFlags kOperations =
        VK_SUBGROUP_FEATURE_SHUFFLE_BIT | VK_SUBGROUP_FEATURE_VOTE_BIT;
    const std::pair<bool, const char*> needs[] = {
        {(vulkan11_.subgroupSupportedOperations & kOperations) == kOperations,
         "subgroup shuffles and votes"},
        {4 <= subgroup_size() && subgroup_size() <= 128, "subgroups of 4 to 128 lanes"},
        // Its shuffles go wrong in wider ones.
        {!is_lavapipe() || subgroup_size() <= 16, "an LP_NATIVE_VECTOR_WIDTH of at most 512"},
        {vulkan12_.shaderSignedZeroInfNanPreserveFloat32 == VK_TRUE, "infinities in float32"},
        {vulkan12_.shaderRoundingModeRTEFloat16 == VK_TRUE, "rounding to the nearest float16"},
        {limits.maxComputeSharedMemorySize >= 32 << 10, "32 KiB of shared memory"},
        {limits.maxPushConstantsSize >= sizeof(Params), "256 bytes of push constants"}};
    for (const auto& [is_met, need] : needs) {
      if (!is_met) return concat("it lacks ", need);
    }
    return {};
  }

  Capabilities capabilities() {
    const VkPhysicalDeviceLimits& limits = core_.properties.limits;
    Capabilities found{.subgroup_size = subgroup_size(),
                       .shared_bytes = static_cast<int>(limits.maxComputeSharedMemorySize)};
    found.max_threads = static_cast<int>(std::bit_floor(
        std::min({limits.maxComputeWorkGroupInvocations, limits.maxComputeWorkGroupSize[0],
                  std::min(vulkan13_.maxComputeWorkgroupSubgroups, 256U) * found.subgroup_size})));
    if (const auto units = nvidia_.shaderSMCount + amd_.activeComputeUnitCount; units > 0)
      found.compute_units = static_cast<int>(units);
    if (core_.properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU)
      found.submission_flops *= 16;
    constexpr std::uint32_t kAmd = 0x1002;
    found.doubles_operands = core_.properties.vendorID == kAmd;
    if (found.doubles_operands) found.worker_keys = 32;
    // Lavapipe takes a quarter of a second to compile each product.
    if (is_lavapipe()) found.worker_keys = 8;
    if (vulkan12_.driverID == VK_DRIVER_ID_NVIDIA_PROPRIETARY) {
      found.row_run = 4;
      found.holds_wide_outputs = true;
    }

    const auto all_of = [](const std::vector<VkBool32*>& flags) {
      return std::ranges::all_of(flags, [](const VkBool32* flag) { return *flag == VK_TRUE; });
    };
    // Lavapipe offers matrices at any vector width, but crashes in all but one.
    if (!all_of(features_.for_matrices()) || (is_lavapipe() && found.subgroup_size != 8)) {
      return found;
    }
    found.float16_matrices = shape_for(VK_COMPONENT_TYPE_FLOAT16_KHR);
    if (found.float16_matrices && all_of(features_.for_bfloat16()))
      found.bfloat16_matrices = shape_for(VK_COMPONENT_TYPE_BFLOAT16_KHR);
    return found;
  }

  /// The one nearest to 16 x 16 x 16.
  [[nodiscard]] std::optional<MatrixShape> shape_for(VkComponentTypeKHR type) const {
    const auto offers = listed<VkCooperativeMatrixPropertiesKHR>(
        [&](auto* count, auto* items) {
          check(instance_.vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR(device_, count, items),
                "listing a device's matrices");
        },
        {.sType = VK_STRUCTURE_TYPE_COOPERATIVE_MATRIX_PROPERTIES_KHR,
         .scope = VK_SCOPE_DEVICE_KHR});
    const auto distance = [](const MatrixShape& shape) {
      return std::abs(shape.m - 16) + std::abs(shape.n - 16) + std::abs(shape.k - 16);
    };
    const auto fits = [](std::uint32_t size) { return size == 8 || size == 16 || size == 32; };
    std::optional<MatrixShape> best;
    for (const VkCooperativeMatrixPropertiesKHR& offer : offers) {
      const bool serves = offer.AType == type && offer.BType == type &&
                          offer.CType == VK_COMPONENT_TYPE_FLOAT32_KHR &&
                          offer.ResultType == offer.CType && offer.scope == VK_SCOPE_SUBGROUP_KHR &&
                          fits(offer.MSize) && fits(offer.NSize) && fits(offer.KSize);
      const MatrixShape shape{static_cast<int>(offer.MSize), static_cast<int>(offer.NSize),
                              static_cast<int>(offer.KSize)};
      if (serves && shape.m * shape.n >= subgroup_size() &&
          (!best || distance(shape) < distance(*best)))
        best = shape;
    }
    return best;
  }

  const Instance& instance_;
  VkPhysicalDevice device_;
  std::vector<VkExtensionProperties> extensions_;
  Features features_;
  VkPhysicalDeviceProperties2 core_{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  VkPhysicalDeviceVulkan11Properties vulkan11_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES};
  // NOLINTNEXTLINE(bugprone-invalid-enum-default-initialization): the driver fills it in.
  VkPhysicalDeviceVulkan12Properties vulkan12_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES};
  VkPhysicalDeviceVulkan13Properties vulkan13_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceShaderSMBuiltinsPropertiesNV nvidia_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_SM_BUILTINS_PROPERTIES_NV};
  VkPhysicalDeviceShaderCoreProperties2AMD amd_{
      VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_SHADER_CORE_PROPERTIES_2_AMD};
};

std::vector<PhysicalDevice> find_devices() {
  const Instance& instance = Instance::own();
  std::multimap<int, PhysicalDevice> by_rank;
  for (VkPhysicalDevice handle : listed<VkPhysicalDevice>([&](auto* count, auto* items) {
         // This is how a loader says that its drivers found no GPU.
         const VkResult result = instance.vkEnumeratePhysicalDevices(instance.handle, count, items);
         if (result != VK_ERROR_INITIALIZATION_FAILED) check(result, "listing devices");
       })) {
    const PhysicalDevice device(instance, handle);
    const int rank = device.type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
    by_rank.emplace(device.type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0 : rank, device);
  }
  std::vector<PhysicalDevice> devices;
  devices.reserve(by_rank.size());
  for (const auto& [rank, device] : by_rank) devices.push_back(device);
  return devices;
}

}  // namespace

PhysicalDevice::PhysicalDevice(const Instance& instance, VkPhysicalDevice physical_device)
    : instance(instance), handle(physical_device) {
  VkPhysicalDeviceProperties properties;
  instance.vkGetPhysicalDeviceProperties(handle, &properties);
  name = properties.deviceName;
  type = properties.deviceType;
  if (properties.apiVersion < VK_API_VERSION_1_3) {
    unavailable = "its driver is older than Vulkan 1.3";
    return;
  }
  Inquiry(instance, handle).describe(*this);

  const auto families = listed<VkQueueFamilyProperties>([&](auto* count, auto* items) {
    instance.vkGetPhysicalDeviceQueueFamilyProperties(handle, count, items);
  });
  const auto computes = [](const auto& family) {
    return (family.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0;
  };
  queue_family = std::ranges::find_if(families, computes) - families.begin();
}

const std::vector<PhysicalDevice>& PhysicalDevice::all() {
  static const auto* const kDevices = new std::vector(find_devices());
  return *kDevices;
}

VkDevice PhysicalDevice::create_device(std::vector<const char*> extensions,
                                       void* more_features) const {
  Features features(capabilities.float16_matrices.has_value(),
                    capabilities.bfloat16_matrices.has_value());
  features.vulkan11.pNext = more_features;  // It is the chain's last link.
  for (const auto& named : features.needed()) *named.second = VK_TRUE;
  if (capabilities.float16_matrices) {
    for (VkBool32* flag : features.for_matrices()) *flag = VK_TRUE;
    extensions.push_back(VK_KHR_COOPERATIVE_MATRIX_EXTENSION_NAME);
  }
  if (capabilities.bfloat16_matrices) {
    for (VkBool32* flag : features.for_bfloat16()) *flag = VK_TRUE;
    extensions.push_back(VK_KHR_SHADER_BFLOAT16_EXTENSION_NAME);
  }
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{.sType = VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO,
                                      .queueFamilyIndex = queue_family,
                                      .queueCount = 1,
                                      .pQueuePriorities = &priority};
  const VkDeviceCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
      .pNext = &features.core,
      .queueCreateInfoCount = 1,
      .pQueueCreateInfos = &queue,
      .enabledExtensionCount = static_cast<std::uint32_t>(extensions.size()),
      .ppEnabledExtensionNames = extensions.data()};
  VkDevice device = VK_NULL_HANDLE;
  check(instance.vkCreateDevice(handle, &info, nullptr, &device), "opening a device");
  return device;
}

}  // namespace onepass::vulkan
