#include "conformance/patterns.hpp"

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <map>

#include "conformance/functions.hpp"
#include "core/portable/range.hpp"

namespace onepass::conformance {
namespace {

constexpr int kMaxInt = std::numeric_limits<int>::max();

/// A random number below `count`, which is the same whenever the indices are.
int hashed(std::initializer_list<int> indices, int count) {
  std::uint64_t state = 0;
  for (const int index : indices) state = Random(state + index).bits();
  return static_cast<int>(state % count);
}

int blocks_of(int tokens, std::int64_t block) { return ceil_div(tokens, static_cast<int>(block)); }

/// Half of the heads, or one if they are odd.
int some_heads(const TableMaker& tables) { return tables.heads % 2 == 0 ? tables.heads / 2 : 1; }

int wild_index(Random& random) { return random.pick({-1, -kMaxInt, kMaxInt, 1 << 20, 1 << 29}); }

/// Lists of up to `width` indices below `limit`, which may repeat. Some lists are empty.
IndexLists random_lists(const TableMaker& tables, std::vector<int> shape, int width, int limit,
                        bool wild) {
  const auto count = [=](int batch, int head, int row) {
    const bool is_empty = limit == 0 || hashed({batch, head, row, width}, 6) == 0;
    return is_empty ? 0 : 1 + hashed({row, head, batch}, width);
  };
  const Tensor counts = tables.make({shape, [=](const Cell& at) {
                                       return wild && at.random.one_in(3)
                                                  ? wild_index(at.random)
                                                  : count(at.head, at.row, at.column);
                                     }});
  shape.push_back(width);
  return {counts, tables.make({shape, [=](const Cell& at) {
                                 const bool is_counted =
                                     at.column < count(at.batch, at.head, at.row);
                                 return !is_counted || (wild && at.random.one_in(2))
                                            ? wild_index(at.random)
                                            : at.random.between(0, limit - 1);
                               }})};
}

TensorMaker numbers(std::string_view axes, DType dtype, int low, int high, double unit = 1) {
  return [=](const TableMaker& tables) {
    std::vector<int> shape;
    const std::map<char, int> sizes{
        {'b', tables.batch}, {'h', tables.heads}, {'k', tables.keys}, {'x', 90}};
    for (const char axis : axes) shape.push_back(greater(sizes.at(axis), 1));
    return tables.make(
        {shape, [=](const Cell& at) { return unit * at.random.between(low, high); }, dtype});
  };
}

}  // namespace

std::vector<int> broadcast_shape(const TableMaker& tables, std::string_view axes) {
  const auto size = [&](char axis, int whole) {
    return axes.find(axis) == std::string_view::npos ? 1 : whole;
  };
  std::vector<int> shape{size('b', tables.batch),
                         size('h', tables.heads) * size('g', some_heads(tables)),
                         size('q', tables.queries), size('k', tables.keys)};
  shape.erase(shape.begin(), std::ranges::find_if(shape, [](int each) { return each != 1; }));
  return shape;
}

PatternMaker boolean(std::string_view axes, BlockShape block, const Contents& layout) {
  return [=](TableMaker tables) {
    tables.queries = blocks_of(tables.queries, block.queries);
    tables.keys = blocks_of(tables.keys, block.keys);
    Contents keep = layout;
    keep.shape = broadcast_shape(tables, axes);
    keep.dtype = DType::kBool;
    const auto random_entry = [=](const Cell& at) {
      const auto band = static_cast<int>(at.row * block.queries / 64);
      const auto tile = static_cast<int>(at.column * block.keys / 128);
      const int kind = (band + tile + at.batch + hashed({at.head, band / 2, tile / 2}, 3)) % 3;
      const bool is_kept = kind == 0 || (kind == 1 && !at.random.one_in(3));
      return is_kept && at.row != 5 ? at.random.pick({1, 1, 2, 128, 255}) : 0;
    };
    if (!keep.value) keep.value = random_entry;
    return BooleanMask{tables.make(keep), block};
  };
}

PatternMaker block_lists(BlockShape block, bool has_more, bool wild) {
  return [=](const TableMaker& tables) {
    const int rows = blocks_of(tables.queries, block.queries);
    const int limit = blocks_of(tables.keys, block.keys);
    const std::vector shape =
        has_more ? std::vector{tables.batch, tables.heads, rows} : std::vector{rows};
    BlockLists lists{.blocks = random_lists(tables, shape, limit + 1, limit, wild), .block = block};
    if (has_more) lists.more_blocks = random_lists(tables, shape, limit / 2 + 1, limit, wild);
    return lists;
  };
}

PatternMaker blocks_and_columns(bool wild) {
  return [=](const TableMaker& tables) {
    const std::vector shape{tables.batch, tables.heads, blocks_of(tables.queries, 64)};
    return BlocksAndColumns{
        .blocks = random_lists(tables, shape, tables.keys / 100 + 1, tables.keys, wild),
        .columns = random_lists(tables, shape, 9, tables.keys, wild)};
  };
}

PatternMaker documents(int length, bool has_query_ids, double unit) {
  return [=](const TableMaker& tables) {
    const auto id = [=](const Cell& at) {
      const int run = (at.column + 37 * at.row) / length;
      const bool is_short = run % 2 == 1 && at.column % length < 9;
      return unit * (is_short ? 100 + run : run * 3 % 7 - 2);
    };
    Documents mask{.ids = tables.make({{tables.batch, tables.keys}, id})};
    if (has_query_ids) mask.query_ids = tables.make({{tables.queries}, id});
    return mask;
  };
}

PatternMaker prefix_lm(const std::vector<double>& lengths) {
  return [=](const TableMaker& tables) {
    const auto length = [&](const Cell& at) { return lengths[at.column % lengths.size()]; };
    return PrefixLm{tables.make({{tables.batch}, length})};
  };
}

PatternMaker tree(bool wild) {
  return [=](const TableMaker& tables) {
    const auto parent = [=](const Cell& at) {
      if (wild) return at.random.pick({at.column, at.column + 1, kMaxInt, at.column - 1});
      return at.random.one_in(2) ? at.column - 1 : at.random.between(-2, at.column - 1);
    };
    return Tree{tables.make({{tables.batch, tables.queries}, parent})};
  };
}

PatternMaker intervals(std::string_view bounds) {
  return [=](const TableMaker& tables) {
    // Most bounds are the same for 150 keys, as in documents. Some are outside the queries.
    const auto bound = [&](int number, int low, int high) {
      const auto value = [&](const Cell& at) {
        const int run = at.column / 150;
        if (run % 3 == 2 && at.random.one_in(9)) return wild_index(at.random);
        const int percent = low + hashed({at.head, at.row, run, number}, high - low);
        return tables.queries * percent / 100 + (run % 3 == 2 ? at.random.between(0, 9) : 0);
      };
      return tables.make({{tables.batch, some_heads(tables), tables.keys}, value});
    };
    const auto has = [&](char number) { return bounds.find(number) != std::string_view::npos; };
    Intervals mask{.begin = bound(0, 20, 130)};
    if (has('1')) mask.end = bound(1, 70, 140);
    if (has('2')) mask.second_begin = bound(2, -20, 20);
    if (has('3')) mask.second_end = bound(3, -30, 60);
    return mask;
  };
}

TensorMaker bias(DType dtype, std::string_view axes, const Contents& layout) {
  return [=](const TableMaker& tables) {
    Contents contents = layout;
    contents.shape = broadcast_shape(tables, axes);
    contents.dtype = dtype;
    if (!contents.value) contents.value = [](const Cell& at) { return 1.5 * at.random.normal(); };
    return tables.make(contents);
  };
}

FunctionMaker window_of_each_head() {
  return {.body = kWindowOfEachHead.text,
          .tensors = {numbers("bk", DType::kBool, 0, 200), numbers("h", DType::kInt64, 1, 400)}};
}

FunctionMaker relative_bias() {
  return {kRelativeBias.text,
          kRelativeBiasDerivative.text,
          {numbers("hx", DType::kBFloat16, -30, 30, 0.1),
           numbers("bh", DType::kFloat32, -8, 8, 0.125)}};
}

}  // namespace onepass::conformance
