// Merges the splits of each row. A few lanes share a quad, which is four dims of a row, and deal
// its splits out.
#version 450
#include "prelude.glsl"

#include "batch.glsl"
#include "elements.glsl"
#include "partial.glsl"

layout(constant_id = 1) const int kLanes = 1;
layout(constant_id = 2) const int kSubgroupSize = 32;
layout(local_size_x = kMergeThreads) in;

/// The grid is threads by tokens by batch entries. A row's quads are padded to a power of two.
void main() {
  if (!warm_params()) return;
  const uint thread =
      gl_WorkGroupID.x * kMergeThreads + gl_SubgroupID * kSubgroupSize + gl_SubgroupInvocationID;
  const int quad_bits = findMSB(value_quads() - 1) + 1;
  const ivec2 own = ivec2(thread / kLanes >> quad_bits, thread / kLanes & (1 << quad_bits) - 1);
  const ivec2 cell = min(own, ivec2(heads(), value_quads()) - 1);  // Spare lanes must shuffle too.
  const Place place = Place(int(gl_WorkGroupID.z), int(gl_WorkGroupID.y), cell.x);

  Partial parts[kMergedParts];
  UNROLLED (i, kMergedParts) {
    const int split = i * kLanes + int(thread % kLanes);
    parts[i] = read_split(place, min(split, params.splits - 1), 4 * cell.y);
    if (split >= params.splits) parts[i] = kNoKeys;
  }
  const Partial total = merged_across(parts, kLanes);
  if (cell != own || thread % kLanes != 0) return;
  write_final(final_ending(place, vec2(total.peak, total.sum), cell.y == 0), 4 * cell.y,
              total.values);
}
