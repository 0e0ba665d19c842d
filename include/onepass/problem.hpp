// The description of one attention call. Every interface fills in a `Problem` and nothing else.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

#include "onepass/dtype.hpp"

namespace onepass {

enum class DeviceKind : int { kCpu, kCuda };

struct Device {
  DeviceKind kind = DeviceKind::kCpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};

/// A view of the caller's memory. Strides count elements, and may have any value.
struct Tensor {
  static constexpr int kMaxRank = 4;
  using Extents = std::array<std::int64_t, kMaxRank>;

  void* data = nullptr;
  DType dtype = DType::kFloat32;
  Device device;
  int rank = 0;
  Extents shape{};
  Extents strides{};
};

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
};

/// out = softmax(scores) · v, where scores = softcap(scale * q · k) - slope * |p - j|.
///
/// Queries and keys are each dense, (batch, tokens, heads, dim), or packed, (tokens, heads, dim)
/// with `cu_seqlens`. A row that sees no key gets out = 0 and lse = -inf, or its head's sink.
/// Padding rows, which are those outside every sequence's used length, see no key.
struct Problem {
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

  Mask mask;

  std::optional<float> scale;          ///< Default: 1 / sqrt(q's head size).
  float softcap = 0;                   ///< If positive, a score `s` becomes `c * tanh(s / c)`.
  std::optional<Tensor> alibi_slopes;  ///< Any float type, (heads) or (batch, heads).
  /// Any float type, (heads): one more logit in each denominator, with no value row.
  std::optional<Tensor> sinks;
};

}  // namespace onepass
