/* What vulkan.patch makes ggml's Vulkan back end offer. Both sides include this file. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct ggml_tensor;

/* ggml's device and its command buffer, for the length of one node. */
typedef struct onepass_vulkan_host {
  void* instance;
  void* physical_device;
  void* device;
  bool cooperative_matrix;
  bool bfloat16;

  void* context;
  uint64_t (*address)(void* context, const struct ggml_tensor* tensor);
  /* Memory that no earlier work still uses. It may replace the command buffer. */
  uint64_t (*scratch)(void* context, size_t bytes);
  /* The command buffer that is recording, or with `submit` the one that follows it. */
  void* (*commands)(void* context, bool submit);
} onepass_vulkan_host;

typedef struct onepass_vulkan_hook {
  /* Records a FLASH_ATTN_EXT node. If it returns false, ggml does. */
  bool (*attend)(const onepass_vulkan_host* host, const struct ggml_tensor* node);
  /* The VkDevice is about to be destroyed. */
  void (*release)(void* device);
} onepass_vulkan_hook;

/* For ggml_backend_reg_get_proc_address, which then returns a onepass_vulkan_hook* to fill in. */
#define ONEPASS_VULKAN_HOOK "onepass_vulkan_hook_1"
