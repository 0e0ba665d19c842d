#include "conformance/fixture.hpp"

#include <algorithm>
#include <array>
#include <cmath>

#include "conformance/encode_block.hpp"
#include "conformance/operands.hpp"
#include "conformance/tensors.hpp"
#include "core/elements.hpp"
#include "core/portable/quantize.hpp"
#include "core/problem_tensors.hpp"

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
  return lengths.longest_with_padding();
}

bool has_padding(const Lengths& lengths) {
  if (lengths.packed) return lengths.padding > 0;
  return std::count(lengths.used.begin(), lengths.used.end(), tokens_for(lengths)) !=
         std::ssize(lengths.used);
}

Tensor::Extents shape_for(const Lengths& lengths, int heads, int dims) {
  return {lengths.packed ? 1 : std::ssize(lengths.used), tokens_for(lengths), heads, dims};
}

/// Fills one of the inputs, a row at a time.
struct Filler {
  const Tensor& tensor;
  const Values& values;
  const std::optional<Tensor>& descales;
  const std::optional<Tensor>& scales;

  void fill(Element at, Place place, Index kv_head, Random& random) const {
    std::vector<float> row(dims_of(tensor));
    for (at.dim = 0; at.dim < std::ssize(row); ++at.dim) {
      at.noise = random.normal();
      row[at.dim] = values ? values(at) : at.noise;
    }
    if (is_block(tensor.dtype)) return store_blocks(row, place);
    if (scales) return store_integers(row, place, scale_at(*scales, place));
    const auto descale = static_cast<float>(descale_of(descales, at.sequence, kv_head));
    for (Index dim = 0; dim < std::ssize(row); ++dim) {
      store(tensor, offset_of(tensor, place, dim), descale == 0 ? row[dim] : row[dim] / descale);
    }
  }

  /// As the cache write does, so about half of the scales are negative.
  void store_integers(const std::vector<float>& row, Place place, float& scale) const {
    unsigned greatest = 0;
    for (const float value : row) greatest = std::max(greatest, IntegerScale::key_of(value));
    const IntegerScale integers(tensor.dtype, greatest);
    scale = integers.value();
    const bool pairs = tensor.dtype == DType::kInt4Pair;
    for (Index i = 0; i < tensor.shape[tensor.rank - 1]; ++i) {
      const unsigned byte =
          pairs ? (integers.quantize(row[2 * i]) & 15) | integers.quantize(row[2 * i + 1]) << 4
                : integers.quantize(row[i]);
      *address_of(tensor, offset_of(tensor, place, i)) = static_cast<std::byte>(byte);
    }
  }

  void store_blocks(std::span<const float> row, Place place) const {
    const std::size_t size = values_in(tensor.dtype);
    for (Index i = 0; i < tensor.shape[tensor.rank - 1]; ++i) {
      encode_block({tensor.dtype}, row.subspan(i * size, size),
                   address_of(tensor, offset_of(tensor, place, i)));
    }
  }

  static void store(const Tensor& floats, Index offset, float value) {
    if (floats.dtype != DType::kFloat8)
      return write_float(floats.data, floats.dtype, offset, value);
    *address_of(floats, offset) = std::byte{narrow_float8(value)};
  }
};

}  // namespace

Fixture::Fixture(const Case& description) : case_(description), random_(seed_of(description.name)) {
  problem.mask = case_.mask;
  problem.batch_invariant = case_.batch_invariant;
  problem.max_seqlen_q = case_.max_seqlen_q;
  const Placement placement = place_keys();
  add_inputs(placement.slots);
  add_outputs();
  add_lengths(placement.keys);
  add_cache_layout(placement);
  add_quantization();
  if (case_.backward) add_gradients(*case_.backward);
  fill_inputs();
  add_score_options();
  spoil_unused_pages();
  if (case_.bad_lengths) spoil_lengths(*case_.bad_lengths);
  add_variant();
  problem.quantize = case_.quantize;  // Only now, since the variant validates on the CPU.
  add_plan();
  if (case_.batch_invariant) add_retellings();
  if (backward && case_.backward) complete_backward(*backward, case_.backward->merged);
}

std::vector<Tensor*> Fixture::tensors_of(Problem& problem) {
  std::vector<Tensor*> tensors = tensors_of(problem.mask.pattern);
  for (Tensor* tensor : onepass::tensors_of(problem)) tensors.push_back(tensor);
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
    if (backward->dbias) poison(*backward->dbias);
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
  if (layout.far) {
    const Index entries = (Index{1} << 31) / tensor.strides[kBatch] + 1;
    tensor.shape[kBatch] += entries;
    tensor.data = address_of(tensor, -entries * tensor.strides[kBatch]);
    buffer.skipped_bytes = round_up<Index>(entries * tensor.strides[kBatch] * bytes_of(dtype), 256);
  }
  return tensor;
}

Tensor Fixture::rows(const char* name, DType dtype, const Lengths& lengths, int heads, int dims,
                     const Layout& layout) {
  const Tensor tensor =
      allocate(name, dtype, shape_for(lengths, heads, dims / values_in(dtype)), layout);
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

void Fixture::add_inputs(const Lengths& slots) {
  const int heads = case_.heads;
  const int kv_heads = case_.kv_heads;
  const int head_dim = case_.head_dim;
  const int value_dim = case_.value_dim;
  const DType query_dtype = case_.cache.float8_queries ? DType::kFloat8 : case_.dtype;
  const DType cache_dtype = case_.cache.dtype.value_or(case_.dtype);
  const int fused_heads = case_.storage == Storage::kQkvByHeads ? 2 * kv_heads : 0;
  Tensor shared =
      rows("q", query_dtype, case_.queries, heads + fused_heads, head_dim, case_.q_layout);
  problem.q = sliced(shared, kHead, 0, heads);
  if (case_.latent)
    problem.qv = rows("qv", case_.dtype, case_.queries, heads, value_dim, case_.q_layout);

  if (case_.storage == Storage::kSeparate) {
    problem.k = rows("k", cache_dtype, slots, kv_heads, head_dim, case_.k_layout);
    problem.v = rows("v", case_.cache.value_dtype.value_or(cache_dtype), slots, kv_heads, value_dim,
                     case_.v_layout);
  } else if (case_.storage == Storage::kKvByDims) {
    shared = rows("k and v", cache_dtype, slots, kv_heads, value_dim + head_dim, case_.k_layout);
    const int per_element = values_in(cache_dtype);
    problem.v = sliced(shared, kDim, 0, value_dim / per_element);
    problem.k = sliced(shared, kDim, value_dim / per_element, head_dim / per_element);
  } else {
    if (case_.storage == Storage::kKvByHeads) {
      shared = rows("k and v", cache_dtype, slots, 2 * kv_heads, head_dim, case_.k_layout);
    }
    problem.k = sliced(shared, kHead, heads_of(shared) - kv_heads - kv_heads, kv_heads);
    problem.v = sliced(shared, kHead, heads_of(shared) - kv_heads, kv_heads);
  }
}

void Fixture::add_outputs() {
  problem.out =
      rows("out", case_.dtype, case_.queries, case_.heads, case_.value_dim, case_.out_layout);
  if (case_.lse) problem.lse = row_numbers("lse");
}

/// A float32 number for each query row, as in LSE.
Tensor Fixture::row_numbers(const char* name) {
  const Tensor lse =
      allocate(name, DType::kFloat32, shape_for(case_.queries, case_.heads, 1), case_.lse_layout);
  return case_.queries.packed ? with_axes(lse, {kHead, kToken})
                              : with_axes(lse, {kBatch, kHead, kToken});
}

void Fixture::add_lengths(const Lengths& keys) {
  const Lengths& queries = case_.queries;
  if (queries.packed) problem.cu_seqlens_q = indices("cu_seqlens_q", starts_of(queries));
  if (keys.packed) problem.cu_seqlens_k = indices("cu_seqlens_k", starts_of(keys));
  if (has_padding(queries)) {
    problem.seqused_q = indices("seqused_q", {queries.used.begin(), queries.used.end()});
  }
  if (has_padding(keys) || case_.cache.page_size > 0) {
    problem.seqused_k = indices("seqused_k", {keys.used.begin(), keys.used.end()});
  }
  const auto& [world_size, rank, totals] = case_.ranks;
  if (totals.empty()) return;
  problem.interleave = {world_size, rank,
                        indices("total_seqused_k", {totals.begin(), totals.end()})};
}

void Fixture::spoil_lengths(const BadLengths& bad) {
  std::optional<Tensor>& argument = bad.argument(problem);
  if (!argument) argument = indices("the bad lengths", bad.values);
  write_indices(*argument, bad.values);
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

void Fixture::fill_inputs() {
  if (const std::optional<float> padding = case_.padding_value) {
    for (const Tensor& tensor : {problem.q, problem.k, problem.v}) {
      for_each_offset(tensor, [&](Index offset) { Filler::store(tensor, offset, *padding); });
    }
  }
  const auto fill = [&](const Filler& filler, bool holds_keys) {
    const int heads = holds_keys ? case_.kv_heads : case_.heads;
    for (int index = 0; index < std::ssize(case_.queries.used); ++index) {
      const SequenceLayout sequence(problem, index);
      const int length = (holds_keys ? case_.keys : case_.queries).used[index];
      for (int token = 0; token < length; ++token) {
        for (int head = 0; head < heads; ++head) {
          filler.fill(
              {.sequence = index, .token = token, .head = head, .length = length},
              holds_keys ? sequence.key_place(token, head) : sequence.queries().place(token, head),
              head / (heads / case_.kv_heads), random_);
        }
      }
    }
  };
  const Quantization& scales = problem.quantization;
  fill({problem.q, case_.q, scales.q_descale, {}}, false);
  fill({problem.k, case_.k, scales.k_descale, scales.k_scale}, true);
  fill({problem.v, case_.v, scales.v_descale, scales.v_scale}, true);
  if (problem.qv) fill({*problem.qv, {}, {}, {}}, false);
  if (backward && case_.backward) fill({backward->dout, case_.backward->dout, {}, {}}, false);
}

}  // namespace onepass::conformance
