// Where each sequence's rows lie. Dense and packed tensors differ here and nowhere else.
#pragma once

#include "core/portable/divisor.hpp"
#include "core/portable/range.hpp"
#include "core/portable/views.hpp"

namespace onepass {

/// The most tokens in one batch entry. It keeps every sum of positions inside an `int`.
constexpr int kMaxTokens = 1 << 29;

/// One sequence's queries, or its keys.
struct Span {
  int batch = 0;      ///< The tensor's batch entry.
  int first_row = 0;  ///< The token, within that entry, at which the sequence starts.
  int length = 0;     ///< The rows in use.
  int capacity = 0;   ///< The rows in use, and the padding after them.
};

/// Cuts the query tensors, or the key tensors, into sequences.
struct Sequences {
  int tokens = 0;    ///< Rows of one batch entry.
  IndexView starts;  ///< `cu_seqlens`, for packed tensors.
  IndexView used;    ///< `seqused`.
  int entries = 0;   ///< Batch entries of the tensors, or rows of the page table.
  IndexView batch_indices;
  IndexView left_padding;

  /// Lengths on a GPU cannot be validated, so they are clamped: a span never leaves its tensor.
  constexpr Span operator[](int sequence) const {
    const int first = starts.low_word(sequence, 0);
    const int next = starts.low_word(sequence + 1, tokens);
    const int used_rows = used.low_word(sequence, tokens);
    const int entry = batch_indices.low_word(sequence, sequence);
    const int skipped = left_padding.low_word(sequence, 0);

    const int begin = clamped(first, 0, tokens);
    const int capacity = clamped(next, begin, tokens) - begin;
    const int length = clamped(used_rows, 0, capacity);
    const int padding = clamped(skipped, 0, length);
    const int own_entry = batch_indices ? clamped(entry, 0, entries - 1) : sequence;
    return {.batch = starts ? 0 : own_entry,
            .first_row = begin + padding,
            .length = length - padding,
            .capacity = capacity - padding};
  }

  /// Whether finding a span reads memory.
  [[nodiscard]] constexpr bool has_lengths() const {
    return starts || used || batch_indices || left_padding;
  }

  [[nodiscard]] constexpr int start(int sequence) const {
    return starts.clamped_at(sequence, tokens);
  }
};

/// A row of K or V, by the tensor's first two axes.
struct Slot {
  int entry = 0;
  int token = 0;
};

/// An optional page table. Spans then address the rows that it maps.
struct Pages {
  IndexView table;       ///< Along the pages of one sequence.
  Offset row_bytes = 0;  ///< From one sequence to the next.
  Divisor size = 1;
  int count = 0;  ///< Pages in the cache. If there are none, every span is empty.

  constexpr explicit operator bool() const { return static_cast<bool>(table); }

  [[nodiscard]] constexpr IndexView row(int batch) const {
    return {table.data + batch * row_bytes, table.byte_stride, table.dtype};
  }

  /// `token` counts from the start of the batch entry, so it includes `Span::first_row`.
  [[nodiscard]] constexpr Slot locate(int batch, int token) const {
    if (!table) return {.entry = batch, .token = token};
    return {.entry = row(batch).clamped_at(size.quotient(token), count - 1),
            .token = size.remainder(token)};
  }
};

struct Sequence {
  int index = 0;
  Span queries;
  Span keys;
  /// The position of the first query under bottom-right alignment: all keys less all queries.
  int offset = 0;
};

struct Batch {
  int size = 0;
  Divisor heads = 0;
  Divisor group = 1;  ///< Query heads for each KV head.
  Sequences queries;
  Sequences keys;
  Pages pages;
  IndexView total_keys;  ///< Over all ranks, if the keys are interleaved.

  [[nodiscard]] constexpr int kv_heads() const { return group.quotient(heads); }

  /// Of all heads, padding included.
  [[nodiscard]] constexpr Offset query_rows() const {
    return Offset{queries.entries} * queries.tokens * heads;
  }

  /// Whether finding a sequence reads memory.
  [[nodiscard]] constexpr bool has_lengths() const {
    return queries.has_lengths() || keys.has_lengths() || total_keys;
  }

  /// Every query row belongs to one segment. The segments are the sequences and, if the queries
  /// are packed, two that are all padding: the rows before the first and after the last sequence.
  [[nodiscard]] constexpr int segments() const { return queries.starts ? size + 2 : size; }

  [[nodiscard]] constexpr Span query_span(int segment) const {
    if (segment < size) return queries[segment];
    const int edge = queries.start(segment == size ? 0 : size);
    if (segment == size) return {.capacity = edge};
    return {.first_row = edge, .capacity = queries.tokens - edge};
  }

  constexpr Sequence operator[](int segment) const {
    if (segment >= size) return {.queries = query_span(segment)};
    Sequence sequence{.index = segment, .queries = queries[segment], .keys = keys[segment]};
    const int total =
        total_keys ? total_keys.clamped_at(segment, kMaxTokens) : sequence.keys.length;
    sequence.offset = total - sequence.queries.length;
    return sequence;
  }

  /// The sequence that a row of q belongs to or, if the row is in none, one that is next to it.
  [[nodiscard]] constexpr Sequence sequence_at(int entry, int token) const {
    if (size == 0) return {};
    const auto start_of = [&](int sequence) { return queries.start(sequence); };
    return (*this)[queries.starts ? last_at_or_before(token, size, start_of) : entry];
  }
};

}  // namespace onepass
