// From arguments to the views that kernels take, with the rules that several calls share.
#pragma once

#include <cstdint>
#include <optional>

#include "core/argument.hpp"
#include "core/call.hpp"
#include "core/errors.hpp"
#include "core/portable/row_team.hpp"

namespace onepass {

/// What errors call the arguments that describe the queries, or the keys.
struct Names {
  const char* rows;
  const char* starts;
  const char* used;
};

inline IndexView index_view(const Argument& indices) {
  return {.data = static_cast<const char*>(indices.data()),
          .byte_stride = indices.stride(-1) * bytes_of(indices.dtype()),
          .dtype = indices.dtype()};
}

inline int at_most(std::int64_t limit, std::int64_t size, const char* tensor, const char* what) {
  require(size <= limit, tensor, "'s ", what, " (", size, ") must be at most ", limit);
  return static_cast<int>(size);
}

/// An optional vector with one entry for each of `count` sequences.
inline IndexView per_sequence(const Inputs& input, const char* name,
                              const std::optional<Tensor>& tensor, int count) {
  if (!tensor) return {};
  const Argument vector = input(name, *tensor);
  vector.require_index_vector();
  vector.require_shape({count}, "(batch)");
  return index_view(vector);
}

/// Rows, and how many sequences their shape, or `cu_seqlens`, cuts them into.
struct Cut {
  Sequences sequences;
  int count = 0;
};

inline Cut packed_cut(const Argument& starts, int tokens) {
  starts.require_index_vector();
  require(starts.size(-1) > 0, starts.name(), " must have batch + 1 entries, but has none");
  return {.sequences = {.tokens = tokens, .starts = index_view(starts), .entries = 1},
          .count = at_most(kMaxQueryRows, starts.size(-1) - 1, starts.name(), "batch")};
}

inline Cut cut_of(const Inputs& input, const Names& names, const Argument& rows,
                  const std::optional<Tensor>& starts) {
  if (starts) {
    require(rows.rank() == 3, names.rows, " must be (tokens, heads, dim) since ", names.starts,
            " is given, but has shape ", rows.shape());
  } else {
    require(rows.rank() == 4, names.rows, " must be (batch, tokens, heads, dim), or (tokens, ",
            "heads, dim) with ", names.starts, ", but has shape ", rows.shape());
  }
  const int tokens = at_most(kMaxTokens, rows.size(axis::kTokens), names.rows, "tokens");
  if (starts) return packed_cut(input(names.starts, *starts), tokens);
  const int entries = at_most(kMaxQueryRows, rows.size(axis::kEntries), names.rows, "batch");
  return {.sequences = {.tokens = tokens, .entries = entries}, .count = entries};
}

inline Pages pages_of(const Argument& table, std::int64_t page_size, int count) {
  table.require_indices();
  require(table.rank() == 2, "page_table must be (batch, pages of a sequence), but has shape ",
          table.shape());
  require(1 <= page_size && page_size <= kMaxTokens, "the page size (", page_size,
          ") must be from 1 to ", kMaxTokens);
  return {.table = index_view(table),
          .row_bytes = table.stride(-2) * bytes_of(table.dtype()),
          .size = static_cast<int>(page_size),
          .count = count};
}

/// Each row of a page table is a batch entry.
inline Cut paged_cut(const Argument& table, const Pages& pages) {
  const int entries = at_most(kMaxQueryRows, table.size(-2), "page_table", "batch");
  const Offset mapped = lesser<Offset>(table.size(-1), kMaxTokens) * pages.size;
  const int tokens = pages.count == 0 ? 0 : static_cast<int>(lesser<Offset>(mapped, kMaxTokens));
  return {.sequences = {.tokens = tokens, .entries = entries}, .count = entries};
}

inline void require_same_batch(const char* name, int count, const char* model, int size) {
  require(count == size, name, " has a batch of ", count, " but ", model, " has a batch of ", size,
          ": they must be equal");
}

/// Reads the index tensors, which must be on the CPU.
inline void require_lengths_in_range(const Names& names, const Sequences& sequences, int count) {
  for (int i = 0; sequences.starts && i <= count; ++i) {
    const Offset start = sequences.starts[i];
    require(0 <= start && start <= sequences.tokens, names.starts, "[", i, "] (", start,
            ") must be from 0 to ", names.rows, "'s ", sequences.tokens, " tokens");
    require(i == 0 || sequences.starts[i - 1] <= start, names.starts,
            " must not decrease, but does at entry ", i, " (", start, ")");
  }
  for (int i = 0; sequences.batch_indices && i < count; ++i) {
    const Offset entry = sequences.batch_indices[i];
    require(0 <= entry && entry < sequences.entries, "batch_indices[", i, "] (", entry,
            ") must be one of the cache's ", sequences.entries, " batch entries");
  }
  const auto require_rows = [count](const char* name, const IndexView& rows, const auto& limit) {
    for (int i = 0; rows && i < count; ++i) {
      require(0 <= rows[i] && rows[i] <= limit(i), name, "[", i, "] (", rows[i],
              ") must be from 0 to the sequence's ", limit(i), " tokens");
    }
  };
  Sequences unpadded = sequences;
  unpadded.left_padding = {};
  require_rows(names.used, sequences.used, [&](int i) { return unpadded[i].capacity; });
  require_rows("left_padding", sequences.left_padding, [&](int i) { return unpadded[i].length; });
}

inline HeadsView heads_view(const Argument& tensor) {
  return {.data = tensor.data(),
          .batch_stride = tensor.stride(axis::kEntries),
          .token_stride = tensor.stride(axis::kTokens),
          .head_stride = tensor.stride(axis::kHeads),
          .dim_stride = tensor.stride(axis::kDims)};
}

/// `tensor` has the rows of `model`, each of `dims` elements.
inline void require_rows_of(const Argument& tensor, const Argument& model, std::int64_t dims,
                            const char* meaning) {
  const std::int64_t tokens = model.size(axis::kTokens);
  const std::int64_t heads = model.size(axis::kHeads);
  if (model.rank() == 3) return tensor.require_shape({tokens, heads, dims}, meaning);
  tensor.require_shape({model.size(axis::kEntries), tokens, heads, dims}, meaning);
}

/// Over all batch entries, tokens and heads.
inline int count_of_rows(const Argument& tensor) {
  Offset rows = 1;
  for (const int each : {axis::kEntries, axis::kTokens, axis::kHeads}) {
    rows *= at_most(kMaxQueryRows, tensor.size(each), tensor.name(), "longest axis");
    at_most(kMaxQueryRows, rows, tensor.name(), "batch x tokens x heads");
  }
  return static_cast<int>(rows);
}

inline RowsView rows_view(const Argument& tensor) {
  require(tensor.size(axis::kDims) > 0, tensor.name(), "'s head size must not be 0");
  return {.view = heads_view(tensor),
          .size = at_most(kMaxTokens, tensor.size(axis::kDims), tensor.name(), "head size"),
          .dtype = tensor.dtype()};
}

inline PerHeadView per_head_view(const Argument& numbers) {
  numbers.require_float();
  return {.data = numbers.data(),
          .sequence_stride = numbers.stride(-2),
          .head_stride = numbers.stride(-1),
          .dtype = numbers.dtype()};
}

/// Leading axes that the tensor lacks have one entry. An empty tensor gives a table with no data.
inline Table table_of(const Argument& tensor) {
  Table table{.data = static_cast<char*>(tensor.data()), .dtype = tensor.dtype()};
  for (int index = 0; index < Table::kRank; ++index) {
    const int from_end = index - Table::kRank;
    table.sizes[index] =
        at_most(kMaxQueryRows, tensor.size(from_end), tensor.name(), "longest axis");
    table.byte_strides[index] = tensor.stride(from_end) * bytes_of(tensor.dtype());
    if (table.sizes[index] == 0) table.data = nullptr;
  }
  return table;
}

/// The scales of `rows`. `scale` is null if the caller gave none.
inline HeadsView scale_view(const char* name, const Argument* scale, const Argument& rows) {
  const bool is_integer = rows.dtype() == DType::kInt8 || rows.dtype() == DType::kInt4Pair;
  require((scale != nullptr) == is_integer, name,
          is_integer ? " is needed, since " : " is only for int8 and int4 caches, but ",
          rows.name(), " is ", rows.dtype());
  if (scale == nullptr) return {};
  scale->require_dtype(DType::kFloat32);
  constexpr const char* kMeaning = "k's without its last axis";
  if (rows.rank() == 3) {
    scale->require_shape({rows.size(axis::kTokens), rows.size(axis::kHeads)}, kMeaning);
  } else {
    scale->require_shape(
        {rows.size(axis::kEntries), rows.size(axis::kTokens), rows.size(axis::kHeads)}, kMeaning);
  }
  return {.data = scale->data(),
          .batch_stride = scale->stride(-3),
          .token_stride = scale->stride(-2),
          .head_stride = scale->stride(-1)};
}

inline HeadsView lse_view(const Argument& lse, const Argument& rows) {
  lse.require_dtype(DType::kFloat32);
  if (rows.rank() == 3) {
    lse.require_shape({rows.size(axis::kHeads), rows.size(axis::kTokens)}, "(heads, tokens)");
  } else {
    lse.require_shape(
        {rows.size(axis::kEntries), rows.size(axis::kHeads), rows.size(axis::kTokens)},
        "(batch, heads, tokens)");
  }
  return {.data = lse.data(),
          .batch_stride = lse.stride(-3),
          .token_stride = lse.stride(-1),
          .head_stride = lse.stride(-2)};
}

inline void require_rank_in_world(std::int64_t rank, std::int64_t world_size) {
  constexpr int kMaxRanks = 1 << 16;
  require(1 <= world_size && world_size <= kMaxRanks, "world_size (", world_size,
          ") must be from 1 to ", kMaxRanks);
  require(0 <= rank && rank < world_size, "rank (", rank, ") must be from 0 to world_size - 1 (",
          world_size - 1, ")");
}

}  // namespace onepass
