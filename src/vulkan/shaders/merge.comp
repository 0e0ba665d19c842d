// Merges the splits of each row. A few lanes share one chunk of a row, and deal its splits out.
#version 450
#include "prelude.glsl"

#include "batch.glsl"
#include "elements.glsl"
#include "partial.glsl"

layout(constant_id = 1) const int kLanes = 1;
layout(constant_id = 2) const int kSubgroupSize = 32;
layout(local_size_x = kMergeThreads) in;

/// Splits whose loads are under way together.
const int kBatch = 4;

Partial shuffled(Partial partial, uint mask) {
  return Partial(subgroupShuffleXor(partial.peak, mask), subgroupShuffleXor(partial.sum, mask),
                 Chunk(subgroupShuffleXor(partial.values.low, mask),
                       subgroupShuffleXor(partial.values.high, mask)));
}

void main() {
  const uint block = params.first_block + gl_WorkGroupID.x;
  const uint thread =
      block * kMergeThreads + gl_SubgroupID * kSubgroupSize + gl_SubgroupInvocationID;
  const int chunk = int(thread / kLanes % value_chunks());
  const int own_row = int(thread / kLanes / value_chunks());
  const int row = min(own_row, output_rows() - 1);  // The spare lanes must shuffle too.

  Partial total = kNoKeys;
  for (int first = int(thread % kLanes); first < params.splits; first += kBatch * kLanes) {
    Partial parts[kBatch];
    UNROLLED (i, kBatch)
      parts[i] = read_partial(row, min(first + i * kLanes, params.splits - 1), chunk);
    UNROLLED (i, kBatch) {
      if (first + i * kLanes < params.splits) total = merged(total, parts[i]);
    }
  }
  [[unroll]] for (uint mask = 1; mask < kLanes; mask *= 2)
    total = merged(total, shuffled(total, mask));

  if (row != own_row || thread % kLanes != 0) return;
  const int token = row / heads();
  write_final(Place(token / params.query_tokens, token % params.query_tokens, row % heads()), chunk,
              total);
}
