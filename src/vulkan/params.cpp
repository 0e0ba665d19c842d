#include "vulkan/params.hpp"

#include <bit>
#include <utility>

#include "core/errors.hpp"

namespace onepass::vulkan {
namespace {

constexpr bool same(int number, DType dtype) { return number == static_cast<int>(dtype); }
static_assert(same(kFloat32, DType::kFloat32) && same(kFloat16, DType::kFloat16) &&
              same(kBFloat16, DType::kBFloat16) && same(kFloat8, DType::kFloat8) &&
              same(kInt8, DType::kInt8) && same(kInt4Pair, DType::kInt4Pair) &&
              same(kQ80, DType::kQ8_0) && same(kQ40, DType::kQ4_0) && same(kQ41, DType::kQ4_1) &&
              same(kQ50, DType::kQ5_0) && same(kQ51, DType::kQ5_1) && same(kIq4Nl, DType::kIq4Nl));

uint64_t address_of(const void* data) { return std::bit_cast<std::uintptr_t>(data); }

/// `view`'s strides count `unit` bytes.
View view_of(const char* name, const HeadsView& view, DType dtype, int unit) {
  const auto short_stride = [&](Offset stride) {
    if (!std::in_range<int>(stride * unit)) {
      fail(ErrorCode::kUnsupported, name, " has a stride of ", stride * unit,
           " bytes, but on Vulkan only that of the first of four axes may reach 2 GiB");
    }
    return static_cast<int>(stride * unit);
  };
  return {.address = address_of(view.data),
          .batch_stride = view.batch_stride * unit,
          .token_stride = short_stride(view.token_stride),
          .head_stride = short_stride(view.head_stride),
          .dim_stride = short_stride(view.dim_stride),
          .dtype = static_cast<int>(dtype)};
}

View view_of(const char* name, const HeadsView& view, DType dtype = DType::kFloat32) {
  return view_of(name, view, dtype, bytes_of(dtype));
}

View view_of(const char* name, const PerHeadView& view) {
  return view_of(name,
                 {.data = const_cast<void*>(view.data),
                  .batch_stride = view.sequence_stride,
                  .head_stride = view.head_stride},
                 view.dtype);
}

View view_of(const char* name, const Table& table) {
  const auto [batch, head, query, key] = table.byte_strides;
  return view_of(name, {table.data, batch, query, head, key}, table.dtype, 1);
}

Indices indices_of(const IndexView& view) { return {address_of(view.data), view.byte_stride}; }

Lengths lengths_of(const Sequences& sequences) {
  return {indices_of(sequences.starts), indices_of(sequences.used),
          indices_of(sequences.batch_indices), indices_of(sequences.left_padding)};
}

Params params_of(const Call& call) {
  const Batch& batch = call.batch;
  return {.q = view_of("q", call.q, call.query_dtype),
          .k = view_of("k", call.k, call.key_dtype),
          .v = view_of("v", call.v, call.value_dtype),
          .result = view_of("out", call.out, call.dtype),
          .bias = view_of("bias", call.bias),
          .sinks = view_of("sinks", call.scores.sinks),
          .sequences = batch.size,
          .query_tokens = batch.queries.tokens,
          .key_tokens = batch.keys.tokens,
          .kv_heads = batch.kv_heads(),
          .group = batch.group,
          .head_dim = call.head_dim,
          .value_dim = call.value_dim,
          .window_left = call.visibility.left,
          .window_right = call.visibility.right,
          .scale = call.scores.scale,
          .softcap = call.scores.softcap};
}

Extras extras_of(const Call& call) {
  const Batch& batch = call.batch;
  const Scales& scales = call.scales;
  const bool by_row = scales.k_scale.data != nullptr;
  const auto bias_limit = [&](int axis) {
    return call.bias && call.bias.size(axis) > 1 ? call.bias.size(axis) : kMaxTokens;
  };
  return {.queries = lengths_of(batch.queries),
          .keys = lengths_of(batch.keys),
          .total_keys = indices_of(batch.total_keys),
          .page_table = indices_of(batch.pages.table),
          .page_row_stride = batch.pages.row_bytes,
          .page_size = batch.pages.size,
          .page_count = batch.pages.count,
          .key_entries = batch.keys.entries,
          .chunk = call.visibility.chunk,
          .world_size = call.visibility.world_size,
          .rank = call.visibility.rank,
          .most_queries = bias_limit(-2),
          .most_keys = bias_limit(-1),
          .max_bias = call.max_bias,
          .is_top_left = call.visibility.top_left ? 1 : 0,
          .lse = view_of("lse", call.lse),
          .qv = view_of("qv", call.qv, call.dtype),
          .slopes = view_of("alibi_slopes", call.scores.alibi_slopes),
          .q_scale = view_of("q_descale", scales.q_descale),
          .k_scale =
              by_row ? view_of("k_scale", scales.k_scale) : view_of("k_descale", scales.k_descale),
          .v_scale =
              by_row ? view_of("v_scale", scales.v_scale) : view_of("v_descale", scales.v_descale)};
}

bool needs_extras(const Call& call) {
  const Batch& batch = call.batch;
  return batch.queries.has_lengths() || batch.keys.has_lengths() || batch.total_keys ||
         call.visibility.chunk > 0 || call.visibility.top_left || call.lse.data != nullptr ||
         call.qv.data != nullptr || call.scores.alibi_slopes || call.max_bias > 0 ||
         is_narrow(call.key_dtype);
}

bool is_dense(const View& view, int size) {
  const auto dtype = static_cast<DType>(view.dtype);
  if (view.address == 0) return true;
  if (is_block(dtype)) return view.token_stride % 4 == 0;
  const int alignment = lesser(kChunk * bytes_of(dtype) / values_in(dtype), 16);
  const uint64_t offsets = view.address | view.batch_stride | view.token_stride | view.head_stride;
  return size % kChunk == 0 && view.dim_stride == bytes_of(dtype) && offsets % alignment == 0;
}

}  // namespace

Arguments::Arguments(const Call& call)
    : params(params_of(call)), extras(extras_of(call)), has_extras(needs_extras(call)) {}

bool Arguments::has_dense_rows() const {
  return is_dense(params.q, params.head_dim) && is_dense(params.k, params.head_dim) &&
         is_dense(params.v, params.value_dim) && is_dense(extras.qv, params.value_dim);
}

bool Arguments::has_dense_bias() const { return is_dense(params.bias, extras.most_keys); }

}  // namespace onepass::vulkan
