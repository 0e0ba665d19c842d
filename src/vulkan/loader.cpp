#include "vulkan/loader.hpp"

#include <string>

#include "core/errors.hpp"
#include "core/os.hpp"

namespace onepass::vulkan {
namespace {

#ifdef _WIN32
constexpr const char* kLoader = "vulkan-1.dll";
constexpr const char* kLoaderAdvice = "install your GPU's driver, which brings it";
#else
constexpr const char* kLoader = "libvulkan.so.1";
constexpr const char* kLoaderAdvice =
    "install it (libvulkan1 on Debian) and your GPU's Vulkan driver";
#endif

PFN_vkVoidFunction instance_function(VkInstance instance, const char* name) {
  static const auto kFind = [] {
    std::string why;
    const auto loader = os::Library::open(kLoader, &why);
    if (!loader) {
      fail(ErrorCode::kUnavailable, "the Vulkan loader is missing (", why, "): ", kLoaderAdvice);
    }
    return loader->function<PFN_vkGetInstanceProcAddr>("vkGetInstanceProcAddr");
  }();
  return kFind(instance, name);
}

VkInstance create_instance() {
  const VkApplicationInfo application{.sType = VK_STRUCTURE_TYPE_APPLICATION_INFO,
                                      .pEngineName = "onepass",
                                      .apiVersion = VK_API_VERSION_1_3};
  const VkInstanceCreateInfo info{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO,
                                  .pApplicationInfo = &application};
  const auto create =
      reinterpret_cast<PFN_vkCreateInstance>(instance_function(nullptr, "vkCreateInstance"));
  VkInstance instance = VK_NULL_HANDLE;
  const VkResult result = create(&info, nullptr, &instance);
  if (result == VK_ERROR_INCOMPATIBLE_DRIVER) {
    fail(ErrorCode::kUnavailable, "the Vulkan loader found no driver: install your GPU's");
  }
  check(result, "starting Vulkan");
  return instance;
}

}  // namespace

Instance::Instance(VkInstance instance) : handle(instance) {
#define ONEPASS_LOAD(name) name = reinterpret_cast<PFN_##name>(instance_function(handle, #name));
  ONEPASS_INSTANCE_FUNCTIONS(ONEPASS_LOAD)
#undef ONEPASS_LOAD
}

const Instance& Instance::own() {
  static const Instance kInstance(create_instance());
  return kInstance;
}

DeviceFunctions::DeviceFunctions(const Instance& instance, VkDevice device) : handle(device) {
#define ONEPASS_LOAD(name) \
  name = reinterpret_cast<PFN_##name>(instance.vkGetDeviceProcAddr(handle, #name));
  ONEPASS_DEVICE_FUNCTIONS(ONEPASS_LOAD)
#undef ONEPASS_LOAD
}

void check(VkResult result, const char* doing) {
  if (result >= VK_SUCCESS) return;
  const char* reason = "the Vulkan driver failed";
  if (result == VK_ERROR_OUT_OF_HOST_MEMORY) reason = "the host ran out of memory";
  if (result == VK_ERROR_OUT_OF_DEVICE_MEMORY) reason = "the Vulkan device ran out of memory";
  if (result == VK_ERROR_DEVICE_LOST) reason = "the Vulkan device was lost";
  fail(ErrorCode::kInternal, reason, " while ", doing, " (VkResult ", result, ")");
}

}  // namespace onepass::vulkan
