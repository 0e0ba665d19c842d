// Serves the attention of ggml's Vulkan back end, in ggml's own buffers and command buffer.
#pragma once

#include <ggml-backend.h>

#include "vulkan_hook.h"

namespace onepass::ggml {

/// Null unless ggml has a Vulkan back end that was built with vulkan.patch.
inline onepass_vulkan_hook* find_vulkan_hook() {
  ggml_backend_reg_t registry = ggml_backend_reg_by_name("Vulkan");
  if (registry == nullptr) return nullptr;
  return static_cast<onepass_vulkan_hook*>(
      ggml_backend_reg_get_proc_address(registry, ONEPASS_VULKAN_HOOK));
}

/// Does nothing if ggml has no Vulkan device, and says so if it has one but lacks vulkan.patch.
void hook_vulkan_devices();

}  // namespace onepass::ggml
