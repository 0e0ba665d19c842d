// Seeded property tests of `SplitPlanner`, against brute force.
#include "core/portable/split_planner.hpp"

#include <gmock/gmock.h>

#include <algorithm>
#include <map>
#include <set>
#include <tuple>
#include <vector>

#include "conformance/fixture.hpp"
#include "conformance/operands.hpp"
#include "conformance/random.hpp"
#include "core/call.hpp"
#include "onepass/plan.hpp"

namespace onepass::conformance {
namespace {

constexpr int kSeeds = 300;

Case small_case(Random& random, bool with_prefixes) {
  const int batch = random.between(with_prefixes ? 2 : 1, 6);
  const int kv_heads = random.between(1, 3);
  Case result{.queries = {.used = std::vector<int>(batch),
                          .packed = random.one_in(2),
                          .padding = random.pick({0, 0, 2}),
                          .rows_before = random.pick({0, 3}),
                          .rows_after = random.pick({0, 20})},
              .keys = cached(std::vector<int>(batch)),
              .heads = kv_heads * random.pick({1, 2, 3, 4}),
              .kv_heads = kv_heads,
              .head_dim = 1,
              .value_dim = 1,
              .mask = {.causal = random.one_in(2), .window_right = random.pick({-1, 0, 2})}};
  for (int& used : result.queries.used) used = random.pick({0, 1, 1, 1, 2, 5, 12});
  for (int& used : result.keys.used) used = random.between(0, random.pick({5, 200}));
  if (!with_prefixes) {
    result.mask.window_left = random.pick({-1, random.between(0, 90)});
    result.mask.chunk = random.pick({0, 0, random.between(1, 90)});
    result.mask.alignment = random.pick({Alignment::kBottomRight, Alignment::kTopLeft});
    return result;
  }
  result.cache = {.page_size = random.pick({1, 16}), .prefixes = {{.keys = 512}, {.keys = 560}}};
  result.plan = Planning::kFresh;
  for (int i = 0; i < batch; ++i) {
    if (random.one_in(5)) continue;
    Prefix& prefix = result.cache.prefixes[random.one_in(3) ? 1 : 0];
    prefix.sequences.push_back(i);
    result.keys.used[i] += prefix.keys + result.queries.used[i];
  }
  std::erase_if(result.cache.prefixes, [](const Prefix& each) { return each.sequences.empty(); });
  return result;
}

/// A task's place on its phase's line, and the pieces that all workers took of it.
struct Task {
  Phase phase = Phase::kOwnKeys;
  int cost = 0;
  std::map<int, Piece> pieces;  ///< By worker.
};

/// A small problem, a planner for it with random sizes, and the tasks that result.
struct Sample {
  Sample(int seed, bool with_prefixes)
      : random(seed), description(small_case(random, with_prefixes)), fixture(description) {
    if (fixture.planning) make_plan(*fixture.planning);
    const Call call = validate(fixture.problem);
    if (call.empty()) return;
    const int heads = some_divisor(call.batch.group);
    const int team_size = some_divisor(call.batch.heads / heads);
    planner = {.batch = call.batch,
               .visibility = call.visibility,
               .max_tokens = random.pick({kMaxTokens, kMaxTokens, 4}),
               .tile_rows = random.pick({3, 8, 16, 32}),
               .heads = heads,
               .team_size = team_size,
               .passes = call.batch.heads / heads / team_size,
               .unit = random.pick({1, 7, 32}),
               .overhead = random.between(1, 5)};
    planner.min_split_cost = random.pick({kMaxTokens, planner.overhead + 1, planner.overhead + 8});
    teams = random.pick({1, 2, 5, 33});
    if (call.may_share_prefixes) {
      planner.plan = {call.prefix_plan(), call.batch.size};
      planner.max_member_tokens = std::min({planner.max_tokens, planner.tile_rows / heads, 8});
    }
    if (planner.plan.has_groups()) deal(Phase::kSharedKeys);
    deal(Phase::kOwnKeys);
  }

  int some_divisor(int number) {
    int divisor = random.between(1, number);
    while (number % divisor != 0) --divisor;
    return divisor;
  }

  /// Does what `Share` does on a GPU, but every worker looks at every task.
  void deal(Phase phase) {
    int total = 0;
    int dearest = 0;
    for (int index = 0; index < planner.runs(phase); ++index) {
      const TaskRun run = planner.tasks_of(planner.whole_run(phase, index));
      total += run.tasks * run.cost;
      if (run.tasks > 0) dearest = std::max(dearest, run.cost);
    }
    const int share = planner.share(total, dearest, teams);
    for (int index = 0, start = 0; index < planner.runs(phase); ++index) {
      const Piece whole = planner.whole_run(phase, index);
      const TaskRun run = planner.tasks_of(whole);
      for (int number = 0; number < run.tasks; ++number, start += run.cost) {
        Task& task = tasks.emplace_back(Task{.phase = phase, .cost = run.cost});
        const Range owners = planner.teams_of(start, run.cost, share);
        for (int worker = 0; worker < teams * planner.team_size; ++worker) {
          const int team = worker / planner.team_size;
          const bool meets_share = start < (team + 1) * share && team * share < start + run.cost;
          if (!meets_share || !owners.contains(team)) continue;
          task.pieces[worker] = planner.piece(whole, number, {start, share, owners, worker});
        }
      }
    }
  }

  Random random;
  Case description;
  Fixture fixture;
  SplitPlanner planner;
  int teams = 0;
  std::vector<Task> tasks;
};

using RowKey = std::tuple<int, int, int>;  ///< Batch entry, token and head.

RowKey key_of(const Span& queries, int query, int head) {
  return {queries.batch, queries.first_row + query, head};
}

/// What the pieces do for one row of the output.
struct Service {
  std::vector<Range> keys;
  std::multiset<Phase> tasks;
  bool shares = false;
};

void serve_rows(const SplitPlanner& planner, Phase phase, const Piece& piece,
                std::map<RowKey, Service>& services) {
  ASSERT_LE(piece.tile_rows(), planner.tile_rows);
  for (int index = 0; index < planner.tile_rows; ++index) {
    const QueryRow row = planner.row_of(piece, index);
    if (!row.exists) continue;
    ASSERT_EQ(piece.kv_head, row.head / planner.batch.group);
    Service& service = services[key_of(row.sequence.queries, row.query, row.head)];
    service.keys.push_back(piece.keys);
    if (piece.index == 0) service.tasks.insert(phase);
    service.shares = piece.shares;
    // The keys are read through another sequence's pages.
    for (const int key : {piece.keys.begin, piece.keys.end - 1}) {
      if (phase == Phase::kOwnKeys || piece.keys.empty()) break;
      ASSERT_EQ(planner.batch.pages.locate(piece.sequence.keys.batch, key).entry,
                planner.batch.pages.locate(row.sequence.keys.batch, key).entry);
    }
  }
}

void expect_row_served(const Sample& sample, const Sequence& sequence, int query,
                       const Service& service) {
  // The last piece to arrive writes the row, so even a padding row needs a task in each phase.
  ASSERT_EQ(service.tasks.count(Phase::kOwnKeys), 1);
  ASSERT_EQ(service.tasks.count(Phase::kSharedKeys), service.shares ? 1 : 0);
  if (query >= sequence.queries.length) return;
  const SequenceLayout layout(sample.fixture.problem, sequence.index);
  for (int key = 0; key < sequence.keys.length; ++key) {
    if (!sees(sample.description.mask, layout.query_position(query), key)) continue;
    const auto has_key = [key](Range keys) { return keys.contains(key); };
    ASSERT_EQ(std::ranges::count_if(service.keys, has_key), 1) << "key " << key;
  }
}

void expect_all_rows_served(const Sample& sample) {
  const SplitPlanner& planner = sample.planner;
  std::map<RowKey, Service> services;
  for (const Task& task : sample.tasks) {
    for (const auto& [worker, piece] : task.pieces)
      serve_rows(planner, task.phase, piece, services);
  }
  for (int segment = 0; segment < planner.batch.segments(); ++segment) {
    const Sequence sequence = planner.batch[segment];
    // A longer one is left to the prefill kernel.
    if (sequence.queries.capacity > planner.max_tokens) continue;
    for (int row = 0; row < sequence.queries.capacity * planner.batch.heads; ++row) {
      const int query = row / planner.batch.heads;
      const RowKey key = key_of(sequence.queries, query, row % planner.batch.heads);
      ASSERT_NO_FATAL_FAILURE(expect_row_served(sample, sequence, query, services[key]))
          << "segment " << segment << ", row " << row;
      services.erase(key);
    }
  }
  // The prefill kernel writes these too, and the two would race.
  EXPECT_EQ(services.size(), 0);
}

void expect_piece_in_place(const Sample& sample, const Task& task, int worker) {
  const SplitPlanner& planner = sample.planner;
  const Piece& piece = task.pieces.at(worker);
  ASSERT_EQ(task.pieces.size(), piece.teams.size() * planner.team_size);
  ASSERT_EQ(piece.teams.begin, task.pieces.begin()->first / planner.team_size);
  ASSERT_EQ(piece.index, worker / planner.team_size - piece.teams.begin);
  ASSERT_EQ(piece.first_key, piece.keys.begin / planner.unit * planner.unit);
  ASSERT_LE(piece.keys.end, piece.sequence.keys.length);
  ASSERT_TRUE(piece.teams.size() == 1 || task.cost > planner.min_split_cost);
  if (piece.index == 0) return;
  const Piece& before = task.pieces.at(worker - planner.team_size);
  ASSERT_EQ(std::tie(piece.column, piece.rows.begin, piece.rows.end, piece.teams.end),
            std::tie(before.column, before.rows.begin, before.rows.end, before.teams.end));
}

void expect_pieces_agree(const Sample& sample) {
  // A worker has one record for a task that it starts but does not finish, and one in each phase
  // for a task that it continues.
  std::set<std::tuple<int, Phase, bool>> records;
  for (const Task& task : sample.tasks) {
    ASSERT_FALSE(task.pieces.empty());
    for (const auto& [worker, piece] : task.pieces) {
      ASSERT_NO_FATAL_FAILURE(expect_piece_in_place(sample, task, worker)) << "worker " << worker;
      if (piece.teams.size() == 1) continue;
      ASSERT_TRUE(records.emplace(worker, task.phase, piece.index == 0).second);
    }
  }
}

/// Also requires that the samples were not all trivial.
void check_samples(bool with_prefixes, void (*expect)(const Sample&)) {
  int split_samples = 0;
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Sample sample(seed, with_prefixes);
    ASSERT_NO_FATAL_FAILURE(expect(sample)) << "seed " << seed;
    const auto is_split = [&](const Task& task) {
      return (task.phase == Phase::kSharedKeys) == with_prefixes &&
             std::ssize(task.pieces) > sample.planner.team_size;
    };
    split_samples += std::ranges::any_of(sample.tasks, is_split) ? 1 : 0;
  }
  EXPECT_GT(split_samples, kSeeds / 10);
}

TEST(SplitPlanner, CoversEachVisibleKeyOnce) { check_samples(false, expect_all_rows_served); }

TEST(SplitPlanner, CoversEachVisibleKeyOnceWithPrefixes) {
  check_samples(true, expect_all_rows_served);
}

TEST(SplitPlanner, NumbersATasksPiecesAlikeForAllWorkers) {
  check_samples(false, expect_pieces_agree);
  check_samples(true, expect_pieces_agree);
}

}  // namespace
}  // namespace onepass::conformance
