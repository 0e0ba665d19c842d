// Seeded property tests of `Visibility` and `Planner`, against brute force.
#include "core/portable/planner.hpp"

#include <gmock/gmock.h>

#include <cstdint>
#include <limits>
#include <vector>

#include "conformance/fixture.hpp"
#include "conformance/random.hpp"
#include "conformance/reference.hpp"
#include "core/call.hpp"

namespace onepass::conformance {
namespace {

constexpr int kSeeds = 400;

Lengths small_lengths(Random& random, int batch) {
  Lengths lengths{.used = std::vector<int>(batch),
                  .packed = random.one_in(2),
                  .padding = random.pick({0, 0, 1, 9}),
                  .rows_before = random.pick({0, 7}),
                  .rows_after = random.pick({0, 7})};
  for (int& used : lengths.used) used = random.between(0, 30);
  return lengths;
}

Case small_case(Random& random) {
  const int batch = random.between(1, 4);
  const int kv_heads = random.between(1, 2);
  const auto size = [&] { return random.one_in(2) ? random.between(0, 20) : -1; };
  const Case whole{
      .queries = small_lengths(random, batch),
      .keys = small_lengths(random, batch),
      .heads = kv_heads * random.pick({1, 2, 3, 6}),
      .kv_heads = kv_heads,
      .head_dim = 1,
      .mask = {.causal = random.one_in(2),
               .window_left = size(),
               .window_right = size(),
               .chunk = size() + 1,
               .alignment = random.pick({Alignment::kBottomRight, Alignment::kTopLeft})}};
  const int world_size = random.pick({1, 1, 2, 3, 7});
  return dealt(whole, world_size, random.between(0, world_size - 1));
}

/// A small problem, and a planner for it with a random tile.
struct Sample {
  explicit Sample(int seed) : random(seed), description(small_case(random)), fixture(description) {
    const Call call = validate(fixture.problem);
    const int group = description.heads / description.kv_heads;
    int heads = random.between(1, group);
    while (group % heads != 0) --heads;
    planner = {.batch = call.batch,
               .visibility = call.visibility,
               .tile = {.heads = heads,
                        .slab_tokens = random.between(1, 9),
                        .slabs = random.between(1, 4)},
               .section_items = random.between(1, 40)};
  }

  [[nodiscard]] bool visible(int sequence, int query, int key) const {
    const auto& [world_size, rank, total_keys] = description.ranks;
    const int shift = total_keys[sequence] - description.queries.used[sequence];
    const bool top_left = description.mask.alignment == Alignment::kTopLeft;
    return sees(description.mask, top_left ? query : query + shift, key * world_size + rank);
  }

  Random random;
  Case description;
  Fixture fixture;
  Planner planner;
};

std::vector<WorkItem> items_of(const Planner& planner) {
  std::vector<WorkItem> items;
  for (int run = 0; run < planner.runs(); ++run) {
    for (int i = 0; i < planner.items_in(run); ++i) items.push_back(planner.item(run, i));
  }
  return items;
}

/// Calls `visit(item, token, head)` for every row of every slab.
template <typename Visit>
void for_each_row(const Planner& planner, const Visit& visit) {
  for (const WorkItem& item : items_of(planner)) {
    for (int slab = 0; slab < planner.tile.slabs; ++slab) {
      const Range tokens = planner.slab_of(item, slab);
      for (int token = tokens.begin; token < tokens.end; ++token) {
        for (int i = 0; i < planner.tile.heads; ++i) visit(item, token, item.first_head + i);
      }
    }
  }
}

TEST(Visibility, GivesEachQueryExactlyTheKeysThatItSees) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Sample sample(seed);
    for (int index = 0; index < sample.planner.batch.size; ++index) {
      const Sequence sequence = sample.planner.batch[index];
      for (int query = 0; query < sequence.queries.length; ++query) {
        const Range keys = sample.planner.visibility.keys_of(sequence, query);
        for (int key = -1; key <= sequence.keys.length; ++key) {
          const bool exists = 0 <= key && key < sample.description.keys.used[index];
          ASSERT_EQ(keys.contains(key), exists && sample.visible(index, query, key))
              << "seed " << seed;
        }
      }
    }
  }
}

TEST(Visibility, ReachBoundsWhatARunOfQueriesSees) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sample sample(seed);
    const Sequence sequence = sample.planner.batch[0];
    const int begin = sample.random.between(0, 20);
    const Range queries{.begin = begin, .end = begin + sample.random.between(1, 12)};
    const Visibility::Reach reach = sample.planner.visibility.reach(sequence, queries);
    const Range used{.begin = begin, .end = lesser(queries.end, sequence.queries.length)};
    for (int key = 0; key < sequence.keys.length; ++key) {
      int viewers = 0;
      for (int query = used.begin; query < used.end; ++query)
        viewers += sample.visible(0, query, key) ? 1 : 0;
      ASSERT_EQ(reach.any.contains(key), viewers > 0) << "seed " << seed;
      ASSERT_EQ(reach.all.contains(key), viewers > 0 && viewers == used.size()) << "seed " << seed;
    }
  }
}

TEST(Visibility, StaysUnboundedOverAllRanks) {
  for (const int world_size : {2, 3, 1 << 16}) {
    for (const int rank : {0, world_size - 1}) {
      const int held = ceil_div(kMaxTokens - rank, world_size);
      const Sequence sequence{.queries = {.length = kMaxTokens}, .keys = {.length = held}};
      const Visibility all{.world_size = world_size, .rank = rank};
      EXPECT_EQ(all.keys_of(sequence, 0).size(), held);
      EXPECT_EQ(all.keys_of(sequence, kMaxTokens - 1).size(), held);
    }
  }
}

TEST(Visibility, HoldsAtTheLongestLengths) {
  const Sequence many_keys{
      .queries = {.length = 1}, .keys = {.length = kMaxTokens}, .offset = kMaxTokens - 1};
  const Sequence many_queries{
      .queries = {.length = kMaxTokens}, .keys = {.length = 1}, .offset = 1 - kMaxTokens};
  for (const bool top_left : {false, true}) {
    const Visibility all{.top_left = top_left};
    EXPECT_EQ(all.keys_of(many_keys, 0).size(), kMaxTokens);
    EXPECT_EQ(all.keys_of(many_queries, 0).size(), 1);
    EXPECT_EQ(all.keys_of(many_queries, kMaxTokens - 1).size(), 1);
    const Visibility one_chunk{.chunk = kMaxTokens, .top_left = top_left};
    EXPECT_EQ(one_chunk.keys_of(many_keys, 0).size(), kMaxTokens);
  }
}

TEST(Planner, PutsEveryQueryRowInExactlyOneSlab) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Sample sample(seed);
    const Tensor& q = sample.fixture.problem.q;
    std::vector<int> visits(entries_of(q) * tokens_of(q) * heads_of(q));
    for_each_row(sample.planner, [&](const WorkItem& item, int token, int head) {
      const Span& span = item.sequence.queries;
      ++visits.at((span.batch * tokens_of(q) + span.first_row + token) * heads_of(q) + head);
    });
    ASSERT_THAT(visits, testing::Each(1)) << "seed " << seed;
  }
}

TEST(Planner, CoversEveryVisiblePairExactlyOnce) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    const Sample sample(seed);
    const Case& description = sample.description;
    const Problem& problem = sample.fixture.problem;
    constexpr Index kLongest = 30;
    const auto pair = [&](Index sequence, Index head, Index query, Index key) {
      return ((sequence * description.heads + head) * kLongest + query) * kLongest + key;
    };
    std::vector<int> visits(pair(sample.planner.batch.size, 0, 0, 0));
    for_each_row(sample.planner, [&](const WorkItem& item, int token, int head) {
      const Sequence& sequence = item.sequence;
      if (token >= sequence.queries.length) return;
      const Extent keys =
          extent_of(problem.k, problem.cu_seqlens_k, problem.seqused_k, sequence.index);
      ASSERT_TRUE(sequence.keys.batch == keys.entry && sequence.keys.first_row == keys.first);
      ASSERT_EQ(item.kv_head, head / (description.heads / description.kv_heads));
      for (int key = item.keys.begin; key < item.keys.end; ++key)
        ++visits.at(pair(sequence.index, head, token, key));
    });
    for (int sequence = 0; sequence < sample.planner.batch.size; ++sequence) {
      for (int query = 0; query < description.queries.used[sequence]; ++query) {
        for (int key = 0; key < description.keys.used[sequence]; ++key) {
          for (int head = 0; head < description.heads && sample.visible(sequence, query, key);
               ++head) {
            ASSERT_EQ(visits[pair(sequence, head, query, key)], 1) << "seed " << seed;
          }
        }
      }
    }
  }
}

TEST(Planner, SplitsKeysIntoWholeBlocksThatCoverEachTileOnce) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sample sample(seed);
    const int block_keys = sample.random.between(1, 8);
    Planner split = sample.planner;
    split.parts = sample.random.between(2, 5);
    split.min_split_keys = sample.random.between(0, 20);
    for (int run = 0; run < split.runs(); ++run) {
      const int tiles = sample.planner.items_in(run);
      ASSERT_EQ(split.items_in(run), tiles * split.parts);
      for (int tile = 0; tile < tiles; ++tile) {
        const WorkItem whole = sample.planner.item(run, tile);
        int next_key = whole.keys.begin;
        for (int part = 0; part < split.parts; ++part) {
          const WorkItem item = split.item(run, part * tiles + tile);
          const bool is_split = whole.sequence.keys.length >= split.min_split_keys;
          ASSERT_EQ(item.part, is_split ? part : -1);
          ASSERT_EQ(item.queries.size(), is_split || part == 0 ? whole.queries.size() : 0);
          const Range keys =
              is_split ? split.keys_of_part(item, whole.keys.begin, block_keys) : item.keys;
          if (keys.empty()) {
            ASSERT_TRUE(!is_split || keys.begin >= whole.keys.end) << "seed " << seed;
            continue;
          }
          ASSERT_EQ(keys.begin, next_key) << "seed " << seed;
          ASSERT_EQ((keys.begin - whole.keys.begin) % block_keys, 0) << "seed " << seed;
          next_key = keys.end;
        }
        ASSERT_EQ(next_key - whole.keys.begin, whole.keys.size()) << "seed " << seed;
      }
    }
  }
}

TEST(Planner, FinishesEachSectionLongestFirstBeforeTheNext) {
  for (int seed = 0; seed < kSeeds; ++seed) {
    Random random(seed);
    const int tokens = random.between(1, 60);
    const int heads = random.between(1, 6);
    const int batch = random.between(1, 5);
    const Planner planner{
        .batch = {.size = batch,
                  .heads = heads,
                  .queries = {.tokens = tokens},
                  .keys = {.tokens = tokens}},
        .visibility = {.right = 0},
        .tile = {.slab_tokens = random.between(1, 9), .slabs = random.between(1, 3)},
        .section_items = random.between(1, 40)};
    const std::vector<WorkItem> items = items_of(planner);
    const int tiles = static_cast<int>(items.size()) / (batch * heads);
    const int width = ceil_div<int>(planner.section_items, tiles);
    const auto sections_after = [&](const WorkItem& item) {
      return (batch * heads - 1 - (item.sequence.index * heads + item.first_head)) / width;
    };
    for (std::size_t i = 1; i < items.size(); ++i) {
      ASSERT_LE(sections_after(items[i]), sections_after(items[i - 1])) << "seed " << seed;
      if (sections_after(items[i]) != sections_after(items[i - 1])) continue;
      ASSERT_LE(items[i].keys.size(), items[i - 1].keys.size()) << "seed " << seed;
    }
  }
}

TEST(Planner, StaysInsideTheTensorsWhateverTheLengths) {
  using Limits = std::numeric_limits<Offset>;
  for (int seed = 0; seed < kSeeds; ++seed) {
    Sample sample(seed);
    Batch& batch = sample.planner.batch;
    std::vector<std::vector<Offset>> garbage;
    for (IndexView* view :
         {&batch.queries.starts, &batch.queries.used, &batch.keys.starts, &batch.keys.used}) {
      if (!*view) continue;
      for (Offset& length : garbage.emplace_back(batch.size + 1)) {
        length = sample.random.one_in(4)
                     ? sample.random.pick<Offset>({Limits::min(), Limits::max(), 1LL << 32, -1})
                     : sample.random.between(-10, 130);
      }
      *view = {.data = reinterpret_cast<const char*>(garbage.back().data()),
               .byte_stride = 8,
               .dtype = DType::kInt64};
    }
    const auto is_inside = [](const Tensor& tensor, const Span& span, Range rows) {
      return rows.empty() ||
             (0 <= span.batch && span.batch < entries_of(tensor) &&
              span.first_row + rows.begin >= 0 && span.first_row + rows.end <= tokens_of(tensor));
    };
    for (const WorkItem& item : items_of(sample.planner)) {
      ASSERT_TRUE(is_inside(sample.fixture.problem.q, item.sequence.queries, item.queries))
          << "seed " << seed;
      ASSERT_TRUE(is_inside(sample.fixture.problem.k, item.sequence.keys, item.keys))
          << "seed " << seed;
    }
  }
}

}  // namespace
}  // namespace onepass::conformance
