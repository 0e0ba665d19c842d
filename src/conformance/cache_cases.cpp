// Cases that vary how a cache is laid out and what it holds. Unused slots and scales hold NaN, and
// unused table entries hold garbage.
#include <cmath>
#include <limits>
#include <utility>

#include "conformance/case.hpp"
#include "conformance/random.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

/// Adds a decode step, and a step that has prefills too.
void add_both(Cases& cases, const std::string& name, Case description) {
  description.kv_heads = 2;
  description.mask.causal = true;
  description.queries = dense(5, 1);
  description.keys = cached({700, 1, 63, 0, 257});
  cases.add("serving/" + name + "_decode", description.dtype, description);
  description.queries = packed({140, 1, 20, 3});
  description.keys = padded({333, 300, 20, 65});
  cases.add("serving/" + name + "_mixed", description.dtype, description);
}

void add_pages(Cases& cases) {
  for (const int size : {1, 3, 16, 64, 256}) {
    const std::string name = concat("pages/of_", size);
    const Cache cache{.page_size = size};
    add_both(cases, name, {.cache = cache});
    add_both(cases, name + "_head_major",
             {.head_dim = 128, .cache = cache, .k_layout = {.heads_first = true}});
    add_both(cases, name + "_freed_before_window", {.mask = {.window_left = 37}, .cache = cache});
  }
  add_both(cases, "pages/of_48", {.cache = {.page_size = 48}, .dtype = DType::kFloat32});
  add_both(cases, "pages/of_400", {.cache = {.page_size = 400}});

  const Cache cache{.page_size = 16};
  const std::pair<const char*, Layout> layouts[] = {
      {"gaps", {.row_gap = 8}},           {"odd_gaps", {.row_gap = 3}},
      {"misaligned", {.offset = 1}},      {"dim_stride_2", {.dim_stride = 2}},
      {"reversed", {.reversed = kBatch}},
  };
  for (const auto& [name, layout] : layouts) {
    add_both(cases, concat("pages/", name),
             {.cache = cache, .q_layout = layout, .out_layout = layout});
  }
  add_both(cases, "pages/one_buffer", {.cache = cache, .storage = Storage::kKvByHeads});
  add_both(cases, "pages/one_buffer_head_major",
           {.cache = cache, .k_layout = {.heads_first = true}, .storage = Storage::kKvByHeads});
  add_both(cases, "pages/one_row", {.cache = cache, .storage = Storage::kKvByDims});
  add_both(cases, "pages/strided_int64_table",
           {.cache = cache, .index_dtype = DType::kInt64, .vector_stride = 3});
  cases.add("serving/pages/table_exactly_wide_enough", kBFloat16,
            {.queries = dense(1, 1), .keys = cached({17}), .cache = cache});
  cases.add(
      "serving/pages/table_far_too_wide", kBFloat16,
      {.queries = dense(2, 1), .keys = {.used = {17, 40}, .padding = 200000}, .cache = cache});
  cases.add("serving/pages/table_of_no_columns", kBFloat16,
            {.queries = dense(2, 1), .keys = cached({0, 0}), .cache = cache});
}

void add_addressing(Cases& cases) {
  for (const int size : {0, 16, 64}) {
    const std::string name = size == 0 ? "contiguous/" : concat("pages/of_", size, "_");
    const std::vector<int> padding{5, 0, 70, 16, 129};
    add_both(cases, name + "batch_indices", {.cache = {.page_size = size, .batch_indices = true}});
    add_both(cases, name + "left_padding", {.cache = {.page_size = size, .left_padding = padding}});
    add_both(cases, name + "indices_padding_and_window",
             {.mask = {.window_left = 50},
              .cache = {.page_size = size, .batch_indices = true, .left_padding = padding},
              .index_dtype = DType::kInt64});
    cases.add("serving/" + name + "infinite_unused_slots", kBFloat16,
              {.queries = dense(2, 1),
               .keys = {.used = {1, 45}, .padding = 83},
               .cache = {.page_size = size},
               .padding_value = std::numeric_limits<float>::infinity()});
  }
  add_both(cases, "contiguous/lengths_alone", {});
  for (const Cache& cache : {Cache{.batch_indices = true}, Cache{.page_size = 16}}) {
    cases.add(
        concat("serving/", cache.batch_indices ? "contiguous" : "pages", "/beyond_32_bit_offsets"),
        kBFloat16,
        {.queries = packed({1, 70}),
         .keys = cached({300, 100}),
         .kv_heads = 2,
         .cache = cache,
         .k_layout = {.far = true},
         .storage = Storage::kKvByHeads});
  }
}

/// Rows whose scales, in a cache of integers up to `limit`, span 1e-4 to 1e2. All those of sequence
/// 0 are at the small end. Heads from `wide_heads` on keep ordinary values.
Values spanning(int limit, int wide_heads) {
  return [=](const Element& at) {
    if (at.head >= wide_heads) return at.noise;
    const int tenths = Random(at.token * 8 + at.head).between(-40, at.sequence == 0 ? -35 : 20);
    const float scale = std::pow(10.0F, static_cast<float>(tenths) / 10);
    return at.noise / 2.5F * static_cast<float>(limit) * scale;
  };
}

void add_narrow_type(Cases& cases, const std::string& name, const Cache& narrow) {
  const auto with_pages = [&](int size) {
    Cache cache = narrow;
    cache.page_size = size;
    return cache;
  };
  const Case wide{.head_dim = 128, .cache = with_pages(16)};
  const Case half{
      .cache = with_pages(64), .k_layout = {.heads_first = true}, .dtype = DType::kFloat16};
  for (Case description : {wide, half}) {
    add_both(cases, name + "/paged", description);
    if (narrow.dtype == DType::kFloat8) continue;
    // Large keys leave one weight standing, so only one KV head has them.
    const int limit = narrow.dtype == DType::kInt8 ? 128 : 8;
    description.k = spanning(limit, 1);
    description.v = spanning(limit, 2);
    add_both(cases, name + "/wide_scales", description);
  }
  add_both(
      cases, name + "/pages_of_3_and_window",
      {.head_dim = 128, .mask = {.window_left = 100}, .cache = with_pages(3), .sinks = {1, -2}});
  add_both(cases, name + "/odd_strides",
           {.head_dim = 128,
            .cache = with_pages(16),
            .vector_stride = 2,
            .k_layout = {.offset = 1, .row_gap = 3}});
  add_both(cases, name + "/odd_head_size",
           {.head_dim = 42, .cache = with_pages(5), .dtype = DType::kFloat32});
  Case contiguous{.head_dim = 128, .cache = with_pages(0), .storage = Storage::kKvByHeads};
  contiguous.cache.batch_indices = true;
  contiguous.cache.left_padding = {3, 70};
  add_both(cases, name + "/contiguous", contiguous);
  cases.add("serving/" + name + "/packed_keys", kBFloat16,
            {.queries = packed({70, 1}),
             .keys = packed({90, 200}),
             .kv_heads = 2,
             .head_dim = 128,
             .cache = narrow});
  cases.add("serving/" + name + "/long_decode", kBFloat16,
            {.queries = dense(2, 3),
             .keys = cached({6000, 100}),
             .kv_heads = 1,
             .head_dim = 128,
             .mask = kCausal,
             .cache = with_pages(16)});
}

void add_narrow_caches(Cases& cases) {
  constexpr DType kFloat8 = DType::kFloat8;
  add_narrow_type(cases, "float8", {.dtype = kFloat8, .descales = Descales::kPerHead});
  add_narrow_type(cases, "int8", {.dtype = DType::kInt8});
  add_narrow_type(cases, "int4", {.dtype = DType::kInt4Pair});

  const std::pair<const char*, Descales> descales[] = {{"no_descales", Descales::kNone},
                                                       {"scalar_descales", Descales::kScalar},
                                                       {"descales", Descales::kPerHead}};
  for (const auto& [name, kind] : descales) {
    Case description{.head_dim = 128,
                     .cache = {.page_size = 16, .dtype = kFloat8, .descales = kind}};
    add_both(cases, concat("float8/", name), description);
    description.cache.float8_queries = true;
    add_both(cases, concat("float8/queries_and_", name), description);
  }
  add_both(cases, "float8/head_72", {.head_dim = 72, .cache = {.page_size = 16, .dtype = kFloat8}});
  add_both(cases, "int4/head_256_softcap_alibi",
           {.head_dim = 256,
            .cache = {.page_size = 16, .dtype = DType::kInt4Pair},
            .softcap = 3,
            .alibi = Slopes::kPerHead});

  // A back end may refuse these.
  cases.add(
      "serving/int8/head_512", kBFloat16,
      {.queries = dense(1, 2), .head_dim = 512, .cache = {.page_size = 16, .dtype = DType::kInt8}});
  cases.add("serving/float8/latent", kBFloat16,
            {.queries = dense(2, 1),
             .keys = cached({200, 3}),
             .kv_heads = 1,
             .value_dim = 512,
             .cache = {.page_size = 64,
                       .dtype = kFloat8,
                       .float8_queries = true,
                       .descales = Descales::kPerHead},
             .latent = true});
}

void add_bad_indices(Cases& cases) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int32_t>::max();
  const auto add = [&](const std::string& name, const Cache& cache, const BadLengths& bad) {
    Case description{.head_dim = 128, .cache = cache, .bad_lengths = bad};
    if (bad.values.front() > kHuge) description.index_dtype = DType::kInt64;
    if (cache.page_size > 0) description.plan = Planning::kFresh;
    add_both(cases, "bad/" + name, description);
  };
  const auto in_cache = [](std::optional<Tensor> CacheLayout::* member) {
    return [member](Problem& problem) -> auto& { return problem.cache.*member; };
  };
  const auto totals = [](Problem& problem) -> auto& { return problem.interleave.total_seqused_k; };
  const std::pair<const char*, std::vector<std::int64_t>> lists[] = {
      {"int32", {kHuge, -1, 100000, -kHuge, 1000}},
      {"int64", {(1LL << 32) + 1, std::numeric_limits<std::int64_t>::min(), 1LL << 62}},
  };
  for (const auto& [type, values] : lists) {
    for (const int size : {0, 16, 64}) {
      const std::string suffix =
          size == 0 ? concat("_", type) : concat("_pages_of_", size, "_", type);
      const Cache plain{.page_size = size};
      const Cache full{.page_size = size, .batch_indices = true, .left_padding = {3}};
      add("seqused_k" + suffix, plain, {&Problem::seqused_k, values});
      if (size > 0) add("page_table" + suffix, plain, {in_cache(&CacheLayout::page_table), values});
      if (size == 64) continue;
      add("batch_indices" + suffix, full, {in_cache(&CacheLayout::batch_indices), values});
      add("left_padding" + suffix, full, {in_cache(&CacheLayout::left_padding), values});
    }
  }
  const std::vector<std::int64_t>& wild = lists[0].second;
  add("page_table_int8_cache", {.page_size = 16, .dtype = DType::kInt8},
      {in_cache(&CacheLayout::page_table), wild});
  const Case paged{.queries = packed({1, 70, 2, 1}),
                   .keys = cached({900, 100, 600, 5}),
                   .head_dim = 128,
                   .cache = {.page_size = 16}};
  Case interleaved = dealt(paged, 4, 1);
  interleaved.bad_lengths = {totals, wild};
  cases.add("serving/bad/total_seqused_k", kBFloat16, interleaved);
  Case planned = paged;
  planned.plan = Planning::kFresh;
  planned.bad_lengths = {&Problem::cu_seqlens_q, {3, -kHuge, 2, kHuge, 73}};
  cases.add("serving/bad/cu_seqlens_q", kBFloat16, planned);
}

}  // namespace

void add_cache_cases(Cases& cases) {
  add_pages(cases);
  add_addressing(cases);
  add_narrow_caches(cases);
  add_bad_indices(cases);
}

}  // namespace onepass::conformance
