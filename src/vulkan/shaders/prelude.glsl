// What every shader starts with: the extensions, the call's parameters and raw memory.
#extension GL_EXT_buffer_reference : require
#extension GL_EXT_control_flow_attributes : require
#extension GL_EXT_shader_16bit_storage : require
#extension GL_EXT_shader_8bit_storage : require
#extension GL_EXT_shader_explicit_arithmetic_types_int32 : require
#extension GL_EXT_shader_explicit_arithmetic_types_int64 : require
#extension GL_EXT_spirv_intrinsics : require
#extension GL_KHR_memory_scope_semantics : require
#extension GL_KHR_shader_subgroup_shuffle : require
#extension GL_KHR_shader_subgroup_vote : require

// SignedZeroInfNanPreserve for float32. Without it a driver may assume that -inf never occurs.
spirv_execution_mode(capabilities = [4466], 4461, 32);
// RoundingModeRTE for float16. Without it AMD's drivers round towards zero.
spirv_execution_mode(capabilities = [4467], 4462, 16);

#include "params.inc"

#define UNROLLED(index, count) [[unroll]] for (int index = 0; index < (count); ++index)
#define DOUBLING(mask, first, end) [[unroll]] for (uint mask = (first); mask < (end); mask *= 2)
/// The last arguments of an atomic on shared memory.
#define IN_THE_BLOCK gl_ScopeWorkgroup, gl_StorageSemanticsNone, gl_SemanticsRelaxed

layout(buffer_reference, buffer_reference_align = 1) buffer Byte { uint8_t value; };
layout(buffer_reference, buffer_reference_align = 2) buffer Short { uint16_t value; };
layout(buffer_reference, buffer_reference_align = 4) buffer Word { uint value; };
layout(buffer_reference, buffer_reference_align = 8) buffer TwoWords { uvec2 value; };
layout(buffer_reference, buffer_reference_align = 16) buffer FourWords { uvec4 value; };
layout(buffer_reference, buffer_reference_align = 8) readonly buffer ExtrasAt { Extras value; };

const float kMinusInfinity = uintBitsToFloat(0xff800000u);
const float kLowest = uintBitsToFloat(0xff7fffffu);

int ceil_div(int count, int step) { return int(uint(count + step - 1) / uint(step)); }

uint64_t advanced(uint64_t address, int index, int stride) {
  return address + uint64_t(int64_t(index) * int64_t(stride));
}

uint64_t row_of(View view, int batch, int token, int head) {
  const uint64_t entry = view.address + uint64_t(batch * view.batch_stride);
  return advanced(advanced(entry, head, view.head_stride), token, view.token_stride);
}
