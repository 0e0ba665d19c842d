// Caches as ggml holds them: quantised blocks, k and v of different types, and float32 queries.
#include <string>
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum DType;

void add_pair(Cases& cases, DType keys, DType values, const char* variant, Case description) {
  description.cache.dtype = keys;
  description.cache.value_dtype = values;
  cases.add(concat("serving/ggml/", name_of(keys), "_", name_of(values), "/", variant), kFloat32,
            description);
}

void add_decode_and_prefill(Cases& cases, DType keys, DType values) {
  add_pair(cases, keys, values, "decode",
           {.queries = dense(2, 1), .keys = cached({301, 45}), .kv_heads = 1, .head_dim = 128});
  add_pair(cases, keys, values, "prefill",
           {.queries = dense(1, 70), .keys = dense(1, 150), .kv_heads = 2, .mask = kCausal});
}

}  // namespace

void add_block_cases(Cases& cases) {
  for (const DType dtype : {kFloat16, kBFloat16, kQ8_0, kQ4_0, kQ4_1, kQ5_0, kQ5_1, kIq4Nl}) {
    add_decode_and_prefill(cases, dtype, dtype);
  }
  for (const auto& [keys, values] :
       {std::pair{kQ8_0, kQ5_1}, {kQ8_0, kQ4_0}, {kFloat16, kQ4_1}, {kIq4Nl, kFloat32}}) {
    add_decode_and_prefill(cases, keys, values);
  }
  // A float16 sum would overflow on these values, or stall.
  for (const int value : {1, 1000}) {
    add_pair(cases, kFloat16, kFloat16, concat("long_sum_of_", value).c_str(),
             {.queries = dense(1, 20),
              .keys = dense(1, 8192),
              .heads = 1,
              .q = constant(0),
              .v = constant(static_cast<float>(value)),
              .exact = true});
  }
  for (const DType dtype : {kQ8_0, kQ4_0}) {
    add_pair(cases, dtype, dtype, "long_decode",
             {.queries = dense(1, 2), .keys = dense(1, 5000), .kv_heads = 1, .mask = kCausal});
    add_pair(cases, dtype, dtype, "odd_blocks",
             {.queries = dense(2, 3),
              .keys = cached({77, 130}),
              .kv_heads = 2,
              .head_dim = 96,
              .value_dim = 32,
              .cache = {.page_size = 16},
              .k_layout = {.offset = 1, .row_gap = 1}});
    add_pair(cases, dtype, dtype, "latent",
             {.queries = dense(1, 2),
              .keys = dense(1, 100),
              .kv_heads = 1,
              .value_dim = 512,
              .latent = true,
              .storage = Storage::kKvByDims});
    cases.add(concat("serving/ggml/", name_of(dtype), "/narrower_queries"), kBFloat16,
              {.kv_heads = 2, .mask = kCausal, .cache = {.dtype = dtype}});
  }
}

}  // namespace onepass::conformance
