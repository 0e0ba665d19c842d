#include "cuda/route.hpp"

#include "core/errors.hpp"
#include "cuda/decode_tiling.hpp"
#include "cuda/staging.hpp"
#include "cuda/tiling.hpp"
#include "cuda/variant.hpp"
#include "cuda/workload.hpp"

namespace onepass::cuda {
namespace {

void require_cache_type(const char* name, DType dtype, const Call& call) {
  if (is_narrow(dtype) || dtype == call.dtype) return;
  fail(ErrorCode::kUnsupported, name, " is ", name_of(dtype), " and out is ", name_of(call.dtype),
       ", but on CUDA a cache must be of out's type, or float8, int8 or int4");
}

LayerKind layer_of(const Call& call) {
  if (call.max_bias != 0)
    fail(ErrorCode::kUnsupported, "CUDA takes no max_bias: pass alibi_slopes");
  require_cache_type("k", call.key_dtype, call);
  require_cache_type("v", call.value_dtype, call);
  LayerKind layer = common_layer(call);
  // The softmax needs a positive scale. ALiBi's kernels apply the scale first, so they take any.
  layer.alibi |= call.scores.scale <= 0;
  if (is_narrow(call.key_dtype)) layer.cache_dtype = call.key_dtype;
  layer.float8_queries = call.query_dtype == DType::kFloat8;
  layer.latent = call.qv.data != nullptr;
  layer.paged = static_cast<bool>(call.batch.pages);
  layer.batch_invariant = call.batch_invariant;
  layer.quantize = call.quantize;
  return layer;
}

/// The most query rows that a sequence may have and still be decoded.
int decode_tokens(const Call& call, const LayerKind& layer, int multiprocessors) {
  const Batch& batch = call.batch;
  const int queries = typical_tokens(batch, batch.queries);
  const int keys = lesser(typical_tokens(batch, batch.keys), call.visibility.left);
  // Keys that are few, or not many more than their queries, are no cache. Splitting gains nothing.
  // But a sequence that decodes stays exact.
  const bool is_lossy = call.quantize || is_narrow(call.query_dtype);
  if (keys <= 256 && !batch.pages && !is_lossy) return 0;
  if (batch.keys.starts && keys / 4 < queries) return 0;

  const int short_query = greater(kSlabRows / batch.group, 1);
  if (likely_longest_query(call) <= short_query) return kMaxTokens;
  if (keys <= 256 && !is_lossy) return 0;  // A second launch would cost more than it gains.
  // Unless their keys are split, a few rows leave most multiprocessors idle.
  const bool is_few = batch.query_rows() <= Offset{multiprocessors} * kSlabRows / 2;
  if (is_few && keys >= 2048 + queries && (is_lossy || !may_split_keys(layer))) return kMaxTokens;
  return batch.queries.starts && batch.size > 1 ? short_query : 0;
}

}  // namespace

void require_served(const LayerKind& layer, const Architecture& architecture) {
  if (layer.quantize && !architecture.is_hopper()) {
    fail(ErrorCode::kUnsupported, "quantize needs Hopper's FP8 tensor cores, but the GPU is ",
         architecture.name);
  }
}

bool only_decodes(const LayerKind& layer, const Architecture& architecture) {
  const bool multiplies_bytes = layer.float8_queries && architecture.is_hopper();
  return is_wide(layer) || (layer.cache_dtype && !multiplies_bytes);
}

Route choose_route(const Call& call, const Architecture& architecture, int multiprocessors) {
  Route route{.layer = layer_of(call)};
  require_served(route.layer, architecture);
  // Only the decode kernel reads a misaligned cache in place, and its bits are not the prefill
  // kernel's. So batch indices must not decide that for a call that is batch-invariant.
  route.cache_in_place = route.layer.paged || route.layer.cache_dtype ||
                         (call.batch.keys.batch_indices && !call.batch_invariant);
  route.cache_aligned = !route.cache_in_place || Staging::is_cache_aligned(call);

  if (only_decodes(route.layer, architecture) || !route.cache_aligned) {
    if (call.dropout) {
      fail(ErrorCode::kUnsupported, "on CUDA, dropout needs head sizes of at most 256, no qv, and ",
           "no cache that is misaligned, or narrower than q");
    }
    route.decode_tokens = kMaxTokens;
  } else if (!call.batch_invariant && !call.dropout) {
    route.decode_tokens = decode_tokens(call, route.layer, multiprocessors);
  }
  route.decodes = route.decode_tokens > 0;
  route.prefills = route.decode_tokens < kMaxTokens;
  return route;
}

}  // namespace onepass::cuda
