// Where each sequence's rows lie. Dense and packed tensors differ here and nowhere else.
#pragma once

#include "core/portable/divisor.hpp"
#include "core/portable/range.hpp"
#include "core/portable/views.hpp"

namespace onepass {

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

  /// Lengths on a GPU cannot be validated, so they are clamped: a span never leaves its tensor.
  constexpr Span operator[](int sequence) const {
    Span span{.batch = sequence, .length = tokens, .capacity = tokens};
    if (starts) {
      const int begin = start(sequence);
      const int rows = greater(start(sequence + 1) - begin, 0);
      span = {.first_row = begin, .length = rows, .capacity = rows};
    }
    if (used) span.length = used.clamped_at(sequence, span.capacity);
    return span;
  }

  [[nodiscard]] constexpr int start(int sequence) const {
    return starts.clamped_at(sequence, tokens);
  }
};

struct Sequence {
  int index = 0;
  Span queries;
  Span keys;
};

struct Batch {
  int size = 0;
  Divisor heads = 0;
  Divisor group = 1;  ///< Query heads for each KV head.
  Sequences queries;
  Sequences keys;

  [[nodiscard]] constexpr int kv_heads() const { return group.quotient(heads); }

  /// Every query row belongs to one segment. The segments are the sequences and, if the queries
  /// are packed, two that are all padding: the rows before the first and after the last sequence.
  [[nodiscard]] constexpr int segments() const { return queries.starts ? size + 2 : size; }

  [[nodiscard]] constexpr Span query_span(int segment) const {
    if (segment < size) return queries[segment];
    if (segment == size) return {.capacity = queries.start(0)};
    const int end = queries.start(size);
    return {.first_row = end, .capacity = queries.tokens - end};
  }

  constexpr Sequence operator[](int segment) const {
    if (segment >= size) return {.queries = query_span(segment)};
    return {.index = segment, .queries = queries[segment], .keys = keys[segment]};
  }
};

}  // namespace onepass
