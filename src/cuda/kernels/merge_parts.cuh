// Merges the parts of the rows whose keys the prefill kernel has split. Each thread takes eight
// columns of a row. It is bound by the latency of its loads.
//
// The host defines `kForward` before it includes this file.
#pragma once

#include "cuda/kernels/common/epilogue.cuh"
#include "cuda/kernels/common/launch_order.cuh"
#include "cuda/kernels/common/widen.cuh"

namespace onepass::cuda {

extern "C" __global__ __launch_bounds__(kMergeThreads, 2) void onepass_merge_parts(
    const __grid_constant__ ForwardParams params) {
  constexpr int kChunks = kForward.value_dim / 8;
  constexpr int kBatch = 12;  // Parts that are loaded at once.
  const Batch& batch = params.planner.batch;
  const int thread = block_index() * kMergeThreads + thread_index();
  const int column = thread % kChunks * 8;
  const int head = batch.heads.remainder(thread / kChunks);
  const int token = batch.heads.quotient(thread / kChunks) % batch.queries.tokens;
  const int entry = batch.heads.quotient(thread / kChunks) / batch.queries.tokens;

  // The prefill kernel has waited for the lengths.
  let_next_kernel_start();
  const Sequence sequence =
      entry < batch.queries.entries ? batch.sequence_at(entry, token) : Sequence{};
  const Range rows{.end = sequence.queries.capacity};
  const bool is_split =
      params.planner.splits(sequence) && rows.contains(token - sequence.queries.first_row);
  // One block always waits, so that whatever waits for this kernel waits for that one too.
  if (is_split || block_index() == 0) wait_for_previous_kernel();
  if (!is_split) return;

  const Statistics* statistics = params.parts.statistics.row<Statistics>(entry, token, head);
  const auto* outs = reinterpret_cast<const Words<4>*>(
      params.parts.outs.row<unsigned short>(entry, token, head) + column);
  const float to_bits = params.scores.to_bits;
  Statistics total;
  float sums[8] = {};
#pragma unroll 1
  for (int first = 0; first < params.planner.parts; first += kBatch) {
    const int count = params.planner.parts - first;
    Statistics own[kBatch];
    Words<4> values[kBatch] = {};
    unrolled<kBatch>([&](int i) {
      if (i >= count) return;
      own[i] = statistics[first + i];
      values[i] = outs[Offset{first + i} * kChunks];
    });
    float raised = total.reference;
    unrolled<kBatch>([&](int i) { raised = maximum(raised, own[i].reference); });
    const float kept = weight_of(total.reference, raised, to_bits);
    total = {.reference = raised, .sum = total.sum * kept};
    for (float& sum : sums) sum *= kept;
    unrolled<kBatch>([&](int i) {
      if (i >= count) return;
      const float weight = own[i].sum * weight_of(own[i].reference, raised, to_bits);
      total.sum += weight;
      unrolled<8>(
          [&](int j) { sums[j] += widen<kForward.dtype>(values[i].word[j / 2], j % 2) * weight; });
    });
  }

  const ClosedRow row = close_row(params.scores, head, total.reference, total.sum);
  if (params.lse.data != nullptr && column == 0)
    *params.lse.row<float>(entry, token, head) = row.lse;
  Words<4> merged;
  unrolled<4>([&](int i) {
    merged.word[i] =
        narrow_pair<kForward.dtype>(sums[2 * i] * row.factor, sums[2 * i + 1] * row.factor);
  });
  store_global(params.out.row<unsigned short>(entry, token, head) + column, merged, true);
}

}  // namespace onepass::cuda
