// A block finds its own share of a split batch from the lengths, with no plan in memory.
#pragma once

#include "cuda/kernels/common/team.cuh"
#include "cuda/kernels/decode_params.cuh"

namespace onepass::cuda {

/// Some of a block's pieces, in shared memory. Their order does not change any result.
template <int kCapacity>
struct PieceList {
  union {
    Piece at[kCapacity];
    Words<4> chunks[kCapacity * sizeof(Piece) / 16];
  };
  int requests;
};

/// Each thread of the team measures a few runs, a running sum places them on the line, and the
/// threads whose runs meet the block's share list the pieces.
class Share {
 public:
  /// If the prefill kernel runs beside this one, `prefill_cost` is the units of cost that one pair
  /// of a query and a key takes it.
  Share(const SplitPlanner& planner, float prefill_cost)
      : planner_(planner), prefill_cost_(prefill_cost) {}

  [[nodiscard]] bool is_done() const { return is_done_; }

  /// Lists as many of the pieces that are left as fit, and returns how many. No thread may still be
  /// reading the list.
  template <int kCapacity, typename Team>
  int fill(PieceList<kCapacity>& list, Team& team) {
    if (!any_lane(planner_.plan.has_groups())) phase_ = Phase::kOwnKeys;
    const int each = ceil_div(planner_.runs(phase_), Team::size());
    const Range runs{.begin = Team::rank() * each,
                     .end = lesser((Team::rank() + 1) * each, planner_.runs(phase_))};
    if (Team::rank() == 0) list.requests = 0;
    if (share_ > 0) Team::sync();

    // Measuring and listing are one loop, so that a run is looked up in one place, and most often
    // only once.
    Totals own;
    Piece whole;
    int looked_up = -1;
    if (share_ == 0) run_ = runs.begin;
#pragma unroll 1
    for (bool measuring = share_ == 0;; measuring = false) {
#pragma unroll 1
      for (; run_ < runs.end; ++run_) {
        if (looked_up != run_) whole = planner_.whole_run(phase_, run_);
        looked_up = run_;
        if (measuring) {
          measure(whole, own);
        } else if (!list_run(whole, list)) {
          break;
        }
      }
      if (!measuring) break;
      place(own, team);
      share_ = uniform(share_);
      run_ = meets_share(own.cost) ? runs.begin : runs.end;
    }
    Team::sync();
    const int requests = uniform(list.requests);
    if (requests <= kCapacity) {
      is_done_ = phase_ == Phase::kOwnKeys;
      phase_ = Phase::kOwnKeys;
      share_ = 0;
    }
    return lesser(requests, kCapacity);
  }

 private:
  static constexpr int kMaxCost = 1 << 30;
  static constexpr int kMaxPrefill = 1 << 22;

  struct Totals {
    int cost = 0;
    int dearest = 0;
    int prefill = 0;
  };

  static int saturated(Offset cost) { return static_cast<int>(lesser<Offset>(cost, kMaxCost)); }

  [[nodiscard]] int share_begin() const {
    return saturated(Offset{planner_.team_size.quotient(block_index())} * share_);
  }

  /// Whether `cost` from `start_` on meets the share. Only bad lengths can fill the whole line, and
  /// nothing is done for them.
  [[nodiscard]] bool meets_share(int cost) const {
    return share_ < kMaxCost && start_ + cost > share_begin() && start_ - share_ < share_begin();
  }

  void measure(const Piece& whole, Totals& own) const {
    const TaskRun run = planner_.tasks_of(whole);
    own.cost = saturated(own.cost + Offset{run.tasks} * run.cost);
    if (run.tasks > 0) {
      own.dearest = greater(own.dearest, run.cost);
    } else if (phase_ == Phase::kOwnKeys) {
      // Each of a prefill's queries sees its own share of the new keys, on average a half.
      const auto queries = static_cast<float>(whole.sequence.queries.length);
      const float keys = maximum(static_cast<float>(whole.keys.size()) - queries / 2, 0);
      const float seen = lesser(keys, static_cast<float>(planner_.visibility.left));
      const auto cost = lesser<float>(prefill_cost_ * queries * seen, kMaxPrefill);
      own.prefill = lesser(own.prefill + static_cast<int>(cost), kMaxPrefill);
    }
  }

  template <typename Team>
  void place(const Totals& own, Team& team) {
    const int through = running_sum_of_lanes(own.cost, kMaxCost);
    Totals all;
    start_ = through - own.cost;
    const int own_warp = Team::warp();
    team.gather(
        Totals{through, -least_of_lanes(-own.dearest), sum_of_lanes(own.prefill)},
        [&](int warp, const Totals& part) {
          if (warp == own_warp) start_ += all.cost;
          all = {.cost = static_cast<int>(lesser<unsigned>(0U + all.cost + part.cost, kMaxCost)),
                 .dearest = greater(all.dearest, part.dearest),
                 .prefill = all.prefill + part.prefill};
        });
    share_ =
        all.cost == kMaxCost ? kMaxCost : planner_.share(all.cost, all.dearest, teams_for(all));
  }

  /// Returns false if the list is full.
  template <int kCapacity>
  bool list_run(const Piece& whole, PieceList<kCapacity>& list) {
    const TaskRun run = planner_.tasks_of(whole);
    if (task_ == 0 && run.tasks > 1) task_ = greater(share_begin() - start_, 0) / run.cost;
#pragma unroll 1
    for (; task_ < run.tasks && start_ + task_ * run.cost - share_ < share_begin(); ++task_) {
      const int start = start_ + task_ * run.cost;
      const Range teams = planner_.teams_of(start, run.cost, share_);
      if (!teams.contains(planner_.team_size.quotient(block_index()))) continue;
      const int slot = fetch_and_increment_shared(&list.requests);
      if (slot >= kCapacity) return false;
      list.at[slot] = planner_.piece(whole, task_, {start, share_, teams, block_index()});
    }
    start_ += run.tasks * run.cost;
    task_ = 0;
    return true;
  }

  /// Decode is bound by memory and prefill by arithmetic, so they are given multiprocessors in
  /// proportion to their work, and run side by side. The blocks left without a share make room.
  [[nodiscard]] int teams_for(const Totals& all) const {
    const int teams = planner_.team_size.quotient(block_count());
    if (all.prefill == 0) return teams;
    const auto cost = static_cast<float>(all.cost);
    const float fraction = cost * reciprocal(cost + static_cast<float>(all.prefill));
    return clamped(static_cast<int>(fraction * static_cast<float>(teams) + 0.75F), 1, teams);
  }

  const SplitPlanner& planner_;
  float prefill_cost_;
  Phase phase_ = Phase::kSharedKeys;
  int share_ = 0;  ///< 0 until the runs are measured.
  bool is_done_ = false;
  int run_ = 0;  ///< With `task_`, the next task that this thread looks at.
  int task_ = 0;
  int start_ = 0;  ///< Of `run_`, on the line.
};

}  // namespace onepass::cuda
