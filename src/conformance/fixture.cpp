#include "conformance/fixture.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "conformance/reference.hpp"
#include "core/elements.hpp"

namespace onepass::conformance {
namespace {

std::uint64_t seed_of(const std::string& name) {
  std::uint64_t seed = 0;
  for (const char letter : name) seed = Random(seed + letter).bits();
  return seed;
}

/// Where each packed sequence starts, and then where the last ends.
std::vector<Index> starts_of(const Lengths& lengths) {
  std::vector<Index> starts{lengths.rows_before};
  for (const int used : lengths.used) starts.push_back(starts.back() + used + lengths.padding);
  return starts;
}

Index tokens_for(const Lengths& lengths) {
  if (lengths.packed) return starts_of(lengths).back() + lengths.rows_after;
  int longest = 0;
  for (const int used : lengths.used) longest = std::max(longest, used);
  return longest + lengths.padding;
}

bool has_padding(const Lengths& lengths) {
  if (lengths.packed) return lengths.padding > 0;
  return std::count(lengths.used.begin(), lengths.used.end(), tokens_for(lengths)) !=
         std::ssize(lengths.used);
}

Tensor::Extents shape_for(const Lengths& lengths, int heads, int dims) {
  return {lengths.packed ? 1 : std::ssize(lengths.used), tokens_for(lengths), heads, dims};
}

/// A view of some axes of `tensor`, in the order given.
Tensor with_axes(const Tensor& tensor, std::initializer_list<Axis> axes) {
  Tensor view{.data = tensor.data, .dtype = tensor.dtype};
  for (const Axis axis : axes) {
    view.shape[view.rank] = tensor.shape[axis];
    view.strides[view.rank++] = tensor.strides[axis];
  }
  return view;
}

std::byte* address_of(const Tensor& tensor, Index offset) {
  return static_cast<std::byte*>(tensor.data) + offset * bytes_of(tensor.dtype);
}

Tensor slice_heads(Tensor tensor, Index first, Index count) {
  tensor.data = address_of(tensor, first * tensor.strides[tensor.rank - 2]);
  tensor.shape[tensor.rank - 2] = count;
  return tensor;
}

template <int Depth = 0, typename Visit>
void for_each_offset(const Tensor& tensor, const Visit& visit, Index start = 0) {
  if (Depth == tensor.rank) return visit(start);
  if constexpr (Depth < Tensor::kMaxRank) {
    for (Index i = 0; i < tensor.shape[Depth]; ++i) {
      for_each_offset<Depth + 1>(tensor, visit, start + i * tensor.strides[Depth]);
    }
  }
}

void write_indices(const Tensor& vector, const std::vector<Index>& values) {
  for (Index i = 0; i < std::ssize(values); ++i) {
    const Index offset = i * vector.strides[0];
    if (vector.dtype == DType::kInt64) {
      static_cast<std::int64_t*>(vector.data)[offset] = values[i];
    } else {
      static_cast<std::int32_t*>(vector.data)[offset] = static_cast<std::int32_t>(values[i]);
    }
  }
}

}  // namespace

Fixture::Fixture(const Case& description) : case_(description), random_(seed_of(description.name)) {
  add_inputs();
  add_outputs();
  add_lengths();
  add_score_options();
  problem.mask = case_.mask;
  if (case_.backward) add_gradients(*case_.backward);
}

std::vector<Tensor*> Fixture::tensors_of(Problem& problem) {
  std::vector<Tensor*> tensors{&problem.q, &problem.k, &problem.v, &problem.out};
  for (std::optional<Tensor>* optional :
       {&problem.lse, &problem.cu_seqlens_q, &problem.cu_seqlens_k, &problem.seqused_q,
        &problem.seqused_k, &problem.alibi_slopes, &problem.sinks}) {
    if (*optional) tensors.push_back(&**optional);
  }
  return tensors;
}

// NOLINTNEXTLINE(readability-make-member-function-const): it writes through `problem`'s pointers.
void Fixture::poison_outputs() {
  const auto poison = [](const Tensor& tensor) {
    for_each_offset(tensor, [&](Index offset) {
      std::fill_n(address_of(tensor, offset), bytes_of(tensor.dtype), kPoison);
    });
  };
  if (backward) {
    for (const Tensor* gradient : {&backward->dq, &backward->dk, &backward->dv}) poison(*gradient);
    if (backward->dsinks) poison(*backward->dsinks);
    return;
  }
  poison(problem.out);
  if (problem.lse) poison(*problem.lse);
}

Tensor Fixture::allocate(const char* name, DType dtype, Tensor::Extents shape,
                         const Layout& layout) {
  Tensor tensor{.dtype = dtype, .rank = 4, .shape = shape};
  Index start = layout.offset;
  Index elements = layout.dim_stride;
  for (const Axis axis : layout.heads_first ? std::array{kDim, kToken, kHead, kBatch}
                                            : std::array{kDim, kHead, kToken, kBatch}) {
    if (axis == layout.broadcast) continue;
    const Index size = std::max<Index>(shape[axis], 1);
    tensor.strides[axis] = axis == layout.reversed ? -elements : elements;
    if (axis == layout.reversed) start += (size - 1) * elements;
    elements = elements * size + (axis == kDim ? layout.row_gap : 0);
  }
  Buffer& buffer = buffers.emplace_back(name, (layout.offset + elements) * bytes_of(dtype));
  tensor.data = buffer.bytes.data() + Buffer::kGuardBytes + start * bytes_of(dtype);
  return tensor;
}

Tensor Fixture::rows(const char* name, const Lengths& lengths, int heads, int dims,
                     const Layout& layout) {
  const Tensor tensor = allocate(name, case_.dtype, shape_for(lengths, heads, dims), layout);
  return lengths.packed ? with_axes(tensor, {kToken, kHead, kDim}) : tensor;
}

Tensor Fixture::vector(const char* name, DType dtype, std::int64_t size) {
  return with_axes(allocate(name, dtype, {1, 1, 1, size}, {.dim_stride = case_.vector_stride}),
                   {kDim});
}

Tensor Fixture::indices(const char* name, const std::vector<std::int64_t>& values) {
  const Tensor tensor = vector(name, case_.index_dtype, std::ssize(values));
  write_indices(tensor, values);
  return tensor;
}

void Fixture::add_inputs() {
  const int heads = case_.heads;
  const int kv_heads = case_.kv_heads;
  if (case_.interleaved) {
    const Tensor qkv =
        rows("qkv", case_.queries, heads + 2 * kv_heads, case_.head_dim, case_.q_layout);
    problem.q = slice_heads(qkv, 0, heads);
    problem.k = slice_heads(qkv, heads, kv_heads);
    problem.v = slice_heads(qkv, heads + kv_heads, kv_heads);
  } else {
    problem.q = rows("q", case_.queries, heads, case_.head_dim, case_.q_layout);
    problem.k = rows("k", case_.keys, kv_heads, case_.head_dim, case_.k_layout);
    problem.v = rows("v", case_.keys, kv_heads, case_.value_dim, case_.v_layout);
  }
  fill(problem.q, case_.queries, case_.q);
  fill(problem.k, case_.keys, case_.k);
  fill(problem.v, case_.keys, case_.v);
}

void Fixture::add_outputs() {
  problem.out = rows("out", case_.queries, case_.heads, case_.value_dim, case_.out_layout);
  if (case_.lse) problem.lse = row_numbers("lse");
}

/// A float32 number for each query row, as in LSE.
Tensor Fixture::row_numbers(const char* name) {
  const Tensor lse =
      allocate(name, DType::kFloat32, shape_for(case_.queries, case_.heads, 1), case_.lse_layout);
  return case_.queries.packed ? with_axes(lse, {kHead, kToken})
                              : with_axes(lse, {kBatch, kHead, kToken});
}

void Fixture::add_lengths() {
  const Lengths& queries = case_.queries;
  const Lengths& keys = case_.keys;
  if (queries.packed) problem.cu_seqlens_q = indices("cu_seqlens_q", starts_of(queries));
  if (keys.packed) problem.cu_seqlens_k = indices("cu_seqlens_k", starts_of(keys));
  if (has_padding(queries)) {
    problem.seqused_q = indices("seqused_q", {queries.used.begin(), queries.used.end()});
  }
  if (has_padding(keys))
    problem.seqused_k = indices("seqused_k", {keys.used.begin(), keys.used.end()});
  if (const auto& bad = case_.bad_lengths)
    problem.*bad->argument = indices("the bad lengths", bad->values);
}

void Fixture::add_score_options() {
  problem.scale = case_.scale;
  problem.softcap = case_.softcap;
  const DType dtype = case_.per_head_dtype;
  if (case_.alibi != Slopes::kNone) {
    const Tensor table =
        allocate("alibi_slopes", dtype, {std::ssize(case_.queries.used), 1, 1, case_.heads},
                 {.dim_stride = case_.vector_stride});
    const Tensor slopes = case_.alibi == Slopes::kPerHead ? with_axes(table, {kDim})
                                                          : with_axes(table, {kBatch, kDim});
    for_each_offset(slopes, [&](Index offset) {
      write_float(slopes.data, dtype, offset,
                  std::exp2(static_cast<float>(random_.between(-80, -10)) / 10));
    });
    problem.alibi_slopes = slopes;
  }
  if (!case_.sinks.empty()) {
    const Tensor sinks = vector("sinks", dtype, case_.heads);
    for (int head = 0; head < case_.heads; ++head) {
      write_float(sinks.data, dtype, head * sinks.strides[0],
                  case_.sinks[head % case_.sinks.size()]);
    }
    problem.sinks = sinks;
  }
}

void Fixture::fill(const Tensor& tensor, const Lengths& lengths, const Values& values) {
  if (const std::optional<float> padding = case_.padding_value) {
    for_each_offset(
        tensor, [&](Index offset) { write_float(tensor.data, tensor.dtype, offset, *padding); });
  }
  const std::vector<Index> starts = starts_of(lengths);
  for (int sequence = 0; sequence < std::ssize(lengths.used); ++sequence) {
    const Extent extent =
        lengths.packed ? Extent{.first = starts[sequence]} : Extent{.entry = sequence};
    const int length = lengths.used[sequence];
    for (int token = 0; token < length; ++token) {
      for (int head = 0; head < heads_of(tensor); ++head) {
        for (int dim = 0; dim < dims_of(tensor); ++dim) {
          const float noise = random_.normal();
          write_float(tensor.data, tensor.dtype, offset_of(tensor, extent.place(token, head), dim),
                      values ? values({sequence, token, head, dim, length, noise}) : noise);
        }
      }
    }
  }
}

}  // namespace onepass::conformance
