// Finds shared prefixes from the page table alone.
//
// Both steps are written for a team of threads that call them together. A team has `rank()`,
// `size()`, and `sum(value)` and `least(value)` over all its threads.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/prefix_plan.hpp"

namespace onepass {

class PrefixSearch {
 public:
  using Plan = PrefixPlan<int>;

  constexpr PrefixSearch(const Batch& batch, int* plan) : batch_(batch), plan_(plan, batch.size) {}

  /// Step one, for each sequence, in any order. A sequence may share a short prefix with many and a
  /// long one with few. It compares pages with all others at a ladder of depths, chooses the depth
  /// that saves it the most reading, and checks page by page how much it has in common with the
  /// first sequence that matched there.
  template <typename Team>
  constexpr void choose(int sequence, Team& team) const {
    const int own_keys = batch_.size <= Plan::kMaxSequences ? shareable_keys(sequence) : 0;
    int matches[kLevels] = {};
    int first_match[kLevels] = {};
    for (int& first : first_match) first = sequence;
    for (int other = team.rank(); own_keys > 0 && other < batch_.size; other += team.size()) {
      const int keys = lesser(own_keys, shareable_keys(other));
      for (int level = 0; level < kLevels; ++level) {
        if (depth(level) > keys || !same_page(sequence, other, page_before(depth(level)))) continue;
        ++matches[level];
        first_match[level] = lesser(first_match[level], other);
      }
    }

    int best_saving = 0;
    int best_level = 0;
    int first = sequence;
    for (int level = 0; level < kLevels; ++level) {
      if (depth(level) > own_keys) continue;
      const int saving = depth(level) - depth(level) / team.sum(matches[level]);
      if (saving <= best_saving) continue;
      best_saving = saving;
      best_level = level;
      first = first_match[level];
    }

    const int source = team.least(first);
    const int keys = best_saving > 0 ? common_keys(sequence, source, team) : 0;
    if (team.rank() != 0) return;
    if (sequence == 0) plan_.set_has_groups(false);
    plan_.at(Plan::kChoice, sequence) = keys >= depth(0) ? source * kLevels + best_level : -1;
    plan_.at(Plan::kCommonKeys, sequence) = keys;
  }

  /// Step two, for each sequence, once step one is done for all. Sequences that chose alike form a
  /// group, which is stored under its first member. Members are listed by choice, then by index.
  template <typename Team>
  constexpr void join(int sequence, Team& team) const {
    const int choice = plan_.at(Plan::kChoice, sequence);
    int listed_before = 0;
    int mates_before = 0;
    int mates = 0;
    int first = sequence;
    PrefixGroup group{.source = choice / kLevels, .keys = kMaxTokens};
    for (int other = team.rank(); choice >= 0 && other < batch_.size; other += team.size()) {
      const int others_choice = plan_.at(Plan::kChoice, other);
      if (others_choice >= 0 && others_choice < choice) ++listed_before;
      if (others_choice != choice) continue;
      ++mates;
      if (other < sequence) ++mates_before;
      first = lesser(first, other);
      group.keys = lesser(group.keys, plan_.at(Plan::kCommonKeys, other));
      group.tokens = greater(group.tokens, batch_.queries[other].capacity);
    }
    mates = team.sum(mates);
    first = team.least(first);
    group.keys = team.least(group.keys);
    group.tokens = -team.least(-group.tokens);
    const int begin = team.sum(listed_before);
    const int place = begin + team.sum(mates_before);
    if (team.rank() != 0) return;

    const bool shares = mates > 1;
    if (shares && first == sequence) {
      group.members = {.begin = begin, .end = begin + mates};
      plan_.set_has_groups(true);
    }
    plan_.set_group(sequence, group);
    plan_.at(Plan::kGroupOf, sequence) = shares ? first : -1;
    plan_.at(Plan::kPlace, sequence) = place;
    if (shares) plan_.at(Plan::kMember, place) = sequence;
  }

 private:
  static constexpr int kLevels = 9;

  /// Shorter prefixes than the first cost more to merge than to read again.
  static constexpr int depth(int level) { return 512 << level; }

  /// The keys that come before all of a decoding sequence's queries.
  [[nodiscard]] constexpr int shareable_keys(int index) const {
    const Sequence sequence = batch_[index];
    const bool decodes =
        sequence.queries.length > 0 && sequence.queries.capacity <= Plan::kMaxTokens;
    return decodes ? greater(sequence.offset, 0) : 0;
  }

  [[nodiscard]] constexpr int page_before(int key) const {
    return batch_.pages.size.quotient(key - 1);
  }

  [[nodiscard]] constexpr bool same_page(int a, int b, int page) const {
    return batch_.pages.row(a).low_word(page) == batch_.pages.row(b).low_word(page);
  }

  template <typename Team>
  [[nodiscard]] constexpr int common_keys(int a, int b, Team& team) const {
    const int keys = lesser(shareable_keys(a), shareable_keys(b));
    int common = keys;
    for (int page = team.rank(); page < batch_.pages.size.pieces(keys); page += team.size()) {
      if (!same_page(a, b, page)) common = lesser(common, page * batch_.pages.size);
    }
    return team.least(common);
  }

  const Batch& batch_;
  Plan plan_;
};

}  // namespace onepass
