#include "vulkan/own_device.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <utility>

#include "core/errors.hpp"

namespace onepass::vulkan {
namespace {

constexpr std::size_t kStagingBytes = std::size_t{16} << 20;
constexpr std::size_t kAlignment = 256;

std::uint32_t memory_type(const PhysicalDevice& physical, std::uint32_t allowed,
                          VkMemoryPropertyFlags wanted) {
  VkPhysicalDeviceMemoryProperties memory;
  physical.instance.vkGetPhysicalDeviceMemoryProperties(physical.handle, &memory);
  // Reading memory that the host does not cache is very slow. Vulkan promises the other flags.
  for (const VkMemoryPropertyFlags flags : {wanted, wanted & ~VK_MEMORY_PROPERTY_HOST_CACHED_BIT}) {
    for (std::uint32_t type = 0; type < memory.memoryTypeCount; ++type) {
      if ((allowed >> type & 1) != 0 && (memory.memoryTypes[type].propertyFlags & flags) == flags)
        return type;
    }
  }
  fail(ErrorCode::kInternal, physical.name, " has no memory for buffers");
}

/// Makes every earlier write visible to the device and the host.
void full_barrier(const DeviceFunctions& device, VkCommandBuffer commands) {
  const VkMemoryBarrier barrier{.sType = VK_STRUCTURE_TYPE_MEMORY_BARRIER,
                                .srcAccessMask = VK_ACCESS_MEMORY_WRITE_BIT,
                                .dstAccessMask = VK_ACCESS_MEMORY_READ_BIT |
                                                 VK_ACCESS_MEMORY_WRITE_BIT |
                                                 VK_ACCESS_HOST_READ_BIT};
  device.vkCmdPipelineBarrier(commands, VK_PIPELINE_STAGE_ALL_COMMANDS_BIT,
                              VK_PIPELINE_STAGE_ALL_COMMANDS_BIT | VK_PIPELINE_STAGE_HOST_BIT, 0, 1,
                              &barrier, 0, nullptr, 0, nullptr);
}

}  // namespace

OwnDevice::Buffer::Buffer(const OwnDevice& owner, std::size_t bytes,
                          VkMemoryPropertyFlags properties)
    : memory(owner.device_), buffer(owner.device_), bytes(bytes) {
  const DeviceFunctions& device = owner.device_;
  const PhysicalDevice& physical = owner.gpu_.physical();
  if (bytes > physical.max_allocation_bytes) {
    fail(ErrorCode::kUnsupported, "a tensor is larger than the ", physical.max_allocation_bytes,
         " bytes that ", physical.name, " allocates at once");
  }
  const VkBufferCreateInfo info{
      .sType = VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO,
      .size = bytes,
      .usage = VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT |
               VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT};
  check(device.vkCreateBuffer(device.handle, &info, nullptr, &buffer.handle), "making a buffer");
  VkMemoryRequirements needs;
  device.vkGetBufferMemoryRequirements(device.handle, buffer.handle, &needs);
  const VkMemoryAllocateFlagsInfo flags{.sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO,
                                        .flags = VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo allocation{
      .sType = VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO,
      .pNext = &flags,
      .allocationSize = needs.size,
      .memoryTypeIndex = memory_type(physical, needs.memoryTypeBits, properties)};
  check(device.vkAllocateMemory(device.handle, &allocation, nullptr, &memory.handle),
        "allocating a buffer");
  check(device.vkBindBufferMemory(device.handle, buffer.handle, memory.handle, 0),
        "binding a buffer");
}

OwnDevice::OwnDevice(const PhysicalDevice& physical, VkDevice device)
    : device_(physical.instance, device),
      gpu_(physical, device_.handle),
      staging_(*this, kStagingBytes,
               VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT |
                   VK_MEMORY_PROPERTY_HOST_CACHED_BIT) {
  device_.vkGetDeviceQueue(device_.handle, physical.queue_family, 0, &queue_);
  const VkCommandPoolCreateInfo pool{.sType = VK_STRUCTURE_TYPE_COMMAND_POOL_CREATE_INFO,
                                     .queueFamilyIndex = physical.queue_family};
  check(device_.vkCreateCommandPool(device_.handle, &pool, nullptr, &pool_.handle),
        "making a command pool");
  const VkCommandBufferAllocateInfo commands{
      .sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_ALLOCATE_INFO,
      .commandPool = pool_.handle,
      .commandBufferCount = 1};
  check(device_.vkAllocateCommandBuffers(device_.handle, &commands, &commands_),
        "making a command buffer");
  check(device_.vkMapMemory(device_.handle, staging_.memory.handle, 0, VK_WHOLE_SIZE, 0, &staged_),
        "mapping memory");
}

void OwnDevice::begin() {
  check(device_.vkResetCommandPool(device_.handle, pool_.handle, 0), "resetting a command buffer");
  const VkCommandBufferBeginInfo info{.sType = VK_STRUCTURE_TYPE_COMMAND_BUFFER_BEGIN_INFO,
                                      .flags = VK_COMMAND_BUFFER_USAGE_ONE_TIME_SUBMIT_BIT};
  check(device_.vkBeginCommandBuffer(commands_, &info), "starting a command buffer");
}

void OwnDevice::submit() {
  full_barrier(device_, commands_);
  check(device_.vkEndCommandBuffer(commands_), "ending a command buffer");
  const VkSubmitInfo info{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = 1,
                          .pCommandBuffers = &commands_};
  check(device_.vkQueueSubmit(queue_, 1, &info, VK_NULL_HANDLE), "submitting work");
  check(device_.vkQueueWaitIdle(queue_), "running work");
}

void OwnDevice::run(const std::function<void(const Execution&)>& record) {
  const auto go_on = [](void* context) -> void* {
    OwnDevice& self = *static_cast<OwnDevice*>(context);
    self.submit();
    self.begin();
    return self.commands_;
  };
  const std::scoped_lock lock(mutex_);
  begin();
  record({.stream = commands_, .submitter = {.submit = go_on, .context = this}});
  submit();
}

std::shared_ptr<std::byte> OwnDevice::allocate(std::size_t bytes) {
  auto buffer =
      std::make_unique<Buffer>(*this, bytes + kAlignment, VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT);
  const VkBufferDeviceAddressInfo info{.sType = VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO,
                                       .buffer = buffer->buffer.handle};
  const std::uintptr_t address = device_.vkGetBufferDeviceAddress(device_.handle, &info);
  {
    const std::scoped_lock lock(mutex_);
    buffers_.emplace(address, std::move(buffer));
  }
  return {std::bit_cast<std::byte*>(round_up(address, kAlignment)), [this, address](std::byte*) {
            const std::scoped_lock lock(mutex_);
            buffers_.erase(address);
          }};
}

void OwnDevice::copy(void* to, const void* from, std::size_t bytes, Direction direction) {
  const bool uploads = direction == Direction::kToDevice;
  const auto address = std::bit_cast<std::uintptr_t>(uploads ? to : from);
  const std::scoped_lock lock(mutex_);
  const auto found = buffers_.lower_bound(address);
  require(found != buffers_.end() && address + bytes <= found->first + found->second->bytes,
          "the copy leaves its buffer");
  for (std::size_t done = 0; done < bytes; done += kStagingBytes) {
    VkBufferCopy piece{.dstOffset = address - found->first + done,
                       .size = std::min(bytes - done, kStagingBytes)};
    VkBuffer source = staging_.buffer.handle;
    VkBuffer target = found->second->buffer.handle;
    if (uploads) {
      std::memcpy(staged_, static_cast<const std::byte*>(from) + done, piece.size);
    } else {
      std::swap(source, target);
      std::swap(piece.srcOffset, piece.dstOffset);
    }
    begin();
    device_.vkCmdCopyBuffer(commands_, source, target, 1, &piece);
    submit();
    if (!uploads) std::memcpy(static_cast<std::byte*>(to) + done, staged_, piece.size);
  }
}

}  // namespace onepass::vulkan
