// Lays out the workspace of the backward pass, and shares its steps among threads.
#include "cpu/backward.hpp"

#include <atomic>
#include <cmath>
#include <memory>

#include "core/errors.hpp"

namespace onepass::cpu {
namespace {

constexpr std::size_t kAlignment = 64;

/// The entries of the workspace's tables, in their order.
struct WorkspaceSizes {
  Offset dq_width;
  Offset query_rows;
  Offset key_rows;

  WorkspaceSizes(const BackwardKernel& kernel, const Call& call)
      : dq_width(round_up(call.head_dim, kernel.lanes)),
        query_rows(rows_of(call.batch.queries) * call.batch.heads),
        key_rows(rows_of(call.batch.keys) * call.batch.kv_heads()) {}

  [[nodiscard]] std::size_t bytes() const {
    return query_rows * (dq_width + 1) * sizeof(float) + key_rows * sizeof(std::atomic<int>);
  }

 private:
  static Offset rows_of(const Sequences& sequences) {
    return Offset{sequences.entries} * sequences.tokens;
  }
};

KeyTask task_of(const KeyItem& item, const RowTable<std::atomic<int>>& progress) {
  std::atomic<int>* own = progress.at(item.sequence.keys, item.keys.begin, item.kv_head);
  return {item, own, item.keys.begin > 0 ? own - kItemKeys : nullptr};
}

/// A sink is a key without a value, so its score's gradient is -probability * delta.
float sink_gradient(const BackwardPass& pass, int head) {
  const Call& call = pass.call.forward;
  const float sink = call.scores.sinks.at(0, head);
  if (std::isinf(sink) && sink < 0) return 0;
  double sum = 0;
  for (int sequence = 0; sequence < call.batch.size; ++sequence) {
    const Span span = call.batch.queries[sequence];
    for (int token = 0; token < span.length; ++token) {
      const double lse = *call.lse.row<float>(span.batch, span.first_row + token, head);
      sum -= std::exp(sink - lse) * *pass.delta.at(span, token, head);
    }
  }
  return static_cast<float>(sum);
}

/// Each block of dbias has one owner, which works out the gradients of its scores again. That costs
/// two more products, but no memory, and fixes the order of the sums where the bias is broadcast.
void write_bias_gradient(const BackwardKernel& kernel, const BackwardPass& pass, const Team& team) {
  const Table& dbias = pass.call.dbias;
  const Offset columns = ceil_div(dbias.size(-1), kBlockKeys);
  const Offset blocks = ceil_div(dbias.size(-2), kSlabRows) * columns;
  const auto block_of = [](Offset index, int size, int end) {
    const int begin = static_cast<int>(index) * size;
    return Range{begin, lesser(begin + size, end)};
  };
  team.share(blocks * dbias.size(-3) * dbias.size(-4), [&](Offset index, Scratch& scratch) {
    const BiasItem item{.entry = static_cast<int>(index / blocks / dbias.size(-3)),
                        .head = static_cast<int>(index / blocks % dbias.size(-3)),
                        .queries = block_of(index % blocks / columns, kSlabRows, dbias.size(-2)),
                        .keys = block_of(index % columns, kBlockKeys, dbias.size(-1))};
    kernel.sum_bias_gradient(pass, item, scratch);
  });
}

}  // namespace

std::size_t backward_workspace_bytes(const BackwardKernel& kernel, const BackwardCall& call) {
  return WorkspaceSizes(kernel, call.forward).bytes() + kAlignment;
}

void backward(const BackwardKernel& kernel, const BackwardCall& call, std::span<std::byte> memory,
              const Team& team) {
  std::size_t given = memory.size();
  const std::size_t needed = backward_workspace_bytes(kernel, call);
  require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
  const WorkspaceSizes sizes(kernel, call.forward);
  void* workspace = memory.data();
  auto* dq = static_cast<float*>(std::align(kAlignment, sizes.bytes(), workspace, given));
  float* delta = dq + sizes.query_rows * sizes.dq_width;
  auto* counters = reinterpret_cast<std::atomic<int>*>(delta + sizes.query_rows);
  std::uninitialized_value_construct_n(counters, sizes.key_rows);

  const Batch& batch = call.forward.batch;
  const BackwardPass pass{.call = call,
                          .dq = {dq, batch.heads, batch.queries.tokens, sizes.dq_width},
                          .delta = {delta, batch.heads, batch.queries.tokens}};
  const RowTable<std::atomic<int>> progress{counters, batch.kv_heads(), batch.keys.tokens};
  const int section_items = 16 * team.size();
  const Planner queries{.batch = batch,
                        .tile = {.slab_tokens = kMaxSlabs * kSlabRows},
                        .section_items = section_items};
  // In sections, a head's blocks start from first to last, which is the order of their sums.
  const KeyPlanner keys(batch, call.forward.visibility, /*tile_queries=*/1, /*parts=*/1,
                        {.section_items = section_items});

  team.share_items(queries,
                   [&](const WorkItem& item, Scratch&) { kernel.prepare_queries(pass, item); });
  team.share_items(keys, [&](const KeyItem& item, Scratch& scratch) {
    kernel.visit_keys(pass, task_of(item, progress), scratch);
  });
  team.share_items(queries,
                   [&](const WorkItem& item, Scratch&) { kernel.finish_queries(pass, item); });
  if (call.dbias) write_bias_gradient(kernel, pass, team);
  if (call.dsinks.data == nullptr) return;
  team.share(batch.heads, [&](Offset index, Scratch&) {
    const auto head = static_cast<int>(index);
    *call.dsinks.row<float>(0, 0, head) = sink_gradient(pass, head);
  });
}

}  // namespace onepass::cpu
