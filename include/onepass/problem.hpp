// The description of one attention call. Every interface fills in a `Problem` and nothing else.
#pragma once

#include <cstdint>
#include <optional>

#include "onepass/masks.hpp"
#include "onepass/tensor.hpp"

namespace onepass {

/// Where query `i` sits among the keys when there are `Lq` queries and `Lk` keys.
enum class Alignment : int {
  kBottomRight,  ///< At `i + Lk - Lq`: the queries are the last tokens.
  kTopLeft,      ///< At `i`, as in PyTorch's `scaled_dot_product_attention`.
};

/// Which keys a query at position `p` sees. A key must pass every rule.
struct Mask {
  bool causal = false;             ///< No key after `p`.
  std::int64_t window_left = -1;   ///< No key before `p - window_left`. Negative: no bound.
  std::int64_t window_right = -1;  ///< No key after `p + window_right`. Negative: no bound.
  std::int64_t chunk = 0;          ///< Only keys `j` with `j / chunk == p / chunk`. 0: no chunks.
  Alignment alignment = Alignment::kBottomRight;

  Pattern pattern;
  Function function;  ///< Returns whether `query` sees `key`.
  /// What `make_mask_tiles` wrote on this device for this pattern, function and lengths: int32
  /// (`mask_tile_words(problem)`), dense, at a multiple of 16 bytes. Without it, each call works
  /// the same out in its workspace.
  std::optional<Tensor> tiles;
};

/// Where each sequence's keys lie in a KV cache. Every tensor is int32 or int64.
struct CacheLayout {
  /// (batch, pages of a sequence). With it, k and v are (pages, page size, heads, dim), for any
  /// page size. Entries past a sequence's length, or before its window, may hold anything.
  std::optional<Tensor> page_table;
  /// (batch): which batch entry of k and v, or row of the page table, each sequence reads.
  std::optional<Tensor> batch_indices;
  /// (batch): rows to skip before each sequence's first key. `seqused_k` counts them too.
  std::optional<Tensor> left_padding;
};

/// What takes narrow q, k and v to their real values. Every tensor is float32.
struct Quantization {
  /// (batch, kv_heads), for float8 tensors. Default: 1.
  std::optional<Tensor> q_descale;
  std::optional<Tensor> k_descale;
  std::optional<Tensor> v_descale;
  /// Shaped like k without its last axis. An int8 or int4 cache needs both.
  std::optional<Tensor> k_scale;
  std::optional<Tensor> v_scale;
};

/// A cache whose keys are dealt to ranks in turn: key `j` here is key `j * world_size + rank` of
/// the sequence. The ranks' results are then merged by their LSE.
struct KeyInterleave {
  std::int64_t world_size = 1;
  std::int64_t rank = 0;
  /// int32 or int64 (batch): each sequence's keys over all ranks. Needed if `world_size > 1`.
  std::optional<Tensor> total_seqused_k;
};

/// Zeroes each probability with the chance `rate`, and divides the others by `1 - rate`.
struct Dropout {
  float rate = 0;  ///< From 0 to 1. The chance is rounded to a multiple of 2^-16.
  /// int64 (1), needed if `rate > 0`. What is dropped depends on it and on the sequence, head,
  /// query and key alone, so every back end drops the same, in both passes.
  std::optional<Tensor> seed;
};

/// out = dropout(softmax(scores)) · v, where
/// scores = score_function(softcap(scale * (q · k + qv · v))) - slope * |p - j| + bias.
///
/// Queries and keys are each dense, (batch, tokens, heads, dim), or packed, (tokens, heads, dim)
/// with `cu_seqlens`. A row that sees no key gets out = 0 and lse = -inf, or its head's sink.
/// Padding rows, which are those outside every sequence's used length, see no key.
struct Problem {
  /// q has out's type. k and v have it too, or both one narrow type. q may be float8 if they are.
  /// Off CUDA, k and v may also each be of a block type or, if q is float32, of any float type.
  Tensor q;
  Tensor k;    ///< Its heads divide q's: query head `h` reads KV head `h / (heads / kv_heads)`.
  Tensor v;    ///< Shaped like k, but for its head size.
  Tensor out;  ///< Shaped like q, with v's head size.
  /// float32 natural log of each row's softmax denominator: (batch, heads, tokens), or
  /// (heads, tokens) for packed queries.
  std::optional<Tensor> lse;

  /// int32 or int64 (batch + 1): the row at which each packed sequence starts, then the last's end.
  std::optional<Tensor> cu_seqlens_q;
  std::optional<Tensor> cu_seqlens_k;
  /// int32 or int64 (batch): how many of each sequence's first rows are used.
  std::optional<Tensor> seqused_q;
  std::optional<Tensor> seqused_k;

  CacheLayout cache;
  Quantization quantization;
  KeyInterleave interleave;
  /// Shaped like out: the latent part of the queries, in multi-head latent attention.
  std::optional<Tensor> qv;

  Mask mask;

  std::optional<float> scale;          ///< Default: 1 / sqrt(q's head size, plus qv's).
  float softcap = 0;                   ///< If positive, a score `s` becomes `c * tanh(s / c)`.
  std::optional<Tensor> alibi_slopes;  ///< Any float type, (heads) or (batch, heads).
  /// Any float type, (heads): one more logit in each denominator, with no value row.
  std::optional<Tensor> sinks;
  /// Any float type, broadcast to (batch, heads, queries, keys) as a `BooleanMask` is.
  std::optional<Tensor> bias;
  /// ggml's form of ALiBi, which CUDA lacks: each head's bias is multiplied by its ALiBi slope, and
  /// the least slope is 2^-max_bias. With 0, all are 1.
  float max_bias = 0;
  Function score_function;  ///< Returns the new `score`.
  Dropout dropout;

  /// A row's bits then depend on its own query and keys alone: not on its batch mates, nor on how
  /// its prompt was cut into calls. Keys are not split, so small batches decode more slowly.
  bool batch_invariant = false;
  /// The fast mode, which is lossy: prompts in 16 bits are quantised to 8 in the workspace, and
  /// multiplied as such. Sequences that decode stay exact. Only Hopper has it.
  bool quantize = false;
  /// A hint that saves a launch: no packed sequence has more query rows. 0: unknown. A wrong hint
  /// costs only time.
  std::int64_t max_seqlen_q = 0;
  /// What `make_plan` wrote for these lengths and pages, and `attention` only reads: int32
  /// (`plan_words(batch)`), dense, at a multiple of 16 bytes.
  std::optional<Tensor> plan;
};

}  // namespace onepass
