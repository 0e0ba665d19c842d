#include "core/validate_pattern.hpp"

#include <algorithm>
#include <optional>
#include <variant>

#include "core/argument_views.hpp"
#include "core/errors.hpp"

namespace onepass {

void ScoreAxes::require_rank_up_to(int rank, const char* axes) const {
  require(tensor_.rank() <= rank, tensor_.name(), " must be ", axes, ", but has shape ",
          tensor_.shape());
}

void ScoreAxes::require_batch(int axis) const {
  require(tensor_.size(axis) == 1 || tensor_.size(axis) == batch_.size, tensor_.name(),
          " of shape ", tensor_.shape(), " does not broadcast: its batch (", tensor_.size(axis),
          ") must be 1 or ", int{batch_.size});
}

void ScoreAxes::require_heads_or_one(int axis) const {
  require(tensor_.size(axis) == 1 || tensor_.size(axis) == batch_.heads, tensor_.name(),
          " of shape ", tensor_.shape(), " does not broadcast: its heads (", tensor_.size(axis),
          ") must be 1 or q's ", int{batch_.heads});
}

void ScoreAxes::require_divisor_of_heads(int axis) const {
  const std::int64_t heads = tensor_.size(axis);
  require(batch_.heads == 0 || (heads > 0 && batch_.heads % heads == 0), tensor_.name(),
          " of shape ", tensor_.shape(), " does not broadcast: its heads (", heads,
          ") must divide q's ", int{batch_.heads});
}

void ScoreAxes::require_queries(int axis, std::int64_t block) const {
  require_tokens(axis, block, batch_.queries, "queries");
}

void ScoreAxes::require_keys(int axis, std::int64_t block) const {
  require_tokens(axis, block, batch_.keys, "keys");
}

void ScoreAxes::require_tokens(int axis, std::int64_t block, const Sequences& rows,
                               const char* what) const {
  const std::int64_t size = tensor_.size(axis);
  if (size == 1 || batch_.size == 0) return;
  const auto require_entries = [&](bool rule, const char* how_many, std::int64_t tokens) {
    require(rule, tensor_.name(), " of shape ", tensor_.shape(), " does not broadcast: its ",
            block > 1 ? "blocks of " : "", what, " (", size, ") must be 1 or ", how_many,
            ceil_div(tokens, block));
  };
  if (!rows.has_lengths()) {
    return require_entries(size == ceil_div<std::int64_t>(rows.tokens, block), "", rows.tokens);
  }
  int longest = lesser(rows.tokens, 1);
  if (lengths_are_readable_) {
    for (int i = 0; i < batch_.size; ++i) longest = greater(longest, rows[i].length);
  }
  require_entries(size * block >= longest, "at least ", longest);
}

namespace {

/// Turns each kind of pattern into a view.
class PatternValidator {
 public:
  PatternValidator(const Batch& batch, const Inputs& input) : batch_(batch), input_(input) {}

  PatternView operator()(std::monostate /*none*/) const { return {}; }

  PatternView operator()(const BooleanMask& mask) const {
    const Argument keep = input_("mask", mask.keep);
    keep.require_dtype(DType::kBool);
    PatternView view = with_cells(PatternKind::kBoolean, mask.block);
    const ScoreAxes axes = axes_of(keep);
    axes.require_batch(-4);
    axes.require_divisor_of_heads(-3);
    axes.require_queries(-2, mask.block.queries);
    axes.require_keys(-1, mask.block.keys);
    Table& table = view.tables[0] = table_of(keep);
    // Frameworks expand masks with a stride of 0, and the copies need no bits of their own.
    for (int axis = 0; axis < Table::kRank; ++axis) {
      if (table && table.byte_strides[axis] == 0) table.sizes[axis] = 1;
    }
    shape_bits(view, table, table.size(-1));
    return view;
  }

  PatternView operator()(const BlockLists& mask) const {
    PatternView view = with_cells(PatternKind::kBlockLists, mask.block);
    const int cells = view.cell_keys.pieces(batch_.keys.tokens);
    add_lists(view, 0, {"block_counts", "block_indices"}, mask.blocks, cells);
    if (mask.more_blocks) {
      add_lists(view, 2, {"full_counts", "full_indices"}, *mask.more_blocks, cells);
    }
    shape_bits(view, view.tables[1], cells);
    return view;
  }

  PatternView operator()(const BlocksAndColumns& mask) const {
    PatternView view = with_cells(PatternKind::kBlocksAndColumns, mask.block);
    view.run_keys = view.cell_keys;
    view.cell_keys = 1;
    add_lists(view, 0, {"block_counts", "block_offsets"}, mask.blocks, batch_.keys.tokens);
    add_lists(view, 2, {"column_counts", "column_indices"}, mask.columns, batch_.keys.tokens);
    shape_bits(view, view.tables[1], batch_.keys.tokens);
    return view;
  }

  PatternView operator()(const Documents& mask) const {
    PatternView view{.kind = PatternKind::kDocuments, .head_group = all_heads()};
    const Argument ids = per_token("ids", mask.ids, "(batch, keys)");
    axes_of(ids).require_keys(-1);
    view.tables[0] = table_of(ids);
    if (mask.query_ids) {
      const Argument query_ids = per_token("query_ids", *mask.query_ids, "(batch, queries)");
      axes_of(query_ids).require_queries(-1);
      view.tables[1] = table_of(query_ids);
    }
    return view;
  }

  PatternView operator()(const PrefixLm& mask) const {
    const Argument lengths = indices("lengths", mask.lengths, 1, "(batch)");
    return {.kind = PatternKind::kPrefix, .tables = {table_of(lengths)}, .head_group = all_heads()};
  }

  PatternView operator()(const Tree& mask) const {
    const Argument argument = per_token("parents", mask.parents, "(batch, queries)");
    axes_of(argument).require_queries(-1);
    const Table parents = table_of(argument);
    for (int i = 0; input_.are_readable() && parents && i < parents.size(-2); ++i) {
      const int nodes = parents.size(-2) == 1 ? parents.size(-1) : batch_.queries[i].length;
      for (int node = 0; node < nodes; ++node) {
        require(parents.integer(i, node) < node, "parents[", i, ", ", node, "] (",
                parents.integer(i, node), ") must be an earlier node, or negative for a root");
      }
    }
    return {.kind = PatternKind::kTree, .tables = {parents}, .head_group = all_heads()};
  }

  PatternView operator()(const Intervals& mask) const {
    constexpr const char* kAxes = "(batch, heads, keys)";
    const Argument begin = indices("begin", mask.begin, 3, kAxes);
    axes_of(begin).require_divisor_of_heads(-2);
    axes_of(begin).require_keys(-1);
    PatternView view{.kind = PatternKind::kIntervals,
                     .tables = {table_of(begin)},
                     .head_group = heads_per(begin.size(-2))};
    const auto add = [&](int index, const char* name, const std::optional<Tensor>& tensor) {
      if (!tensor) return;
      const Argument bound = indices(name, *tensor, 3, kAxes);
      require(std::ranges::equal(bound.shape().sizes, begin.shape().sizes), name,
              " must have begin's shape ", begin.shape(), ", but has ", bound.shape());
      view.tables[index] = table_of(bound);
    };
    add(1, "end", mask.end);
    add(2, "second_begin", mask.second_begin);
    add(3, "second_end", mask.second_end);
    return view;
  }

 private:
  struct ListNames {
    const char* counts;
    const char* indices;
  };

  [[nodiscard]] ScoreAxes axes_of(const Argument& tensor) const { return {tensor, batch_, input_}; }
  [[nodiscard]] int all_heads() const { return heads_per(1); }

  [[nodiscard]] int heads_per(std::int64_t table_heads) const {
    return batch_.heads == 0 ? 1 : static_cast<int>(batch_.heads / table_heads);
  }

  /// An index tensor whose first axis, of up to `rank`, is the batch.
  [[nodiscard]] Argument indices(const char* name, const Tensor& tensor, int rank,
                                 const char* axes) const {
    const Argument argument = input_(name, tensor);
    argument.require_indices();
    axes_of(argument).require_rank_up_to(rank, axes);
    axes_of(argument).require_batch(-rank);
    return argument;
  }

  [[nodiscard]] Argument per_token(const char* name, const Tensor& tensor, const char* axes) const {
    return indices(name, tensor, 2, axes);
  }

  static PatternView with_cells(PatternKind kind, BlockShape block) {
    require(
        1 <= lesser(block.queries, block.keys) && greater(block.queries, block.keys) <= kMaxTokens,
        "block (", block.queries, ", ", block.keys, ") must be from 1 to ", kMaxTokens);
    return {.kind = kind,
            .cell_queries = static_cast<int>(block.queries),
            .cell_keys = static_cast<int>(block.keys)};
  }

  /// The bits have the batch, heads and rows of `model`, and `cells` along the keys.
  void shape_bits(PatternView& view, const Table& model, int cells) const {
    view.head_group = heads_per(model.sizes[1]);
    Table& bits = view.bits;
    bits = {.sizes = {model.sizes[0], model.sizes[1], ceil_div(cells, 32), model.sizes[2]}};
    double entries = 1;
    for (const int size : bits.sizes) entries *= size;
    require(entries < 0x1p40, "the mask is too large: it must have under 2^45 entries");
    Offset bytes = sizeof(unsigned);
    for (int axis = Table::kRank - 1; axis >= 0; bytes *= bits.sizes[axis--]) {
      bits.byte_strides[axis] = bytes;
    }
  }

  /// Sets `view.tables[first]` and the next. Indices must be less than `limit`.
  void add_lists(PatternView& view, int first, ListNames names, const IndexLists& lists,
                 int limit) const {
    const Argument counts =
        indices(names.counts, lists.counts, 3, "(batch, heads, blocks of queries)");
    axes_of(counts).require_divisor_of_heads(-2);
    axes_of(counts).require_queries(-1, view.cell_queries);
    const Argument entries = input_(names.indices, lists.indices);
    entries.require_indices();
    view.tables[first] = table_of(counts);
    view.tables[first + 1] = table_of(entries);
    for (int axis = -3; axis < 0; ++axis) {
      require(entries.size(axis - 1) == counts.size(axis), names.indices, " must have ",
              names.counts, "'s shape ", counts.shape(), " and one more axis, but has ",
              entries.shape());
      require(counts.size(axis) == view.tables[0].size(axis), names.counts, " of shape ",
              counts.shape(), " must have the shape of block_counts");
    }
    if (input_.are_readable()) require_lists_in_range(names, &view.tables[first], limit);
  }

  static void require_lists_in_range(ListNames names, const Table* lists, int limit) {
    const Table& counts = lists[0];
    const Table& entries = lists[1];
    const auto require_list = [&](int batch, int head, int row) {
      const Offset count = counts.integer(batch, head, row);
      require(0 <= count && count <= entries.size(-1), names.counts, "[", batch, ", ", head, ", ",
              row, "] (", count, ") must be from 0 to ", entries.size(-1));
      for (int entry = 0; entry < count; ++entry) {
        const Offset index = entries.integer(batch, head, row, entry);
        require(0 <= index && index < limit, names.indices, "[", batch, ", ", head, ", ", row, ", ",
                entry, "] (", index, ") must be from 0 to ", limit - 1);
      }
    };
    for (int batch = 0; batch < counts.size(-3); ++batch) {
      for (int head = 0; head < counts.size(-2); ++head) {
        for (int row = 0; row < counts.size(-1); ++row) require_list(batch, head, row);
      }
    }
  }

  const Batch& batch_;
  const Inputs& input_;
};

}  // namespace

PatternView validate_pattern(const Pattern& pattern, const Batch& batch, const Inputs& input) {
  return std::visit(PatternValidator(batch, input), pattern);
}

}  // namespace onepass
