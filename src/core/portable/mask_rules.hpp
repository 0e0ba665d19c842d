// The patterns of `onepass/masks.hpp`, each as two functions: whether one query sees one key, and
// how much of a tile is seen.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/table.hpp"

namespace onepass {

/// `kPartial` is never wrong, only slower.
enum class Coverage : unsigned char { kHidden, kPartial, kFull };

constexpr Coverage coverage_of(bool any_seen, bool all_seen) {
  if (!any_seen) return Coverage::kHidden;
  return all_seen ? Coverage::kFull : Coverage::kPartial;
}

/// Scores from `first` on. Neither count is 0.
struct Patch {
  Place first;
  int query_count = 0;
  int key_count = 0;

  [[nodiscard]] constexpr Range queries() const { return {first.query, first.query + query_count}; }
  [[nodiscard]] constexpr Range keys() const { return {first.key, first.key + key_count}; }
};

enum class PatternKind : int {
  kNone,
  // These three are first painted as bits.
  kBoolean,
  kBlockLists,
  kBlocksAndColumns,

  kDocuments,
  kPrefix,
  kTree,
  kIntervals,
};

struct PatternView {
  PatternKind kind = PatternKind::kNone;
  Table tables[4];         ///< In the order of the pattern's fields.
  Divisor head_group = 1;  ///< Query heads for each of the tables' heads.

  /// (batch, heads, words of 32 cells along the keys, cells along the queries). In this order, a
  /// warp's loads are neighbours whether its rows are queries or keys.
  Table bits;
  Divisor cell_queries = 1;
  Divisor cell_keys = 1;
  int run_keys = 1;  ///< Of each of `kBlocksAndColumns`' blocks.
};

struct NoRule {
  const PatternView& pattern;

  [[nodiscard]] static bool sees(const Place& /*at*/) { return true; }
  [[nodiscard]] static Coverage coverage(const Patch& /*patch*/) { return Coverage::kFull; }
};

/// Bits that stand for blocks.
struct CellRule {
  const PatternView& pattern;

  [[nodiscard]] bool sees(const Place& at) const {
    const int cell = pattern.cell_keys.quotient(at.key);
    return (word(at, cell / 32, pattern.cell_queries.quotient(at.query)) >> cell % 32 & 1) != 0;
  }

  [[nodiscard]] Coverage coverage(const Patch& patch) const {
    const Range cells{pattern.cell_keys.quotient(patch.first.key),
                      pattern.cell_keys.pieces(patch.keys().end)};
    const int last_row = pattern.bits.size(-1) - 1;
    const int first = lesser(pattern.cell_queries.quotient(patch.first.query), last_row);
    const int last = lesser(pattern.cell_queries.quotient(patch.queries().end - 1), last_row);
    unsigned seen = 0;
    unsigned unseen = 0;
    for (int index = cells.begin / 32; index * 32 < cells.end; ++index) {
      const unsigned wanted = cells.bits_from(index * 32);
      for (int row = first; row <= last && (seen == 0 || unseen == 0); ++row) {
        const unsigned bits = word(patch.first, index, row);
        seen |= bits & wanted;
        unseen |= ~bits & wanted;
      }
    }
    return coverage_of(seen != 0, unseen == 0);
  }

  [[nodiscard]] unsigned word(const Place& at, int index, int row) const {
    return pattern.bits.at<unsigned>(at.batch, pattern.head_group.quotient(at.head), index, row);
  }
};

/// Bits that stand for single keys, so that one load decides 32.
struct BitRule : CellRule {
  /// `at.key` is a multiple of 32.
  [[nodiscard]] unsigned sees_32_keys(const Place& at) const {
    return word(at, at.key >> 5, pattern.cell_queries.quotient(at.query));
  }

  // NOLINTNEXTLINE(bugprone-derived-method-shadowing-base-method): rules are chosen by type.
  [[nodiscard]] bool sees(const Place& at) const {
    return (sees_32_keys(at) >> (at.key & 31) & 1) != 0;
  }
};

struct DocumentRule {
  const PatternView& pattern;

  [[nodiscard]] bool sees(const Place& at) const { return id_of_query(at, 0) == id_of_key(at, 0); }

  [[nodiscard]] Coverage coverage(const Patch& patch) const {
    const auto queries = ids(patch.query_count, [&](int i) { return id_of_query(patch.first, i); });
    const auto keys = ids(patch.key_count, [&](int i) { return id_of_key(patch.first, i); });
    return coverage_of(queries.least <= keys.greatest && keys.least <= queries.greatest,
                       queries.least == keys.greatest && keys.least == queries.greatest);
  }

  struct Extremes {
    Offset least;
    Offset greatest;
  };

  template <typename IdOf>
  static Extremes ids(int count, IdOf id_of) {
    Extremes found{id_of(0), id_of(0)};
    for (int i = 1; i < count; ++i) {
      found = {lesser(found.least, id_of(i)), greater(found.greatest, id_of(i))};
    }
    return found;
  }

  [[nodiscard]] Offset id_of_key(const Place& at, int further) const {
    return pattern.tables[0].integer(at.batch, at.key + further);
  }

  [[nodiscard]] Offset id_of_query(const Place& at, int further) const {
    const bool has_own = static_cast<bool>(pattern.tables[1]);
    return pattern.tables[has_own ? 1 : 0].integer(at.batch,
                                                   (has_own ? at.query : at.position) + further);
  }
};

struct PrefixRule {
  const PatternView& pattern;

  [[nodiscard]] bool sees(const Place& at) const {
    return at.key < greater<Offset>(at.position + 1, pattern.tables[0].integer(at.batch));
  }

  [[nodiscard]] Coverage coverage(const Patch& patch) const {
    Place easiest = patch.first;
    Place hardest = patch.first;
    easiest.position += patch.query_count - 1;
    hardest.key += patch.key_count - 1;
    return coverage_of(sees(easiest), sees(hardest));
  }
};

struct TreeRule {
  const PatternView& pattern;

  [[nodiscard]] bool sees(const Place& at) const {
    const int wanted = at.key - (at.position - at.query);
    Offset node = at.query;
    // A parent that is not an earlier node makes a root, so the walk always ends.
    while (wanted >= 0 && node > wanted) {
      const Offset parent = pattern.tables[0].integer(at.batch, static_cast<int>(node));
      node = parent < node ? parent : -1;
    }
    return wanted < 0 || node == wanted;
  }

  [[nodiscard]] static Coverage coverage(const Patch& patch) {
    const int first_node = patch.first.position - patch.first.query;
    return coverage_of(patch.first.key < patch.first.position + patch.query_count,
                       patch.keys().end <= first_node);
  }
};

struct IntervalRule {
  const PatternView& pattern;

  [[nodiscard]] bool sees(const Place& at) const {
    const Range first = hidden(at, 0);
    const Range second = hidden(at, 1);
    return !first.contains(at.query) && !second.contains(at.query);
  }

  [[nodiscard]] Coverage coverage(const Patch& patch) const {
    bool any_seen = false;
    bool any_hidden = false;
    constexpr int kAtOnce = 4;  // So that a GPU has many loads under way.
    Place at = patch.first;
    for (int key = at.key; key < patch.keys().end && !(any_seen && any_hidden); key += kAtOnce) {
      for (int further = 0; further < kAtOnce; ++further) {
        at.key = lesser(key + further, patch.keys().end - 1);
        const Range first = hidden(at, 0);
        const Range second = hidden(at, 1);
        any_seen |= !first.contains(patch.queries()) && !second.contains(patch.queries());
        any_hidden |= first.overlaps(patch.queries()) || second.overlaps(patch.queries());
      }
    }
    return coverage_of(any_seen, !any_hidden);
  }

  [[nodiscard]] Range hidden(const Place& at, int run) const {
    const auto bound = [&](int index, int absent) {
      // An absent table is read as the first, so that no load waits for a branch.
      const bool is_given = static_cast<bool>(pattern.tables[index]);
      const Offset query = pattern.tables[is_given ? index : 0].integer(
          at.batch, pattern.head_group.quotient(at.head), at.key);
      return is_given ? static_cast<int>(clamped<Offset>(query, 0, kMaxTokens)) : absent;
    };
    return {.begin = bound(2 * run, 0), .end = bound(2 * run + 1, run == 0 ? kMaxTokens : 0)};
  }
};

/// Calls `body(rule, name)` with the pattern's rule, and the name of its type.
template <typename Body>
auto with_rule(const PatternView& pattern, Body body) {
  switch (pattern.kind) {
    case PatternKind::kNone:
      return body(NoRule{pattern}, "NoRule");
    case PatternKind::kDocuments:
      return body(DocumentRule{pattern}, "DocumentRule");
    case PatternKind::kPrefix:
      return body(PrefixRule{pattern}, "PrefixRule");
    case PatternKind::kTree:
      return body(TreeRule{pattern}, "TreeRule");
    case PatternKind::kIntervals:
      return body(IntervalRule{pattern}, "IntervalRule");
    default:
      if (pattern.cell_keys == 1) return body(BitRule{{pattern}}, "BitRule");
      return body(CellRule{pattern}, "CellRule");
  }
}

}  // namespace onepass
