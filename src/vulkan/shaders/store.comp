// Copies its push constants to memory. vkCmdUpdateBuffer would need a VkBuffer, not an address.
#version 450
#include "prelude.glsl"

layout(push_constant) uniform PushConstants { Store store; };
layout(local_size_x_id = 0) in;  // One subgroup.

void main() {
  if (subgroupElect())
    UNROLLED (i, kStoredWords) Word(store.address + 4 * i).value = store.words[i];
}
