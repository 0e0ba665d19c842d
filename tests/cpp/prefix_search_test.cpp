// Seeded property tests of `PrefixSearch`, against brute force.
#include "core/portable/prefix_search.hpp"

#include <gmock/gmock.h>
#include <omp.h>

#include <algorithm>
#include <numeric>
#include <vector>

#include "conformance/random.hpp"
#include "core/call.hpp"
#include "onepass/plan.hpp"

namespace onepass::conformance {
namespace {

Tensor vector_of(std::vector<int>& words) {
  return {.data = words.data(),
          .dtype = DType::kInt32,
          .rank = 1,
          .shape = {std::ssize(words)},
          .strides = {1}};
}

/// One step of a server. All sequences start with pages of their own.
struct Step {
  static constexpr int kLongest = 5000;

  Step(int batch, int page_size)
      : batch(batch),
        page_size(page_size),
        width(ceil_div(kLongest, page_size)),
        table(Offset{batch} * width),
        lengths(batch, kLongest),
        starts(batch + 1),
        words(plan_words(batch), -7) {
    std::iota(table.begin(), table.end(), 0);
    std::iota(starts.begin(), starts.end(), 0);
  }

  int& page(int sequence, int column) { return table[sequence * width + column]; }

  void share(int sequence, int source, Range pages) {
    for (int i = pages.begin; i < pages.end; ++i) page(sequence, i) = page(source, i);
  }

  [[nodiscard]] int queries(int sequence) const { return starts[sequence + 1] - starts[sequence]; }
  [[nodiscard]] PrefixPlan<const int> plan() const { return {&words[kScheduleWords], batch}; }

  /// Planning looks at no row of q, k, v or out, so one float stands for each.
  Problem problem() {
    const auto rows = [](float& value, int rank, Tensor::Extents shape) {
      return Tensor{.data = &value, .rank = rank, .shape = shape, .strides = {1, 1, 1, 1}};
    };
    const Tensor cache = rows(input, 4, {std::ssize(table), page_size, 1, 1});
    return {.q = rows(input, 3, {starts.back(), 1, 1}),
            .k = cache,
            .v = cache,
            .out = rows(output, 3, {starts.back(), 1, 1}),
            .cu_seqlens_q = vector_of(starts),
            .seqused_k = vector_of(lengths),
            .cache = {.page_table = Tensor{.data = table.data(),
                                           .dtype = DType::kInt32,
                                           .rank = 2,
                                           .shape = {batch, width},
                                           .strides = {width, 1}}},
            .plan = vector_of(words)};
  }

  float input = 0;
  float output = 0;
  int batch;
  int page_size;
  int width;
  std::vector<int> table;
  std::vector<int> lengths;
  std::vector<int> starts;
  std::vector<int> words;
};

/// A forest of prompts. Some sequences also share later pages after differing in an early one.
Step random_step(int seed) {
  Random random(seed);
  const int batch = random.between(1, 14);
  Step step(batch, random.pick({1, 3, 16, 100, 256, 700}));
  for (int i = 0; i < batch; ++i) {
    const int end = random.between(0, step.width);
    const int begin = random.one_in(5) ? random.between(0, end) : 0;
    step.share(i, random.between(0, i), {.begin = begin, .end = end});
    step.lengths[i] = random.between(0, Step::kLongest);
    step.starts[i + 1] = step.starts[i] + random.pick({0, 1, 1, 1, 1, 4, 8, 9});
  }
  ++step.starts.back();  // A call without queries is not planned.
  return step;
}

void expect_sound_group(Step& step, int index, std::vector<int>& listings) {
  const PrefixGroup group = step.plan().group(index);
  EXPECT_GE(group.members.size(), 2);
  EXPECT_GE(group.keys, 512);
  EXPECT_LE(group.keys, step.lengths[group.source]);
  int tokens = 0;
  for (int place = group.members.begin; place < group.members.end; ++place) {
    const int member = step.plan().member(place);
    ++listings[member];
    EXPECT_EQ(step.plan().group_of(member), index);
    EXPECT_EQ(step.plan().at(PrefixPlan<const int>::kPlace, member), place);
    EXPECT_GE(step.queries(member), 1);
    EXPECT_LE(group.keys, step.lengths[member] - step.queries(member));
    tokens = std::max(tokens, step.queries(member));
    for (int column = 0; column * step.page_size < group.keys; ++column) {
      ASSERT_EQ(step.page(member, column), step.page(group.source, column));
    }
  }
  EXPECT_EQ(group.tokens, tokens);
}

TEST(PrefixSearch, GroupsShareTheirKeysAndListEachMemberOnce) {
  int groups_seen = 0;
  for (int seed = 0; seed < 400; ++seed) {
    SCOPED_TRACE(seed);
    Step step = random_step(seed);
    make_plan(step.problem());
    std::vector<int> listings(step.batch);
    int groups = 0;
    for (int index = 0; index < step.batch; ++index) {
      if (step.plan().group(index).members.empty()) continue;
      expect_sound_group(step, index, listings);
      ++groups;
    }
    for (int i = 0; i < step.batch; ++i)
      EXPECT_EQ(listings[i], step.plan().group_of(i) >= 0 ? 1 : 0);
    EXPECT_EQ(step.plan().has_groups(), groups > 0);
    groups_seen += groups;
  }
  EXPECT_GT(groups_seen, 100);
}

TEST(PrefixSearch, FindsAllOfEachOfSeveralPrefixes) {
  for (int seed = 0; seed < 100; ++seed) {
    Random random(seed);
    const int prompts = random.between(1, 5);
    Step step(prompts * random.between(2, 6), random.pick({1, 3, 16, 256}));
    std::vector<int> pages(prompts);
    for (int& count : pages) count = step.width * random.between(15, 90) / 100;
    for (int i = 0; i < step.batch; ++i) step.share(i, i % prompts, {.end = pages[i % prompts]});
    make_plan(step.problem());
    for (int i = 0; i < step.batch; ++i) {
      ASSERT_EQ(step.plan().group_of(i), i % prompts) << "seed " << seed;
      ASSERT_EQ(step.plan().group(i % prompts).keys, pages[i % prompts] * step.page_size)
          << "seed " << seed;
    }
  }
}

TEST(PrefixSearch, LeavesNoGroupForALayerWithAWindow) {
  Step step(2, 16);
  step.share(1, 0, {.end = step.width});
  Problem problem = step.problem();
  make_plan(problem);
  EXPECT_TRUE(step.plan().has_groups());
  problem.mask.window_left = 100;
  make_plan(problem);
  EXPECT_FALSE(step.plan().has_groups());
}

/// One of a team of real threads, which stand in for those of a GPU. They are OpenMP's, because
/// GCC 12's `std::barrier` can sleep for ever on Windows.
struct TeamMate {
  static constexpr int kSize = 3;

  [[nodiscard]] int rank() const { return place; }
  static int size() { return kSize; }
  [[nodiscard]] int least(int value) const { return std::ranges::min(gather(value)); }
  [[nodiscard]] int sum(int value) const {
    const std::vector<int> values = gather(value);
    return std::accumulate(values.begin(), values.end(), 0);
  }

  [[nodiscard]] std::vector<int> gather(int value) const {
    board[place] = value;
#pragma omp barrier
    std::vector<int> values = board;
#pragma omp barrier
    return values;
  }

  int place;
  std::vector<int>& board;
};

TEST(PrefixSearch, GivesATeamTheSamePlanAsOneThread) {
  for (int seed = 0; seed < 40; ++seed) {
    Step alone = random_step(seed);
    make_plan(alone.problem());

    Step together = random_step(seed);
    const Call call = validate(together.problem());
    const PrefixSearch search(call.batch, call.prefix_plan());
    std::vector<int> board(TeamMate::kSize);
#pragma omp parallel num_threads(TeamMate::kSize)
    {
      const TeamMate team{omp_get_thread_num(), board};
      // Backwards, since a GPU takes the sequences in any order.
      for (int i = together.batch - 1; i >= 0; --i) search.choose(i, team);
#pragma omp barrier
      for (int i = together.batch - 1; i >= 0; --i) search.join(i, team);
    }
    EXPECT_EQ(together.words, alone.words) << "seed " << seed;
  }
}

}  // namespace
}  // namespace onepass::conformance
