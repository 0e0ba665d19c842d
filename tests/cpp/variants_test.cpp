// The parts of masks and dropout that every back end shares: the tile builder and the generator.
#include <gmock/gmock.h>

#include <array>
#include <cmath>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <vector>

#include "conformance/fixture.hpp"
#include "conformance/row_rules.hpp"
#include "core/call.hpp"
#include "cpu/one_thread.hpp"

namespace onepass::conformance {
namespace {

void build(const Call& call, const Sparsity& sparsity) {
  for (Offset stretch = 0; stretch < BitPainter::stretches(sparsity.pattern); ++stretch) {
    BitPainter(sparsity.pattern, stretch).paint();
  }
  for (int sheet = 0; sheet < SheetBuilder::sheets(call.batch, sparsity.tiles); ++sheet) {
    const SheetBuilder builder(call.batch, call.visibility, sparsity.tiles, sheet);
    SheetBuilder::Scratch scratch{};
    with_rule(sparsity.pattern, [&](const auto& rule, const char* /*name*/) {
      for (Offset piece = 0; piece < builder.pieces(); ++piece) {
        builder.classify(piece, rule, scratch, cpu::OneThread{});
      }
    });
    builder.order(cpu::OneThread{});
  }
}

/// What the reference sees of each tile in one row of them.
std::vector<Coverage> true_row(const SequenceLayout& layout, int head, int row) {
  const auto tiles = ceil_div<Index>(layout.keys().length, kTileKeys);
  std::vector<char> any(tiles, 0);
  std::vector<char> all(tiles, 1);
  const Index end = std::min<Index>(Index{row + 1} * kTileQueries, layout.queries().length);
  for (Index query = Index{row} * kTileQueries; query < end; ++query) {
    const RowRules rules(layout, query, head);
    for (Index key = 0; key < layout.keys().length; ++key) {
      (rules.sees(key) ? any : all)[key / kTileKeys] = rules.sees(key) ? 1 : 0;
    }
  }
  std::vector<Coverage> coverages(tiles);
  for (Index i = 0; i < tiles; ++i) coverages[i] = coverage_of(any[i] != 0, all[i] != 0);
  return coverages;
}

void expect_in_order(const TileSheet& sheet, int bands) {
  std::set<int> seen;
  for (int turn = 0, cost = 0; turn < bands; ++turn) {
    const int band = sheet.header(turn).in_turn;
    ASSERT_TRUE(0 <= band && band < bands && seen.insert(band).second);
    EXPECT_LE(std::exchange(cost, sheet.header(band).cost), sheet.header(band).cost);
  }
}

/// How many tiles were built as the first, and are truly the second.
using Tally = std::map<std::pair<Coverage, Coverage>, int>;

void compare_tiles(Case description, Tally& tally) {
  description.mask = {.alignment = description.mask.alignment};  // Tiles know only the pattern.
  description.head_dim = description.value_dim = 1;
  Fixture fixture(description);
  fixture.problem.mask.tiles = fixture.tiles;
  const Call call = validate(fixture.problem);
  const Sparsity sparsity = call.sparsity.value_or(Sparsity{});
  build(call, sparsity);
  for (int index = 0; index < call.batch.size; ++index) {
    const SequenceLayout layout(fixture.problem, index);
    const Sequence sequence = call.batch[index];
    const int head = call.batch.heads - 1;
    const TileSheet sheet = sparsity.tiles.sheet(sequence, head);
    expect_in_order(sheet, ceil_div(sequence.queries.capacity, kBandQueries));
    for (int row = 0; row * kTileQueries < sequence.queries.length; ++row) {
      for (int tile = 0; const Coverage truth : true_row(layout, head, row)) {
        ++tally[{sheet.row(row)[tile++], truth}];
      }
    }
  }
}

using TileBuilder = testing::TestWithParam<const char*>;

TEST_P(TileBuilder, IsNeverWrongAndSeldomCautious) {
  using enum Coverage;
  Tally tally;
  for (const Case& each : all_cases()) {
    if (each.name.starts_with(std::string("variant/") + GetParam() + "/"))
      compare_tiles(each, tally);
  }
  for (const auto& [kinds, count] : tally) {
    EXPECT_TRUE(kinds.first == kPartial || kinds.first == kinds.second) << count << " tiles";
  }
  // Only a tree's own nodes, which are few, and scattered ids are ever left undecided.
  EXPECT_GT((tally[{kFull, kFull}]), (tally[{kPartial, kFull}]));
  EXPECT_GT((tally[{kHidden, kHidden}]), (tally[{kPartial, kHidden}]));
}

INSTANTIATE_TEST_SUITE_P(Patterns, TileBuilder,
                         testing::Values("boolean", "blocks", "block_lists", "documents",
                                         "prefix_lm", "tree", "intervals"),
                         [](const auto& info) { return info.param; });

TEST(Philox, GivesRandom123sKnownAnswers) {
  const auto multiply = [](unsigned x, unsigned factor, unsigned& high) {
    high = static_cast<unsigned>(std::uint64_t{x} * factor >> 32);
    return x * factor;
  };
  // The counter, the key and the result.
  const std::array<unsigned, 5> answers[] = {
      {0, 0, 0, 0xff1dae59, 0x6cd10df2},
      {~0U, ~0U, ~0U, 0x2c3f628b, 0xab4fd7ad},
      {0x243f6a88, 0x85a308d3, 0x13198a2e, 0xdd7ce038, 0xf62a4c12}};
  for (auto [first, second, key, first_result, second_result] : answers) {
    philox(first, second, key, multiply);
    EXPECT_EQ(first, first_result);
    EXPECT_EQ(second, second_result);
  }
}

constexpr int kSide = 192;

DropoutStream stream_of(Offset seed, int plane, double rate = 0.5) {
  const auto chances = static_cast<unsigned>(rate * DropoutRule::kChances);
  return {{.seed = &seed, .dropped_chances = chances}, plane};
}

/// Within five standard deviations, over a square of queries and keys.
void expect_chance(double chance, const std::function<bool(int, int)>& event) {
  int count = 0;
  for (int i = 0; i < kSide * kSide; ++i) count += event(i / kSide, i % kSide) ? 1 : 0;
  EXPECT_NEAR(count, chance * kSide * kSide, 5 * kSide * std::sqrt(chance * (1 - chance)));
}

TEST(Dropout, DropsAtItsRate) {
  for (const double rate : {0.0, 0.001953125, 0.125, 0.5, 0.96875, 1.0}) {
    const DropoutStream stream = stream_of(0, 0, rate);
    expect_chance(rate, [&](int query, int key) { return !stream.keeps(query, key); });
  }
}

TEST(Dropout, DecidesNeighboursIndependently) {
  const DropoutStream stream = stream_of(1, 0);
  for (const int down : {0, 1, 8, 16, 1 << 16}) {
    for (const int across : {0, 1, 8, 16, 1 << 16}) {
      if (down == 0 && across == 0) continue;
      expect_chance(0.5, [&](int query, int key) {
        return stream.keeps(query, key) == stream.keeps(query + down, key + across);
      });
    }
  }
}

TEST(Dropout, DecidesHeadsAndSeedsIndependently) {
  const DropoutStream base = stream_of(0, 1);
  for (const DropoutStream& other : {stream_of(0, 0), stream_of(0, 2), stream_of(1, 0),
                                     stream_of(1, 1), stream_of(Offset{1} << 32, 1)}) {
    expect_chance(
        0.5, [&](int query, int key) { return base.keeps(query, key) == other.keeps(query, key); });
  }
}

}  // namespace
}  // namespace onepass::conformance
