// Masks beyond causal and windows, and the caller's own functions.
//
// Queries and keys are counted from the start of their sequence. Index tensors are int32 or int64.
// Below, `batch` may be 1, and `heads` is any divisor of q's heads: neighbouring heads then share.
// A tensor may leave out leading axes of one entry.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string_view>
#include <variant>

#include "onepass/tensor.hpp"

namespace onepass {

/// The queries and keys that one entry of a mask stands for.
struct BlockShape {
  std::int64_t queries = 1;
  std::int64_t keys = 1;
};

/// Any mask at all, or with larger blocks a block-sparse one.
struct BooleanMask {
  /// bool (batch, heads, blocks of queries, blocks of keys). Either of the last two may be 1. If
  /// the sequences have lengths or pages, they need only cover the longest.
  Tensor keep;
  BlockShape block;
};

/// For each block of queries, the first `counts` of its `indices`.
struct IndexLists {
  Tensor counts;   ///< (batch, heads, blocks of queries).
  Tensor indices;  ///< The same, with one more axis.
};

/// The blocks of keys that each block of queries sees, as in FlexAttention's `BlockMask`.
struct BlockLists {
  IndexLists blocks;
  std::optional<IndexLists> more_blocks;  ///< Seen as well, such as its full blocks.
  BlockShape block{128, 128};
};

/// The runs of keys, and the single keys, that each block of queries sees, as in vLLM.
struct BlocksAndColumns {
  IndexLists blocks;  ///< Each index is the first of `block.keys` keys.
  IndexLists columns;
  BlockShape block{64, 64};
};

/// A query sees the keys that have its id.
struct Documents {
  Tensor ids;                       ///< (batch, keys).
  std::optional<Tensor> query_ids;  ///< (batch, queries). Default: `ids` at the query's position.
};

/// A query sees the first `lengths` keys, and those up to its position.
struct PrefixLm {
  Tensor lengths;  ///< (batch).
};

/// The queries are the nodes of a tree of draft tokens, and the keys at their positions are their
/// own. A node sees the keys before the tree, its ancestors and itself.
struct Tree {
  Tensor parents;  ///< (batch, queries). Each is an earlier node, or negative for a root.
};

/// Each key is hidden from one or two runs of queries, as in Paddle's FlashMask.
struct Intervals {
  Tensor begin;                        ///< (batch, heads, keys), like the others.
  std::optional<Tensor> end;           ///< Default: past the last query.
  std::optional<Tensor> second_begin;  ///< Default: 0.
  std::optional<Tensor> second_end;    ///< Default: 0, so there is no second run.
};

using Pattern = std::variant<std::monostate, BooleanMask, BlockLists, BlocksAndColumns, Documents,
                             PrefixLm, Tree, Intervals>;

struct NamedTensor {
  std::string_view name;
  Tensor tensor;
};

/// The caller's C++, which is compiled into the CUDA kernels. It is trusted like any other code.
///
/// It can use the `int`s `batch`, `head`, `query`, `key` and `position`, CUDA's mathematical
/// functions, and in a score function the `float` `score`. Each tensor is a function of its
/// indices, such as `slopes(head)`, which are clamped to its shape.
struct Function {
  static constexpr int kMaxTensors = 8;

  std::string_view body;        ///< Statements that end in a `return`. Empty: there is no function.
  std::string_view derivative;  ///< Likewise, of a score function by `score`. Gradients need it.
  std::span<const NamedTensor> tensors;
};

}  // namespace onepass
