// Which keys a query sees.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/range.hpp"

namespace onepass {

/// Causal, sliding-window and chunked masks as one rule. Each query sees one run of keys, and both
/// ends of that run move only forward from one query to the next.
struct Visibility {
  static constexpr int kUnbounded = kMaxTokens;

  int left = kUnbounded;   ///< Keys seen before the query's position.
  int right = kUnbounded;  ///< Keys seen after it.
  Divisor chunk = 0;
  bool top_left = false;
  /// Key `j` is at position `j * world_size + rank`.
  Divisor world_size = 1;
  int rank = 0;

  /// The key that `query` is level with. It is negative for queries that precede every key.
  [[nodiscard]] constexpr int position(const Sequence& sequence, int query) const {
    return top_left ? query : query + sequence.offset;
  }

  /// The keys that `query`, which must be in use, sees.
  [[nodiscard]] constexpr Range keys_of(const Sequence& sequence, int query) const {
    const int level = position(sequence, query);
    Range keys{.begin = level - left, .end = level + right + 1};
    if (chunk > 0) {
      const int start = level < 0 ? -chunk : level - chunk.remainder(level);
      keys = {.begin = greater(keys.begin, start), .end = lesser(keys.end, start + chunk)};
    }
    return {.begin = keys_before(sequence, keys.begin), .end = keys_before(sequence, keys.end)};
  }

  /// How many of the keys held here have a position before `position`.
  [[nodiscard]] constexpr int keys_before(const Sequence& sequence, int position) const {
    const int count = greater(position - rank, 0);
    return lesser(world_size == 1 ? count : world_size.pieces(count), sequence.keys.length);
  }

  /// The queries that see `key`, which must be in use. The keys must not be interleaved.
  [[nodiscard]] constexpr Range queries_of(const Sequence& sequence, int key) const {
    Range levels{.begin = key - right, .end = key + left + 1};
    if (chunk > 0) {
      const int start = key - chunk.remainder(key);
      levels = {.begin = greater(levels.begin, start), .end = lesser(levels.end, start + chunk)};
    }
    const int first_level = position(sequence, 0);
    return {.begin = clamped(levels.begin - first_level, 0, sequence.queries.length),
            .end = clamped(levels.end - first_level, 0, sequence.queries.length)};
  }

  /// What a run of queries sees. Padding rows in the run are left out.
  struct Reach {
    Range any;  ///< No query sees a key outside this range.
    Range all;  ///< Every query sees these keys, so they need no mask.
  };

  [[nodiscard]] constexpr Reach reach(const Sequence& sequence, Range queries) const {
    queries.end = lesser(queries.end, sequence.queries.length);
    if (queries.empty()) return {};
    const Range first = keys_of(sequence, queries.begin);
    const Range last = keys_of(sequence, queries.end - 1);
    return {.any = {.begin = first.begin, .end = last.end},
            .all = {.begin = last.begin, .end = first.end}};
  }
};

}  // namespace onepass
