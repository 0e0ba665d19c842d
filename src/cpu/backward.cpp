// Lays out the workspace of the backward pass, and shares its steps among threads.
#include "cpu/backward.hpp"

#include <atomic>
#include <cmath>
#include <memory>

#include "core/errors.hpp"
#include "cpu/team.hpp"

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

/// Calls `work(item, scratch)` for every item.
template <typename Work>
void share_items(const Planner& planner, int threads, const Work& work) {
  Scratch* scratch = scratch_for(threads);
  std::atomic<Offset> next_item = 0;
#pragma omp parallel num_threads(threads) if (count_items(planner) > 1)
  take_items(planner, next_item,
             [&](const auto& item) { work(item, scratch[omp_get_thread_num()]); });
}

/// Cuts the rows of `batch.queries` into items of one head each.
Planner plan_rows(const Batch& batch, int tokens, int threads) {
  return {.batch = batch, .tile = {.slab_tokens = tokens}, .section_items = 16 * threads};
}

/// The batch with its keys in the place of its queries, so that a planner cuts those.
Batch transposed(const Batch& batch) {
  return {.size = batch.size, .heads = batch.kv_heads(), .queries = batch.keys, .keys = batch.keys};
}

/// The first query for which `is_past` holds, given that it holds for all later ones.
template <typename Predicate>
int first_query(const Sequence& sequence, const Predicate& is_past) {
  Range candidates{.end = sequence.queries.length};
  while (!candidates.empty()) {
    const int middle = candidates.begin + candidates.size() / 2;
    if (is_past(middle)) {
      candidates.end = middle;
    } else {
      candidates.begin = middle + 1;
    }
  }
  return candidates.begin;
}

KeyItem key_item(const Call& call, const WorkItem& cut,
                 const RowTable<std::atomic<int>>& progress) {
  const Span& span = cut.sequence.queries;
  // The planner starts with its last tiles. Of keys, the first cost most and are waited for.
  const int begin = round_up(span.capacity, kItemKeys) - kItemKeys - cut.queries.begin;
  KeyItem item{.sequence = {.keys = span},
               .kv_head = cut.first_head,
               .keys = {.begin = begin, .end = lesser(begin + kItemKeys, span.capacity)},
               .progress = progress.at(span, begin, cut.first_head)};
  if (begin >= span.length) return item;

  item.sequence = call.batch[cut.sequence.index];
  if (begin > 0) item.earlier_progress = item.progress - kItemKeys;
  const auto keys_of = [&](int query) { return call.visibility.keys_of(item.sequence, query); };
  const int end = lesser(item.keys.end, span.length);
  item.queries = {
      .begin = first_query(item.sequence, [&](int query) { return keys_of(query).end > begin; }),
      .end = first_query(item.sequence, [&](int query) { return keys_of(query).begin >= end; })};
  return item;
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

}  // namespace

std::size_t backward_workspace_bytes(const BackwardKernel& kernel, const BackwardCall& call) {
  return WorkspaceSizes(kernel, call.forward).bytes() + kAlignment;
}

void backward(const BackwardKernel& kernel, const BackwardCall& call, const Execution& execution) {
  std::size_t given = execution.workspace.size();
  const std::size_t needed = backward_workspace_bytes(kernel, call);
  require(given >= needed, "the workspace has ", given, " bytes, but this call needs ", needed);
  const WorkspaceSizes sizes(kernel, call.forward);
  void* workspace = execution.workspace.data();
  auto* dq = static_cast<float*>(std::align(kAlignment, sizes.bytes(), workspace, given));
  float* delta = dq + sizes.query_rows * sizes.dq_width;
  auto* counters = reinterpret_cast<std::atomic<int>*>(delta + sizes.query_rows);
  std::uninitialized_value_construct_n(counters, sizes.key_rows);

  const Batch& batch = call.forward.batch;
  const BackwardPass pass{.call = call,
                          .dq = {dq, batch.heads, batch.queries.tokens, sizes.dq_width},
                          .delta = {delta, batch.heads, batch.queries.tokens}};
  const RowTable<std::atomic<int>> progress{counters, batch.kv_heads(), batch.keys.tokens};
  const int threads = threads_of(execution);
  const Planner queries = plan_rows(batch, kMaxSlabs * kSlabRows, threads);
  const Planner keys = plan_rows(transposed(batch), kItemKeys, threads);

  share_items(queries, threads,
              [&](const WorkItem& item, Scratch&) { kernel.prepare_queries(pass, item); });
  share_items(keys, threads, [&](const WorkItem& cut, Scratch& scratch) {
    kernel.visit_keys(pass, key_item(call.forward, cut, progress), scratch);
  });
  share_items(queries, threads,
              [&](const WorkItem& item, Scratch&) { kernel.finish_queries(pass, item); });
  if (call.dsinks.data == nullptr) return;
#pragma omp parallel for num_threads(threads)
  for (int head = 0; head < int{batch.heads}; ++head) {
    *call.dsinks.row<float>(0, 0, head) = sink_gradient(pass, head);
  }
}

}  // namespace onepass::cpu
