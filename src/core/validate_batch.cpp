#include "core/validate_batch.hpp"

#include <cstdint>
#include <optional>

#include "core/argument_views.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"

namespace onepass {
namespace {

using axis::kEntries, axis::kHeads, axis::kTokens;

constexpr Names kQueries{"q", "cu_seqlens_q", "seqused_q"};
constexpr Names kKeys{"k", "cu_seqlens_k", "seqused_k"};

/// Fills in the keys and the pages of a batch whose queries are known.
void add_keys(Batch& batch, const Problem& problem, const Inputs& input, const Argument& k) {
  const CacheLayout& cache = problem.cache;
  const char* batch_name = problem.cu_seqlens_k ? kKeys.starts : kKeys.rows;
  if (problem.cu_seqlens_k) {
    require(!cache.page_table, "page_table cannot go with cu_seqlens_k: pass seqused_k instead");
    require(!cache.batch_indices, "batch_indices cannot go with cu_seqlens_k");
    require(!cache.left_padding, "left_padding cannot go with cu_seqlens_k");
  }
  Cut cut;
  if (cache.page_table) {
    require(problem.seqused_k.has_value(), "page_table needs seqused_k, the sequences' lengths");
    require(k.rank() == 4, "k must be (pages, page size, heads, dim) since page_table is given, ",
            "but has shape ", k.shape());
    const Argument table = input("page_table", *cache.page_table);
    batch.pages =
        pages_of(table, k.size(kTokens), at_most(kMaxQueryRows, k.size(kEntries), "k", "pages"));
    cut = paged_cut(table, batch.pages);
    batch_name = table.name();
  } else {
    cut = cut_of(input, kKeys, k, problem.cu_seqlens_k);
  }
  if (!cache.batch_indices) {
    require_same_batch(batch_name, cut.count,
                       problem.cu_seqlens_q ? kQueries.starts : kQueries.rows, batch.size);
  }

  Sequences& keys = batch.keys = cut.sequences;
  if (keys.entries == 0) keys.tokens = 0;
  keys.used = per_sequence(input, kKeys.used, problem.seqused_k, batch.size);
  keys.batch_indices = per_sequence(input, "batch_indices", cache.batch_indices, batch.size);
  keys.left_padding = per_sequence(input, "left_padding", cache.left_padding, batch.size);
  batch.total_keys =
      per_sequence(input, "total_seqused_k", problem.interleave.total_seqused_k, batch.size);
}

void add_heads(Batch& batch, const Argument& q, const Argument& k) {
  const std::int64_t heads = q.size(kHeads);
  const std::int64_t kv_heads = k.size(kHeads);
  require(kv_heads <= kMaxQueryRows && (heads == 0 || (kv_heads > 0 && heads % kv_heads == 0)),
          "q's heads (", heads, ") must be a multiple of k's heads (", kv_heads, ")");
  // An empty sequence counts as one token, since the planner numbers its heads too.
  const auto tokens = greater<Offset>(q.size(kEntries) * q.size(kTokens), greater(batch.size, 1));
  Offset rows = 0;
  require(!__builtin_mul_overflow(tokens, heads, &rows) && rows <= kMaxQueryRows, "q of shape ",
          q.shape(), " in ", batch.size, " sequences is too large: tokens x heads and batch x ",
          "heads must each be at most ", kMaxQueryRows);
  batch.heads = static_cast<int>(heads);
  batch.group = heads == 0 ? 1 : static_cast<int>(heads / kv_heads);
}

// The two checks below read index tensors, which must be on the CPU.

/// It keeps every key's position below `kMaxTokens`, which an unbounded window relies on.
void require_totals_cover_keys(const Batch& batch, const Visibility& visibility) {
  for (int i = 0; batch.total_keys && i < batch.size; ++i) {
    const Offset held = batch.keys[i].length;
    const Offset least = held == 0 ? 0 : (held - 1) * visibility.world_size + visibility.rank + 1;
    const Offset total = batch.total_keys[i];
    require(least <= total && total <= kMaxTokens, "total_seqused_k[", i, "] (", total,
            ") must be from ", least, " to ", kMaxTokens, ", since rank ", visibility.rank, " of ",
            visibility.world_size, " holds ", held, " of the keys");
  }
}

void require_visible_pages_exist(const Batch& batch, const Visibility& visibility) {
  const Pages& pages = batch.pages;
  for (int i = 0; pages && i < batch.size; ++i) {
    const Sequence sequence = batch[i];
    const Range keys = visibility.reach(sequence, {.end = sequence.queries.length}).any;
    if (keys.empty()) continue;
    const Span& span = sequence.keys;
    const IndexView row = pages.row(span.batch);
    const int end = pages.size.pieces(span.first_row + keys.end);
    for (int column = pages.size.quotient(span.first_row + keys.begin); column < end; ++column) {
      const Offset page = row[column];
      require(0 <= page && page < pages.count, "page_table[", span.batch, ", ", column, "] (", page,
              ") must be one of k's ", pages.count, " pages");
    }
  }
}

}  // namespace

Batch validate_batch(const Problem& problem, const Inputs& input, const Argument& q,
                     const Argument& k, const Visibility& visibility) {
  const Cut queries = cut_of(input, kQueries, q, problem.cu_seqlens_q);
  Batch batch{.size = queries.count, .queries = queries.sequences};
  add_keys(batch, problem, input, k);
  batch.queries.used = per_sequence(input, kQueries.used, problem.seqused_q, batch.size);
  add_heads(batch, q, k);
  if (input.are_readable()) {
    require_lengths_in_range(kQueries, batch.queries, batch.size);
    require_lengths_in_range(kKeys, batch.keys, batch.size);
    require_totals_cover_keys(batch, visibility);
    require_visible_pages_exist(batch, visibility);
  }
  return batch;
}

}  // namespace onepass
