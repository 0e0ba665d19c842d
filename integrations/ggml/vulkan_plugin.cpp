#include "vulkan_plugin.hpp"

#include <bit>
#include <cstdio>
#include <map>
#include <mutex>

#include "attention_node.hpp"
#include "core/errors.hpp"
#include "ledger.hpp"
#include "onepass/attention.hpp"
#include "onepass/vulkan.hpp"

namespace onepass::ggml {
namespace {

Ledger& ledger() {
  static Ledger instance("Vulkan");
  return instance;
}

/// ggml's devices, attached when their first node comes.
class Devices {
 public:
  /// It is never destroyed, since ggml releases its devices as the process ends.
  static Devices& all() {
    static auto* const kAll = new Devices;
    return *kAll;
  }

  Device of(const onepass_vulkan_host& host) {
    const std::scoped_lock lock(mutex_);
    if (const auto found = attached_.find(host.device); found != attached_.end())
      return found->second;
    return attached_[host.device] =
               vulkan::attach({host.instance, host.physical_device, host.device,
                               host.cooperative_matrix, host.bfloat16});
  }

  void release(void* device) {
    const std::scoped_lock lock(mutex_);
    if (const auto entry = attached_.extract(device)) vulkan::detach(entry.mapped());
  }

 private:
  std::mutex mutex_;
  std::map<void*, Device> attached_;
};

void record(onepass_vulkan_host host, const ggml_tensor& tensor) {
  const auto address_of = [&](const ggml_tensor& each) {
    return std::bit_cast<void*>(host.address(host.context, &each));
  };
  const AttentionNode node(tensor, {Devices::all().of(host), address_of});
  Execution execution;
  if (const std::size_t bytes = workspace_bytes(node.problem()); bytes > 0) {
    execution.workspace = {std::bit_cast<std::byte*>(host.scratch(host.context, bytes)), bytes};
  }
  execution.stream = host.commands(host.context, false);
  const auto submit = [](void* context) {
    const auto& own = *static_cast<onepass_vulkan_host*>(context);
    return own.commands(own.context, true);
  };
  execution.submitter = {submit, &host};
  attention(node.problem(), execution);
}

/// Every `Error` comes before the first command is recorded, so ggml can still take the node.
bool attend(const onepass_vulkan_host* host, const ggml_tensor* node) {
  try {
    record(*host, *node);
    ledger().note_served();
    return true;
  } catch (const Error& error) {
    ledger().note_declined(error.what());
    return false;
  }
}

}  // namespace

void hook_vulkan_devices() {
  ggml_backend_reg_t registry = ggml_backend_reg_by_name("Vulkan");
  if (registry == nullptr || ggml_backend_reg_dev_count(registry) == 0) return;
  onepass_vulkan_hook* hook = find_vulkan_hook();
  if (hook == nullptr) {
    std::fputs("onepass: Vulkan is left to ggml, which was built without vulkan.patch\n", stderr);
    return;
  }
  *hook = {.attend = attend, .release = [](void* device) { Devices::all().release(device); }};
  ledger();  // It reports even if no op comes.
}

}  // namespace onepass::ggml
