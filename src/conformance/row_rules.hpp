// What the mask, the bias, dropout and the caller's functions mean for one query row, as the public
// headers define them. On purpose it shares no logic with the mask rules or the tiles.
#pragma once

#include <algorithm>
#include <cmath>
#include <limits>
#include <optional>
#include <variant>
#include <vector>

#include "conformance/functions.hpp"
#include "conformance/operands.hpp"
#include "core/portable/dropout.hpp"

namespace onepass::conformance {

class RowRules {
 public:
  RowRules(const SequenceLayout& layout, Index query, Index head)
      : problem_(layout.problem()),
        sequence_(layout.index()),
        head_(head),
        query_(query),
        position_(layout.query_position(query)),
        score_function_(source_of(problem_.score_function.body)),
        derivative_(source_of(problem_.score_function.derivative)),
        seen_(layout.keys().length, 1) {
    std::visit([this](const auto& pattern) { apply(pattern); }, problem_.mask.pattern);
    const Function& function = problem_.mask.function;
    const Source source = source_of(function.body);
    keep_if([&](Index key) {
      return conformance::sees(problem_.mask, position_, layout.key_position(key)) &&
             (source.evaluate == nullptr || source.evaluate(scope_of(function, key, 0)) != 0) &&
             bias(key) != -std::numeric_limits<double>::infinity();
    });
    if (const Dropout& dropout = problem_.dropout; dropout.rate > 0 && dropout.seed) {
      const Offset seed = integer_of(*dropout.seed, 0);
      const auto chances = static_cast<unsigned>(std::lround(dropout.rate * 65536.0));
      stream_.emplace(DropoutRule{.seed = &seed, .dropped_chances = chances},
                      static_cast<int>(sequence_ * heads_of(problem_.q) + head));
    }
  }

  [[nodiscard]] bool sees(Index key) const { return seen_[key] != 0; }

  [[nodiscard]] double bias(Index key) const {
    return problem_.bias ? bias_slope() * entry_of(*problem_.bias, {sequence_, head_, query_, key})
                         : 0;
  }

  [[nodiscard]] double bias_slope() const {
    if (problem_.max_bias == 0) return 1;
    const double power = std::exp2(std::floor(std::log2(heads_of(problem_.q))));
    const auto head = static_cast<double>(head_);
    const double place = head < power ? head + 1 : head - power + 0.5;
    return std::exp2(-problem_.max_bias * place / power);
  }

  /// What dropout multiplies the key's probability by.
  [[nodiscard]] double kept(Index key) const {
    if (!stream_) return 1;
    const bool is_kept = stream_->keeps(static_cast<int>(query_), static_cast<int>(key));
    return is_kept ? 1 / (1.0 - problem_.dropout.rate) : 0;
  }

  /// The score function's result.
  [[nodiscard]] double changed(double score, Index key) const {
    if (score_function_.evaluate == nullptr) return score;
    return score_function_.evaluate(scope_of(problem_.score_function, key, score));
  }

  [[nodiscard]] double derivative(double score, Index key) const {
    if (derivative_.evaluate == nullptr) return 1;
    return derivative_.evaluate(scope_of(problem_.score_function, key, score));
  }

 private:
  void apply(std::monostate /*none*/) {}

  void apply(const BooleanMask& mask) {
    const Index head = head_in(mask.keep, -3);
    const Index row = query_ / mask.block.queries;
    keep_if([&](Index key) {
      return entry_of(mask.keep, {sequence_, head, row, key / mask.block.keys}) != 0;
    });
  }

  void apply(const BlockLists& mask) {
    std::ranges::fill(seen_, 0);
    for (const std::optional<IndexLists>& lists : {std::optional(mask.blocks), mask.more_blocks}) {
      if (lists) show_listed(*lists, mask.block, mask.block.keys, mask.block.keys);
    }
  }

  void apply(const BlocksAndColumns& mask) {
    std::ranges::fill(seen_, 0);
    show_listed(mask.blocks, mask.block, 1, mask.block.keys);
    show_listed(mask.columns, mask.block, 1, 1);
  }

  void apply(const Documents& mask) {
    const double own = mask.query_ids ? entry_of(*mask.query_ids, {sequence_, query_})
                                      : entry_of(mask.ids, {sequence_, position_});
    keep_if([&](Index key) { return entry_of(mask.ids, {sequence_, key}) == own; });
  }

  void apply(const PrefixLm& mask) {
    const auto length = static_cast<Index>(entry_of(mask.lengths, {sequence_}));
    keep_if([&](Index key) { return key < length || key <= position_; });
  }

  void apply(const Tree& mask) {
    const Index first_node = position_ - query_;
    keep_if([&](Index key) { return key < first_node; });
    for (Index node = query_; node >= 0;) {
      show(first_node + node, 1);
      node = static_cast<Index>(entry_of(mask.parents, {sequence_, node}));
    }
  }

  void apply(const Intervals& mask) {
    const Index head = head_in(mask.begin, -2);
    const auto query = static_cast<double>(query_);
    keep_if([&](Index key) {
      const auto bound = [&](const std::optional<Tensor>& bounds, double absent) {
        return bounds ? entry_of(*bounds, {sequence_, head, key}) : absent;
      };
      const bool in_first = bound(mask.begin, 0) <= query && query < bound(mask.end, query + 1);
      return !in_first &&
             (query < bound(mask.second_begin, 0) || query >= bound(mask.second_end, 0));
    });
  }

  template <typename Predicate>
  void keep_if(const Predicate& predicate) {
    for (Index key = 0; key < std::ssize(seen_); ++key) {
      if (seen_[key] != 0 && !predicate(key)) seen_[key] = 0;
    }
  }

  void show(Index first, Index count) {
    const Index end = std::min<Index>(first + count, std::ssize(seen_));
    for (Index key = std::max<Index>(first, 0); key < end; ++key) seen_[key] = 1;
  }

  /// An entry `i` shows `count` keys from `i * unit` on.
  void show_listed(const IndexLists& lists, BlockShape block, Index unit, Index count) {
    const Index head = head_in(lists.counts, -2);
    const Index row = query_ / block.queries;
    const auto entries = static_cast<Index>(entry_of(lists.counts, {sequence_, head, row}));
    for (Index i = 0; i < entries; ++i) {
      show(static_cast<Index>(entry_of(lists.indices, {sequence_, head, row, i})) * unit, count);
    }
  }

  /// `axis` counts back from the last.
  [[nodiscard]] Index head_in(const Tensor& table, int axis) const {
    const Index heads = table.rank + axis < 0 ? 1 : table.shape[table.rank + axis];
    return head_ * heads / heads_of(problem_.q);
  }

  [[nodiscard]] Scope scope_of(const Function& function, Index key, double score) const {
    const auto lookup = [&](std::size_t i) {
      return Lookup{i < function.tensors.size() ? &function.tensors[i].tensor : nullptr};
    };
    return {static_cast<int>(sequence_),
            static_cast<int>(head_),
            static_cast<int>(query_),
            static_cast<int>(key),
            static_cast<int>(position_),
            score,
            lookup(0),
            lookup(1)};
  }

  const Problem& problem_;
  Index sequence_;
  Index head_;
  Index query_;
  Index position_;
  Source score_function_;
  Source derivative_;
  std::vector<char> seen_;
  std::optional<DropoutStream> stream_;
};

}  // namespace onepass::conformance
