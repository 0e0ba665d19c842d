// Where a `Problem` in host memory keeps each number, and what the number means. On purpose it
// shares no logic with validation, visibility, the planner or any kernel.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <limits>
#include <optional>
#include <vector>

#include "core/elements.hpp"
#include "onepass/problem.hpp"

namespace onepass::conformance {

using Index = std::int64_t;

/// One row of q, k, v or out. A packed tensor has a single batch entry.
struct Place {
  Index entry = 0;
  Index token = 0;
  Index head = 0;
};

inline Index heads_of(const Tensor& rows) { return rows.shape[rows.rank - 2]; }
inline Index tokens_of(const Tensor& rows) { return rows.shape[rows.rank - 3]; }
inline Index dims_of(const Tensor& rows) {
  return rows.shape[rows.rank - 1] * values_in(rows.dtype);
}
inline Index entries_of(const Tensor& rows) { return rows.rank == 4 ? rows.shape[0] : 1; }

inline Index offset_of(const Tensor& rows, Place place, Index dim) {
  const Index* strides = rows.strides.data() + rows.rank - 3;
  return place.entry * rows.strides[0] + place.token * strides[0] + place.head * strides[1] +
         dim * strides[2];
}

/// The place of one row's number in LSE, or in its gradient.
inline Index lse_offset_of(const Tensor& lse, Place place) {
  return place.entry * lse.strides[0] + place.head * lse.strides[lse.rank - 2] +
         place.token * lse.strides[lse.rank - 1];
}

inline std::byte* address_of(const Tensor& tensor, Index offset) {
  return static_cast<std::byte*>(tensor.data) + offset * bytes_of(tensor.dtype);
}

inline float element_of(const Tensor& rows, Place place, Index dim) {
  return read_value(address_of(rows, offset_of(rows, place, 0)), rows.dtype, dim,
                    rows.strides[rows.rank - 1]);
}

/// `scales` is `k_scale` or `v_scale`.
inline float& scale_at(const Tensor& scales, Place place) {
  Tensor rows = scales;
  ++rows.rank;
  return static_cast<float*>(scales.data)[offset_of(rows, place, 0)];
}

inline Index integer_of(const Tensor& integers, Index index, Index column = 0) {
  const Index offset = index * integers.strides[0] + column * integers.strides[1];
  return integers.dtype == DType::kInt64 ? static_cast<const std::int64_t*>(integers.data)[offset]
                                         : static_cast<const std::int32_t*>(integers.data)[offset];
}

/// `indices` address the last axes, and are clamped to the shape. So an axis that the table lacks,
/// or that has one entry, broadcasts.
inline Index table_offset_of(const Tensor& table, std::initializer_list<Index> indices) {
  Index offset = 0;
  for (Index axis = table.rank - std::ssize(indices); const Index index : indices) {
    if (axis >= 0)
      offset += std::clamp<Index>(index, 0, table.shape[axis] - 1) * table.strides[axis];
    ++axis;
  }
  return offset;
}

inline double entry_of(const Tensor& table, std::initializer_list<Index> indices) {
  const Index offset = table_offset_of(table, indices);
  if (is_float(table.dtype)) return read_float(table.data, table.dtype, offset);
  if (table.dtype == DType::kBool) return *address_of(table, offset) == std::byte{0} ? 0 : 1;
  if (table.dtype == DType::kInt32) return static_cast<const std::int32_t*>(table.data)[offset];
  return static_cast<double>(static_cast<const std::int64_t*>(table.data)[offset]);
}

inline float per_head(const Tensor& numbers, Index sequence, Index head) {
  const Index first = numbers.rank == 2 ? sequence * numbers.strides[0] : 0;
  return read_float(numbers.data, numbers.dtype, first + head * numbers.strides[numbers.rank - 1]);
}

inline double sink_of(const Problem& problem, Index head) {
  return problem.sinks ? per_head(*problem.sinks, 0, head)
                       : -std::numeric_limits<double>::infinity();
}

inline double descale_of(const std::optional<Tensor>& descales, Index sequence, Index kv_head) {
  return descales ? per_head(*descales, sequence, kv_head) : 1;
}

inline Index sequences_of(const Problem& problem) {
  return problem.cu_seqlens_q ? problem.cu_seqlens_q->shape[0] - 1 : entries_of(problem.q);
}

inline Index product_dims_of(const Problem& problem) {
  return dims_of(problem.q) + (problem.qv ? dims_of(*problem.qv) : 0);
}

inline double scale_of(const Problem& problem) {
  return problem.scale ? *problem.scale : 1 / std::sqrt(product_dims_of(problem));
}

/// The used rows of one sequence.
struct Extent {
  Index entry = 0;
  Index first = 0;
  Index length = 0;

  [[nodiscard]] Place place(Index token, Index head) const { return {entry, first + token, head}; }
};

inline Extent extent_of(const Tensor& rows, const std::optional<Tensor>& starts,
                        const std::optional<Tensor>& used, Index sequence) {
  Extent extent{.entry = sequence, .length = tokens_of(rows)};
  if (starts) {
    const Index first = integer_of(*starts, sequence);
    extent = {.first = first, .length = integer_of(*starts, sequence + 1) - first};
  }
  if (used) extent.length = integer_of(*used, sequence);
  return extent;
}

inline bool sees(const Mask& mask, Index position, Index key) {
  if (mask.causal && key > position) return false;
  if (mask.window_left >= 0 && position - key > mask.window_left) return false;
  if (mask.window_right >= 0 && key - position > mask.window_right) return false;
  return mask.chunk == 0 || (position >= 0 && position / mask.chunk == key / mask.chunk);
}

/// The places and the positions of one sequence's rows.
class SequenceLayout {
 public:
  SequenceLayout(const Problem& problem, Index index)
      : problem_(problem),
        index_(index),
        queries_(extent_of(problem.q, problem.cu_seqlens_q, problem.seqused_q, index)),
        keys_(extent_of(problem.k, problem.cu_seqlens_k, problem.seqused_k, index)) {
    if (const auto& entries = problem.cache.batch_indices)
      keys_.entry = integer_of(*entries, index);
    if (const auto& padding = problem.cache.left_padding) {
      keys_.first = integer_of(*padding, index);
      keys_.length -= keys_.first;
    }
    const auto& totals = problem.interleave.total_seqused_k;
    total_keys_ = totals ? integer_of(*totals, index) : keys_.length;
  }

  [[nodiscard]] const Problem& problem() const { return problem_; }
  [[nodiscard]] Index index() const { return index_; }
  [[nodiscard]] const Extent& queries() const { return queries_; }
  /// In a paged cache, these are the rows that the table maps.
  [[nodiscard]] const Extent& keys() const { return keys_; }

  [[nodiscard]] Place key_place(Index key, Index kv_head) const {
    const Place place = keys_.place(key, kv_head);
    if (!problem_.cache.page_table) return place;
    const Index size = tokens_of(problem_.k);
    return {integer_of(*problem_.cache.page_table, place.entry, place.token / size),
            place.token % size, kv_head};
  }

  [[nodiscard]] Index query_position(Index query) const {
    const bool top_left = problem_.mask.alignment == Alignment::kTopLeft;
    return top_left ? query : query + total_keys_ - queries_.length;
  }

  [[nodiscard]] Index key_position(Index key) const {
    return key * problem_.interleave.world_size + problem_.interleave.rank;
  }

  /// The length, if no query sees any key. Earlier keys may have lost their pages.
  [[nodiscard]] Index first_seen_key() const {
    for (Index key = 0; key < keys_.length; ++key) {
      for (Index query = 0; query < queries_.length; ++query) {
        if (sees(problem_.mask, query_position(query), key_position(key))) return key;
      }
    }
    return keys_.length;
  }

 private:
  const Problem& problem_;
  Index index_;
  Extent queries_;
  Extent keys_;
  Index total_keys_;
};

/// The real values of one sequence's rows in one KV head. In latent attention a query goes on with
/// its qv and a key with its v, so that a score is always one product.
class Operands : public SequenceLayout {
 public:
  using Row = std::vector<double>;

  struct Key {
    Row k;
    Row v;
  };

  Operands(const Problem& problem, Index sequence, Index kv_head)
      : SequenceLayout(problem, sequence), kv_head_(kv_head) {}

  [[nodiscard]] Index product_dims() const { return product_dims_of(problem()); }
  [[nodiscard]] Index value_dims() const { return dims_of(problem().v); }

  [[nodiscard]] Row query(Index query, Index head) const {
    const Place place = queries().place(query, head);
    const Row q = real_row(problem().q, place, problem().quantization.q_descale, {});
    const std::optional<Tensor>& qv = problem().qv;
    return qv ? joined(q, real_row(*qv, place, {}, {})) : q;
  }

  [[nodiscard]] Key key(Index key) const {
    const Place place = key_place(key, kv_head_);
    const Quantization& scales = problem().quantization;
    Key rows{real_row(problem().k, place, scales.k_descale, scales.k_scale),
             real_row(problem().v, place, scales.v_descale, scales.v_scale)};
    if (problem().qv) rows.k = joined(rows.k, rows.v);
    return rows;
  }

 private:
  static Row joined(Row first, const Row& second) {
    first.insert(first.end(), second.begin(), second.end());
    return first;
  }

  [[nodiscard]] Row real_row(const Tensor& rows, Place place, const std::optional<Tensor>& descales,
                             const std::optional<Tensor>& scales) const {
    const double factor =
        scales ? scale_at(*scales, place) : descale_of(descales, index(), kv_head_);
    Row row(dims_of(rows));
    for (Index dim = 0; dim < std::ssize(row); ++dim) {
      row[dim] = factor * element_of(rows, place, dim);
    }
    return row;
  }

  Index kv_head_;
};

}  // namespace onepass::conformance
