// A caller's device and command buffer, the pipeline cache, and what happens when things go wrong.
#include <gmock/gmock.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <functional>
#include <memory>
#include <string_view>
#include <utility>
#include <vector>

#include "conformance/random.hpp"
#include "core/os.hpp"
#include "feature_table.hpp"
#include "onepass/attention.hpp"
#include "onepass/vulkan.hpp"
#include "system_calls.hpp"
#include "vulkan/own_device.hpp"

namespace onepass::vulkan {
namespace {

using testing::HasSubstr;

auto fails(ErrorCode code, const char* text) {
  return testing::Throws<Error>(testing::AllOf(testing::Property(&Error::code, code),
                                               testing::Property(&Error::what, HasSubstr(text))));
}

Tensor heads_tensor(void* data, Device device, std::int64_t tokens, std::int64_t heads,
                    std::int64_t dims) {
  return {data, DType::kFloat32, device, 4, {1, tokens, heads, dims}, {0, heads * dims, dims, 1}};
}

/// An `OwnDevice` plays the caller, who owns the device, the queue and the memory.
class Devices : public testing::Test {
 protected:
  static constexpr int kQueries = 2;
  static constexpr int kKeys = 300;
  static constexpr int kDims = 32;

  Devices() {
    conformance::Random random(1);
    for (float& value : host) value = random.normal();
    caller.copy(memory.get(), host.data(), host.size() * sizeof(float), Direction::kToDevice);
  }
  void TearDown() override { detach(attached); }

  [[nodiscard]] Device attach_caller() {
    return attach({physical.instance.handle, physical.handle, caller.gpu().device().handle});
  }

  /// Out comes first in `data`, and q, k and v lie at odd offsets.
  static Problem problem_in(void* data, Device device) {
    auto* values = static_cast<float*>(data);
    return {.q = heads_tensor(values + 1001, device, kQueries, 2, kDims),
            .k = heads_tensor(values + 2003, device, kKeys, 1, kDims),
            .v = heads_tensor(values + 20005, device, kKeys, 1, kDims),
            .out = heads_tensor(values, device, kQueries, 2, kDims),
            .mask = {.causal = true}};
  }

  void expect_the_cpus_result(Device device) {
    const Problem problem = problem_in(memory.get(), device);
    const std::size_t bytes = workspace_bytes(problem);
    const std::shared_ptr<std::byte> workspace = caller.allocate(bytes);
    caller.run([&](Execution execution) {
      execution.workspace = {workspace.get(), bytes};
      attention(problem, execution);
    });
    std::vector<float> found(host.size());
    caller.copy(found.data(), memory.get(), found.size() * sizeof(float), Direction::kToHost);
    attention(problem_in(host.data(), {}));
    EXPECT_THAT(found, testing::Pointwise(testing::FloatNear(1e-5F), host));
  }

  const PhysicalDevice& physical = PhysicalDevice::all().at(0);
  OwnDevice caller{physical, physical.create_device()};
  std::vector<float> host = std::vector<float>(30000);
  std::shared_ptr<std::byte> memory = caller.allocate(host.size() * sizeof(float));
  Device attached = attach_caller();
};

TEST_F(Devices, HaveTheDocumentedFeatures) {
  EXPECT_THAT(untrue_cells("Vulkan", attached), testing::IsEmpty());
}

TEST_F(Devices, AreValidatedByTheLayers) {
  EXPECT_TRUE(os::Library::find_loaded("libVkLayer_khronos_validation.so"));
}

TEST_F(Devices, RecordIntoTheCallersCommandBuffer) { expect_the_cpus_result(attached); }

TEST_F(Devices, RunHostTensors) {
  std::vector<float> found = host;
  attention_on({DeviceKind::kVulkan, 0}, problem_in(found.data(), {}));
  attention(problem_in(host.data(), {}));
  EXPECT_THAT(found, testing::Pointwise(testing::FloatNear(1e-5F), host));
}

TEST_F(Devices, CutLongWorkIntoShortSubmissions) {
  Problem problem = problem_in(memory.get(), attached);
  problem.q.shape = problem.out.shape = {1, 1024, 32, 128};
  problem.k.shape = problem.v.shape = {1, 65536, 32, 128};
  struct Counter {
    void* commands = nullptr;
    int submissions = 1;
  } counter;
  const auto count = [](void* context) {
    auto& self = *static_cast<Counter*>(context);
    ++self.submissions;
    return self.commands;
  };
  // The tensors do not exist, so the commands must never run.
  struct Abandoned {};
  const auto record = [&](const Execution& execution) {
    counter.commands = execution.stream;
    attention(problem, {.stream = execution.stream, .submitter = {count, &counter}});
    throw Abandoned{};  // NOLINT(bugprone-std-exception-baseclass)
  };
  EXPECT_THROW(caller.run(record), Abandoned);
  // That is 1.1 TFLOP, and the slowest GPUs do 0.1 in a second.
  EXPECT_GE(counter.submissions, 16);
}

TEST_F(Devices, KeepPipelinesOnDiskAndIgnoreDamagedOnes) {
  const std::filesystem::path folder =
      std::filesystem::path(os::environment("ONEPASS_CACHE_DIR").value_or(testing::TempDir())) /
      "damaged";
  std::filesystem::remove_all(folder);
  set_environment("ONEPASS_CACHE_DIR", folder);
  expect_the_cpus_result(attached);
  const std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder), {});
  ASSERT_EQ(files.size(), 2);  // Attention and the merge.
  const auto whole = std::filesystem::file_size(files[0]);
  std::filesystem::resize_file(files[0], whole - 20);
  const auto written = std::filesystem::last_write_time(files[1]);

  detach(attached);
  attached = attach_caller();
  expect_the_cpus_result(attached);
  EXPECT_EQ(std::filesystem::file_size(files[0]), whole);
  EXPECT_EQ(std::filesystem::last_write_time(files[1]), written);
  set_environment("ONEPASS_CACHE_DIR", folder.parent_path());
}

TEST_F(Devices, RefuseBadInputByName) {
  using enum ErrorCode;
  const Problem good = problem_in(memory.get(), attached);
  const auto record = [&](const Problem& problem, std::span<std::byte> workspace = {}) {
    caller.run([&](const Execution& execution) {
      attention(problem, {.stream = execution.stream, .workspace = workspace});
    });
  };
  EXPECT_THAT([&] { attention(good); }, fails(kInvalidArgument, "VkCommandBuffer"));
  EXPECT_THAT([&] { record(good); }, fails(kInvalidArgument, "workspace has 0 bytes"));
  EXPECT_THAT([&] { record(good, {memory.get() + 4, 1 << 20}); },
              fails(kInvalidArgument, "multiple of 16"));
  EXPECT_THAT([&] { workspace_bytes(problem_in(memory.get(), {DeviceKind::kVulkan, 99})); },
              fails(kInvalidArgument, "vulkan:99"));
  EXPECT_THAT([] { attach({}); }, fails(kInvalidArgument, "null"));
  EXPECT_THAT([&] { detach({DeviceKind::kVulkan, attached.index + 1}); },
              fails(kInvalidArgument, "not an attached"));

  Problem far = good;
  far.k.strides[1] = std::int64_t{1} << 29;
  EXPECT_THAT([&] { workspace_bytes(far); }, fails(kUnsupported, "k has a stride"));
  EXPECT_THAT([&] { record(far); }, fails(kUnsupported, "k has a stride"));
  EXPECT_THAT([&] { return caller.allocate(physical.max_allocation_bytes); },
              fails(kUnsupported, "allocates at once"));
}

/// The driver's functions, but for two that fail once `broken` is set.
struct FailingDriver {
  static inline PFN_vkGetDeviceProcAddr find_real = nullptr;
  static inline PFN_vkAllocateMemory real_allocate = nullptr;
  static inline bool broken = false;

  static VkResult submit(VkQueue, std::uint32_t, const VkSubmitInfo*, VkFence) {
    return VK_ERROR_DEVICE_LOST;
  }

  static VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info,
                           const VkAllocationCallbacks* callbacks, VkDeviceMemory* memory) {
    return broken ? VK_ERROR_OUT_OF_DEVICE_MEMORY : real_allocate(device, info, callbacks, memory);
  }

  static PFN_vkVoidFunction find(VkDevice device, const char* name) {
    if (std::string_view(name) == "vkQueueSubmit")
      return reinterpret_cast<PFN_vkVoidFunction>(submit);
    if (std::string_view(name) != "vkAllocateMemory") return find_real(device, name);
    real_allocate = reinterpret_cast<PFN_vkAllocateMemory>(find_real(device, name));
    return reinterpret_cast<PFN_vkVoidFunction>(allocate);
  }
};

TEST_F(Devices, ReportLossAndExhaustion) {
  PhysicalDevice failing = physical;
  FailingDriver::find_real =
      std::exchange(failing.instance.vkGetDeviceProcAddr, FailingDriver::find);
  OwnDevice device(failing, failing.create_device());
  FailingDriver::broken = true;
  EXPECT_THAT([&] { return device.allocate(1); }, fails(ErrorCode::kInternal, "out of memory"));
  for (int attempt = 0; attempt < 2; ++attempt) {
    EXPECT_THAT([&] { device.run([](const Execution&) {}); },
                fails(ErrorCode::kInternal, "was lost"));
  }
}

}  // namespace
}  // namespace onepass::vulkan
