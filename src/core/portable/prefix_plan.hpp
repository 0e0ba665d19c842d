// The contents of a plan: groups of decoding sequences that start with the same pages.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/range.hpp"

namespace onepass {

/// Sequences that read their first keys together.
struct PrefixGroup {
  int source = 0;  ///< A sequence whose pages hold those keys.
  int keys = 0;    ///< Every query of the group sees them all, unless it has a window or chunks.
  int tokens = 0;  ///< The most query rows of one member.
  Range members;   ///< Places in the plan's list of members.
};

/// A view of a plan's words. The caller owns them and may have spoilt them, so all that is read is
/// clamped to the batch.
template <typename Word>
class PrefixPlan {
 public:
  /// Longer queries have enough rows of their own to pay for their keys.
  static constexpr int kMaxTokens = 8;
  /// The search compares every pair of sequences, so larger batches get no groups.
  static constexpr int kMaxSequences = 1024;

  /// Arrays of one word for each sequence, after one that says whether there is any group.
  enum Field : unsigned char {
    kGroupOf,  // By sequence: its group, or -1.
    kPlace,    // By sequence: where it is in the list of members.
    kMember,   // The members of all groups, one group after another.
    kSource,   // By group, as the fields of `PrefixGroup`. Most groups have no members.
    kKeys,
    kTokens,
    kFirstMember,
    kEndMember,
    kChoice,  // By sequence, for the search alone.
    kCommonKeys,
    kFields
  };

  static constexpr Offset words(Offset sequences) { return 1 + kFields * sequences; }

  constexpr PrefixPlan() = default;
  constexpr PrefixPlan(Word* words, int sequences) : words_(words), sequences_(sequences) {}

  [[nodiscard]] constexpr Word& at(Field field, int index) const {
    return words_[1 + Offset{field} * sequences_ + index];
  }

  constexpr explicit operator bool() const { return words_ != nullptr; }
  [[nodiscard]] constexpr bool has_groups() const { return words_ != nullptr && words_[0] != 0; }
  constexpr void set_has_groups(bool any) const { words_[0] = any ? 1 : 0; }

  /// -1 if the sequence shares nothing.
  [[nodiscard]] constexpr int group_of(int sequence) const {
    return clamped(at(kGroupOf, sequence), -1, sequences_ - 1);
  }

  [[nodiscard]] constexpr PrefixGroup group(int index) const {
    return {.source = clamped(at(kSource, index), 0, sequences_ - 1),
            .keys = clamped(at(kKeys, index), 0, onepass::kMaxTokens),
            .tokens = clamped(at(kTokens, index), 1, kMaxTokens),
            .members = {.begin = clamped(at(kFirstMember, index), 0, sequences_),
                        .end = clamped(at(kEndMember, index), 0, sequences_)}};
  }

  constexpr void set_group(int index, const PrefixGroup& group) const {
    at(kSource, index) = group.source;
    at(kKeys, index) = group.keys;
    at(kTokens, index) = group.tokens;
    at(kFirstMember, index) = group.members.begin;
    at(kEndMember, index) = group.members.end;
  }

  [[nodiscard]] constexpr int member(int place) const {
    return clamped(at(kMember, place), 0, sequences_ - 1);
  }

 private:
  Word* words_ = nullptr;
  int sequences_ = 0;
};

}  // namespace onepass
