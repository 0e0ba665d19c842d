#include "vulkan/backend.hpp"

#include <algorithm>
#include <exception>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "core/argument.hpp"
#include "core/errors.hpp"
#include "core/memo.hpp"
#include "onepass/vulkan.hpp"
#include "vulkan/forward.hpp"
#include "vulkan/own_device.hpp"

namespace onepass::vulkan {
namespace {

/// The callers' devices. Their indices start here, and are never used twice.
class Attachments {
 public:
  static constexpr int kFirstIndex = 1000;

  static Attachments& all() {
    static auto* const kAll = new Attachments;
    return *kAll;
  }

  int add(std::shared_ptr<Gpu> gpu) {
    const std::scoped_lock lock(mutex_);
    gpus_.emplace(next_index_, std::move(gpu));
    return next_index_++;
  }

  std::shared_ptr<Gpu> at(int index) {
    const std::scoped_lock lock(mutex_);
    return find(index)->second;
  }

  void remove(int index) {
    const std::scoped_lock lock(mutex_);
    gpus_.erase(find(index));
  }

 private:
  using Gpus = std::map<int, std::shared_ptr<Gpu>>;

  Gpus::iterator find(int index) {
    const auto found = gpus_.find(index);
    require(found != gpus_.end(), "vulkan:", index, " is not an attached device");
    return found;
  }

  std::mutex mutex_;
  Gpus gpus_;
  int next_index_ = kFirstIndex;
};

void require_usable(const PhysicalDevice& device) {
  if (!device.unavailable.empty())
    fail(ErrorCode::kUnsupported, device.name, " cannot run attention: ", device.unavailable);
}

std::string architecture_of(const Capabilities& device) {
  std::string text = concat("subgroups of ", device.subgroup_size);
  if (const auto shape = device.float16_matrices)
    text += concat(", ", shape->m, 'x', shape->n, 'x', shape->k, " matrices");
  return text;
}

[[noreturn]] void refuse(const char* what) {
  fail(ErrorCode::kUnsupported, "the vulkan back end has no ", what);
}

class VulkanBackend final : public Backend {
 public:
  explicit VulkanBackend(void (*restrict)(Capabilities&)) : restrict_(restrict) {}

  [[nodiscard]] BackendInfo info() const override {
    BackendInfo info{.name = "vulkan",
                     .dtypes = {DType::kBFloat16, DType::kFloat16, DType::kFloat32}};
    try {
      for (int index = 0; index < std::ssize(PhysicalDevice::all()); ++index) {
        const PhysicalDevice device = physical(index);
        const Device id{DeviceKind::kVulkan, index};
        info.devices.push_back(
            {id, device.name, architecture_of(device.capabilities), device.unavailable});
        info.details.emplace_back(concat("driver of ", id), device.driver);
      }
    } catch (const std::exception& error) {
      info.unavailable = error.what();
      return info;
    }
    if (std::ranges::none_of(info.devices, &std::string::empty, &DeviceInfo::unavailable)) {
      info.unavailable = info.devices.empty()
                             ? "the Vulkan drivers see no GPU"
                             : concat(info.devices[0].name, ": ", info.devices[0].unavailable);
    }
    return info;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Call& call) const override {
    return Forward(call, gpu(call.device.index)->capabilities()).workspace_bytes();
  }

  void forward(const Call& call, const Execution& execution) const override {
    const int index = call.device.index;
    const bool is_attached = index >= Attachments::kFirstIndex;
    require(is_attached == (execution.stream != nullptr),
            "stream must be a VkCommandBuffer on an attached Vulkan device, and null on any other");
    const std::shared_ptr<Gpu> device = gpu(index);
    const Forward forward(call, device->capabilities());
    const Forward::Pipelines pipelines = forward.pipelines(*device);
    if (is_attached) return forward.record(*device, pipelines, execution);
    own(index)->run([&](Execution own_queue) {
      own_queue.workspace = execution.workspace;
      forward.record(*device, pipelines, own_queue);
    });
  }

  [[nodiscard]] std::optional<DType> operand_dtype(const Call& call) const override {
    const Tiling tiling = Forward(call, gpu(call.device.index)->capabilities()).tiling();
    const DType dtype = tiling.panel_dtype;
    const bool keeps_queries = tiling.matrix.m == 0 || call.query_dtype == dtype;
    const bool is_exact = keeps_queries && call.key_dtype == dtype && call.value_dtype == dtype;
    return dtype == DType::kFloat32 || is_exact ? std::nullopt : std::optional(dtype);
  }

  /// The shaders read no plan.
  void make_plan(const Call& /*call*/, const Execution& /*execution*/) const override {}

  void make_mask_tiles(const Call&, const Execution&) const override { refuse("mask patterns"); }
  void write_cache(int, const CacheWrite&, const Execution&) const override {
    refuse("cache writes");
  }
  void merge(int, const Merge&, const Execution&) const override { refuse("merge"); }
  [[nodiscard]] std::size_t backward_workspace_bytes(const BackwardCall&) const override {
    refuse("backward pass");
  }
  void backward(const BackwardCall&, const Execution&) const override { refuse("backward pass"); }

  [[nodiscard]] std::shared_ptr<std::byte> allocate(int device, std::size_t bytes) const override {
    return own(device)->allocate(bytes);
  }

  void copy(int device, void* to, const void* from, std::size_t bytes,
            Direction direction) const override {
    own(device)->copy(to, from, bytes, direction);
  }

 private:
  [[nodiscard]] PhysicalDevice physical(int index) const {
    const std::vector<PhysicalDevice>& devices = PhysicalDevice::all();
    require(index < std::ssize(devices), "vulkan:", index, " is not one of this machine's ",
            devices.size(), " Vulkan devices");
    PhysicalDevice device = devices[index];
    if (restrict_ != nullptr) restrict_(device.capabilities);
    return device;
  }

  [[nodiscard]] std::shared_ptr<OwnDevice> own(int index) const {
    return own_devices_.get(index, [&] {
      const PhysicalDevice device = physical(index);
      require_usable(device);
      return std::make_shared<OwnDevice>(device, device.create_device());
    });
  }

  [[nodiscard]] std::shared_ptr<Gpu> gpu(int index) const {
    if (index >= Attachments::kFirstIndex) return Attachments::all().at(index);
    const std::shared_ptr<OwnDevice> device = own(index);
    return {device, &device->gpu()};
  }

  void (*restrict_)(Capabilities&);
  mutable Memo<int, std::shared_ptr<OwnDevice>> own_devices_;
};

}  // namespace

const Backend& backend() {
  static const Backend* const kBackend = new VulkanBackend(nullptr);
  return *kBackend;
}

std::unique_ptr<Backend> restricted_backend(void (*restrict)(Capabilities&)) {
  return std::make_unique<VulkanBackend>(restrict);
}

Device attach(const CallersDevice& device) {
  require(
      device.instance != nullptr && device.physical_device != nullptr && device.device != nullptr,
      "instance, physical_device and device must not be null");
  PhysicalDevice physical(Instance(static_cast<VkInstance>(device.instance)),
                          static_cast<VkPhysicalDevice>(device.physical_device));
  require_usable(physical);
  if (!device.cooperative_matrix) physical.capabilities.float16_matrices.reset();
  if (!device.cooperative_matrix || !device.bfloat16)
    physical.capabilities.bfloat16_matrices.reset();
  return {DeviceKind::kVulkan, Attachments::all().add(std::make_shared<Gpu>(
                                   physical, static_cast<VkDevice>(device.device)))};
}

void detach(Device device) {
  require(device.kind == DeviceKind::kVulkan, device, " is not a Vulkan device");
  Attachments::all().remove(device.index);
}

}  // namespace onepass::vulkan
