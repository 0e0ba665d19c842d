// Writing to KV caches, and merging partial results. On CUDA each function queues one kernel, never
// waits for the GPU, and can be captured in a graph. None needs a workspace.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "onepass/attention.hpp"
#include "onepass/problem.hpp"

namespace onepass {

/// New keys and values, and the caches that take them.
struct CacheUpdate {
  Tensor k;  ///< Any float type.
  Tensor v;  ///< Like k, but for its head size.
  /// (batch or pages, tokens, heads, dim). Both have k's type, or both one narrow type.
  Tensor k_cache;
  Tensor v_cache;
  /// float32, which broadcasts to (batch, heads): what a float8 cache divides by. Default: 1.
  std::optional<Tensor> k_descale;
  std::optional<Tensor> v_descale;
  /// float32, shaped like the cache without its last axis. An int8 or int4 cache needs both, and
  /// they are written with it.
  std::optional<Tensor> k_scale;
  std::optional<Tensor> v_scale;
};

struct WriteProblem {
  CacheUpdate update;  ///< k and v are (tokens, heads, dim), and count as a batch of one.
  /// int32 or int64, for the first tokens: `page * page size + row`. A negative slot is skipped.
  /// One past the cache's end is refused on the CPU and skipped on a GPU.
  Tensor slots;
};

/// Rotary embedding, if it has tables. New token `t` of a sequence is turned at `position + t`.
struct Rotary {
  /// Any float type, (positions, pairs). A head's first `2 * pairs` values are turned.
  std::optional<Tensor> cos;
  std::optional<Tensor> sin;
  bool interleaved = false;    ///< Pair `n` is values `2n, 2n + 1`, rather than `n, n + pairs`.
  bool fixed_queries = false;  ///< Every query is turned as token 0.
  std::optional<Tensor> positions;  ///< int32 or int64 (batch). Default: `cache_seqlens`.
};

/// Tokens with no place in the cache are refused on the CPU and dropped on a GPU.
struct AppendProblem {
  CacheUpdate update;    ///< k and v are dense, or packed with `cu_seqlens`.
  Tensor cache_seqlens;  ///< int32 or int64 (batch): rows in use, with any left padding.
  Tensor seqused_k;      ///< int32 (batch). Takes the rows in use afterwards.
  std::optional<Tensor> cu_seqlens;
  std::optional<Tensor> page_table;  ///< This and `batch_indices` are as in `CacheLayout`.
  std::optional<Tensor> batch_indices;

  Rotary rotary;
  /// Queries to turn, and where they go. They need not be as many as the keys.
  std::optional<Tensor> q;
  std::optional<Tensor> turned_q;
  std::optional<Tensor> cu_seqlens_q;  ///< For packed queries. Default: `cu_seqlens`.

  /// As in `KeyInterleave`. `cache_seqlens` then counts the keys of all ranks, only this rank's
  /// tokens are stored, and `seqused_k` counts this rank's.
  std::int64_t world_size = 1;
  std::int64_t rank = 0;
};

/// The `out` and `lse` of an attention call, dense or packed.
struct AttentionResult {
  Tensor out;  ///< Any float type.
  Tensor lse;
};

constexpr int kMaxMergedParts = 32;

/// Stores each token in its slot.
void write_cache(const WriteProblem& problem, const Execution& execution = {});

/// Stores each sequence's new tokens after those that it has.
void append(const AppendProblem& problem, const Execution& execution = {});

/// Combines the results of the same queries over disjoint keys. A row whose LSE is infinite counts
/// for nothing, whatever its `out` holds. `merged` may be one of the parts.
void merge(std::span<const AttentionResult> parts, const AttentionResult& merged,
           const Execution& execution = {});

}  // namespace onepass
