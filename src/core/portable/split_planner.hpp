// Cuts a batch of short queries into equal shares of keys.
//
// A task is a tile of query rows with all the keys that they see. Tasks are laid end to end on a
// line, by their cost, and each team of workers takes an equal length of it. A task that crosses
// the end of a share falls into pieces, whose results are merged.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/divisor.hpp"
#include "core/portable/prefix_plan.hpp"
#include "core/portable/visibility.hpp"

namespace onepass {

/// Shared prefixes have a line of their own, which is worked through first.
enum class Phase : int { kSharedKeys, kOwnKeys };

/// The tasks of one segment, or of one prefix group. All have the same cost.
struct TaskRun {
  int tasks = 0;
  int cost = 0;
};

/// One worker's part of a task.
struct alignas(16) Piece {
  Sequence sequence;  ///< Whose keys these are.
  int column = 0;     ///< The tile's query heads are `SplitPlanner::heads` from `column * heads`.
  int kv_head = 0;
  /// For own keys, the sequence's rows, counted token by token and head by head. For shared keys,
  /// places in the plan's list of members.
  Range rows;
  int group = -1;       ///< Of the plan, for shared keys.
  int member_rows = 0;  ///< The rows of the tile that each member has. 0 for own keys.
  bool shares = false;  ///< The rows have keys in both phases.
  Range keys;
  int first_key = 0;  ///< `keys.begin`, rounded down to a whole unit.
  Range teams;        ///< The teams that have the task's pieces, in order.
  int index = 0;

  [[nodiscard]] constexpr int tile_rows() const { return rows.size() * greater(member_rows, 1); }
  [[nodiscard]] constexpr bool is_whole() const { return teams.size() == 1 && !shares; }
};

/// The query that a row of a tile stands for.
struct QueryRow {
  Sequence sequence;
  int query = 0;
  int head = 0;
  bool exists = false;    ///< False for a spare row.
  bool is_member = true;  ///< False if a spoilt plan lists a sequence that is not in the group.

  [[nodiscard]] constexpr bool is_used() const { return exists && query < sequence.queries.length; }
};

struct SplitPlanner {
  using Plan = PrefixPlan<const int>;

  Batch batch;
  Visibility visibility;
  Plan plan;
  int max_tokens = kMaxTokens;  ///< Segments with more query rows are left to another kernel.
  int max_member_tokens = 0;    ///< Prefix groups with longer queries are ignored.
  Divisor tile_rows = 1;
  Divisor heads = 1;  ///< Query heads in a column. It divides the group.
  /// The workers of a team take the same keys of neighbouring columns at the same time, so that
  /// together they read whole pages.
  Divisor team_size = 1;
  Divisor passes = 1;      ///< Columns, over the team size.
  Divisor unit = 1;        ///< The keys in one unit of cost.
  int overhead = 0;        ///< What a task costs besides its keys.
  int min_split_cost = 0;  ///< A task that costs no more than this stays whole.

  [[nodiscard]] constexpr int runs(Phase phase) const {
    return phase == Phase::kSharedKeys ? batch.size : batch.segments();
  }

  /// A run's rows and keys, before they are cut into tasks.
  [[nodiscard]] constexpr Piece whole_run(Phase phase, int index) const {
    const bool is_group = phase == Phase::kSharedKeys;
    const bool has_plan = plan.has_groups() && index < batch.size;
    const int own_group = has_plan && !is_group ? plan.group_of(index) : -1;
    const int group_index = is_group ? index : own_group;
    const PrefixGroup group = group_index >= 0 ? plan.group(group_index) : PrefixGroup{};

    Piece piece{.sequence = batch[is_group ? group.source : index]};
    const int tokens = piece.sequence.queries.capacity;
    if (is_group) {
      if (group.tokens <= max_member_tokens) piece.rows = group.members;
      piece.group = index;
      piece.member_rows = group.tokens * heads;
      piece.shares = true;
      piece.keys = {.end = lesser(group.keys, piece.sequence.keys.length)};
      return piece;
    }
    // Who shares follows from the plan alone, so both phases agree on it even if the plan is stale.
    piece.shares = group_index >= 0 && belongs(index, group);
    if (piece.shares || tokens <= max_tokens)
      piece.rows = {.end = (piece.shares ? group.tokens : tokens) * heads};
    set_keys(piece, {.end = tokens}, piece.shares ? group.keys : 0);
    return piece;
  }

  [[nodiscard]] constexpr TaskRun tasks_of(const Piece& whole) const {
    const int keys = greater(whole.keys.end - whole.first_key, 1);
    return {.tasks = tiles_in(whole) * passes, .cost = overhead + unit.pieces(keys)};
  }

  /// The length of a team's share. Shares that would only chip pieces off the dearest tasks are
  /// lengthened to a whole fraction of those.
  [[nodiscard]] constexpr int share(int total_cost, int dearest, int teams) const {
    const int even = greater(ceil_div(total_cost, teams), 1);
    if (even >= dearest) return even;
    if (dearest <= min_split_cost) return dearest;
    // One worker merges all of a task's pieces, so their count should not pass their length by
    // much.
    int least = even;
    while (Offset{4} * least * least < dearest) least *= 2;
    const int fraction = ceil_div(dearest, greater(dearest / least, 1));
    return fraction - least <= overhead + fraction / 32 ? fraction : least;
  }

  /// The teams that work on the task at `start` on the line.
  [[nodiscard]] constexpr Range teams_of(int start, int cost, int share) const {
    const unsigned first = static_cast<unsigned>(start + overhead) / share;
    const unsigned last =
        cost <= min_split_cost ? first : static_cast<unsigned>(start + cost - 1) / share;
    return {.begin = static_cast<int>(first), .end = static_cast<int>(last + 1)};
  }

  /// Where a task lies on the line, and who asks for it.
  struct Place {
    int start;
    int share;
    Range teams;
    int worker;
  };

  /// Requires that the worker's team is one of `teams_of` the task.
  [[nodiscard]] constexpr Piece piece(const Piece& whole, int task, const Place& place) const {
    Piece piece = whole;
    piece.column = passes.remainder(task) * team_size + team_size.remainder(place.worker);
    piece.kv_head = batch.group.quotient(piece.column * heads);
    narrow_to_tile(piece, passes.quotient(task));

    const int team = team_size.quotient(place.worker);
    const Range teams = place.teams;
    piece.teams = teams;
    piece.index = team - teams.begin;
    const auto key_at = [&](int boundary) {
      return piece.first_key + (boundary * place.share - place.start - overhead) * unit;
    };
    if (team + 1 < teams.end) piece.keys.end = lesser(piece.keys.end, key_at(team + 1));
    if (team > teams.begin) piece.keys.begin = piece.first_key = key_at(team);
    return piece;
  }

  [[nodiscard]] constexpr QueryRow row_of(const Piece& piece, int row) const {
    QueryRow result{.sequence = piece.sequence};
    int flat = piece.rows.begin + row;
    if (piece.member_rows > 0 && row < piece.tile_rows()) {
      const int place = piece.rows.begin + row / piece.member_rows;
      const int member = plan.member(place);
      result.sequence = batch[member];
      result.is_member =
          plan.group_of(member) == piece.group && plan.at(Plan::kPlace, member) == place;
      flat = row % piece.member_rows;
    }
    result.query = heads.quotient(flat);
    result.head = piece.column * heads + heads.remainder(flat);
    result.exists = row < piece.tile_rows() && result.is_member &&
                    result.query < result.sequence.queries.capacity;
    return result;
  }

 private:
  /// Whether a sequence reads its first keys with the group that it names.
  [[nodiscard]] constexpr bool belongs(int sequence, const PrefixGroup& group) const {
    const int place = plan.at(Plan::kPlace, sequence);
    return group.members.contains(place) && plan.member(place) == sequence &&
           group.tokens <= max_member_tokens;
  }

  constexpr void set_keys(Piece& piece, Range queries, int not_before) const {
    piece.keys = visibility.reach(piece.sequence, queries).any;
    piece.keys.begin = greater(piece.keys.begin, not_before);
    piece.first_key = unit.quotient(piece.keys.begin) * unit;
  }

  /// In units of `Piece::rows`.
  [[nodiscard]] constexpr int rows_in_tile(const Piece& piece) const {
    return piece.member_rows > 0 ? tile_rows / piece.member_rows : int{tile_rows};
  }

  [[nodiscard]] constexpr int tiles_in(const Piece& piece) const {
    if (piece.member_rows == 0 || piece.rows.empty()) return tile_rows.pieces(piece.rows.size());
    return ceil_div(piece.rows.size(), rows_in_tile(piece));
  }

  constexpr void narrow_to_tile(Piece& piece, int turn) const {
    const int tiles = tiles_in(piece);
    if (tiles == 1) return;
    // Taken from both ends in turn, the tiles of a causal mask make pairs of equal cost.
    const int tile = turn % 2 == 0 ? tiles - 1 - turn / 2 : turn / 2;
    const int begin = piece.rows.begin + tile * rows_in_tile(piece);
    piece.rows = {.begin = begin, .end = lesser(begin + rows_in_tile(piece), piece.rows.end)};
    if (piece.member_rows > 0) return;
    set_keys(piece, {.begin = heads.quotient(begin), .end = heads.pieces(piece.rows.end)}, 0);
  }
};

}  // namespace onepass
