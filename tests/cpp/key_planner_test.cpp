// Seeded property tests of `KeyPlanner`. A wrong place in a sum would hang a GPU.
#include "core/portable/key_planner.hpp"

#include <gmock/gmock.h>

#include <map>
#include <tuple>
#include <vector>

#include "conformance/fixture.hpp"
#include "conformance/random.hpp"
#include "core/call.hpp"

namespace onepass::conformance {
namespace {

constexpr int kSeeds = 150;

Lengths random_lengths(Random& random, int batch) {
  Lengths lengths{.used = std::vector<int>(batch),
                  .packed = random.one_in(2),
                  .padding = random.pick({0, 0, 140}),
                  .rows_before = random.pick({0, 7}),
                  .rows_after = random.pick({0, 130})};
  for (int& used : lengths.used) used = random.pick({0, 1, 128, 256, random.between(0, 600)});
  return lengths;
}

Case random_layer(Random& random) {
  const int batch = random.between(1, 3);
  const int kv_heads = random.between(1, 2);
  const auto size = [&] { return random.one_in(2) ? random.between(0, 300) : -1; };
  return {.queries = random_lengths(random, batch),
          .keys = random_lengths(random, batch),
          .heads = kv_heads * random.pick({1, 2, 4}),
          .kv_heads = kv_heads,
          .head_dim = 1,
          .mask = {.causal = random.one_in(2),
                   .window_left = size(),
                   .window_right = size(),
                   .chunk = size() + 1,
                   .alignment = random.pick({Alignment::kBottomRight, Alignment::kTopLeft})}};
}

struct Sample {
  explicit Sample(int seed) : random(seed) {
    for (int run = 0; run < planner.runs(); ++run) {
      for (int index = 0; index < planner.items_in(run); ++index) {
        items.push_back(planner.item(run, index));
      }
    }
  }

  /// How many of `keys` the queries see, counted over all of them.
  [[nodiscard]] int pairs(const Sequence& sequence, Range queries, Range keys) const {
    int count = 0;
    for (int query = queries.begin; query < queries.end; ++query) {
      const Range seen = call.visibility.keys_of(sequence, query);
      count += Range{greater(seen.begin, keys.begin), lesser(seen.end, keys.end)}.size();
    }
    return count;
  }

  Random random;
  Case description = random_layer(random);
  Fixture fixture{description};
  Call call = validate(fixture.problem);
  int parts = lesser<int>(random.pick({1, 2, 4}), call.batch.group);
  KeyPlanner planner{
      call.batch,
      call.visibility,
      random.pick({16, 64, 128}),
      parts,
      {.final_items = random.between(0, 12), .section_items = random.pick({0, 0, 1, 7})},
      random.pick({kItemKeys / 2, kItemKeys})};
  std::vector<KeyItem> items;  ///< In the order of their tickets.
};

/// Follows sums whose terms come in the order of their items.
class Sums {
 public:
  void add(const std::tuple<int, int, int, int>& name, TermPlace place) {
    Sum& sum = sums_[name];
    EXPECT_FALSE(sum.is_closed);
    EXPECT_EQ(place.earlier_terms, sum.terms);
    sum = {.terms = sum.terms + 1, .is_closed = place.is_last};
  }

  void expect_all_closed() const {
    for (const auto& [name, sum] : sums_) EXPECT_TRUE(sum.is_closed);
  }

 private:
  struct Sum {
    int terms = 0;
    bool is_closed = false;
  };
  std::map<std::tuple<int, int, int, int>, Sum> sums_;
};

TEST(KeyPlanner, EveryTermFollowsThoseOfEarlierItems) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Sample sample(seed);
    const KeyPlanner& planner = sample.planner;
    Sums of_queries;
    Sums of_keys;
    for (const KeyItem& item : sample.items) {
      const Span& keys = item.sequence.keys;
      of_keys.add({keys.batch, keys.first_row, item.kv_head, item.keys.begin},
                  planner.place_of_part(item.part));
      for (int index = 0; index < planner.steps_in(item); ++index) {
        const KeyStep step = planner.step(item, index);
        of_queries.add({item.sequence.index, 0, step.head, step.queries.begin},
                       planner.place_in_queries(item, step));
      }
    }
    of_queries.expect_all_closed();
    of_keys.expect_all_closed();
  }
}

TEST(KeyPlanner, VisitsEveryKeyRowAndEveryVisiblePairOnce) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Sample sample(seed);
    const Batch& batch = sample.call.batch;
    int rows = 0;
    int pairs = 0;
    for (const KeyItem& item : sample.items) {
      rows += item.keys.size();
      for (int index = 0; index < sample.planner.steps_in(item); ++index) {
        pairs += sample.pairs(item.sequence, sample.planner.step(item, index).queries, item.keys);
      }
    }
    for (int index = 0; index < batch.size; ++index) {
      const Sequence sequence = batch[index];
      pairs -= batch.heads * sample.pairs(sequence, {0, sequence.queries.length}, {0, kMaxTokens});
    }
    EXPECT_EQ(pairs, 0);
    EXPECT_EQ(rows, batch.keys.entries * batch.keys.tokens * batch.kv_heads() * sample.parts);
    EXPECT_LE(std::ssize(sample.items), sample.planner.most_items());
  }
}

TEST(KeyPlanner, SkipsOnlyHiddenStepsAndMasksAllButWhollyVisibleOnes) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    SCOPED_TRACE(seed);
    const Sample sample(seed);
    for (const KeyItem& item : sample.items) {
      const int first_key = item.keys.begin + seed % 2 * 64;
      const Range keys{first_key, first_key + 64};
      const Visibility::Reach steps = sample.planner.steps_seeing(item, keys);
      for (int index = 0; index < sample.planner.steps_in(item); ++index) {
        const Range queries = sample.planner.step(item, index).queries;
        const int pairs = sample.pairs(item.sequence, queries, keys);
        const int in_sweep = index % sample.planner.steps_in_sweep(item);
        EXPECT_EQ(steps.any.contains(in_sweep), pairs > 0);
        EXPECT_EQ(steps.all.contains(in_sweep), pairs == queries.size() * keys.size());
      }
    }
  }
}

}  // namespace
}  // namespace onepass::conformance
