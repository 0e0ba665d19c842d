// Cases with a mask pattern, a bias, dropout or the caller's functions. All are named
// "variant/...". A GPU compiles a kernel for each mix of these with a type and head size, so most
// keep to size 64.
#include <cmath>
#include <limits>
#include <string>
#include <utility>
#include <vector>

#include "conformance/case.hpp"
#include "conformance/functions.hpp"
#include "conformance/patterns.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum DType;
using Named = std::pair<std::string, Case>;
using NamedVariant = std::pair<std::string, Variant>;

/// Adds the case, and its gradients if it has any.
void add(Cases& cases, const std::string& name, Case description, const Variant& variant,
         bool has_gradients = true) {
  description.variant = variant;
  cases.add("variant/" + name, description.dtype, description);
  if (!has_gradients || description.cache.page_size > 0) return;
  description.backward = {.dlse = !description.sinks.empty()};
  cases.add("variant/backward/" + name, description.dtype, description);
}

/// Three bands of queries, and four tiles of keys.
Case plain(int head_dim = 64, DType dtype = kBFloat16) {
  return {.queries = dense(1, 270),
          .keys = dense(1, 391),
          .heads = 2,
          .head_dim = head_dim,
          .dtype = dtype};
}

Case small() { return {.queries = dense(2, 70), .keys = dense(2, 136), .heads = 2}; }

Case with_every_option(int head_dim) {
  return {.queries = packed({150, 0, 70}),
          .keys = packed({270, 9, 60}),
          .kv_heads = 2,
          .head_dim = head_dim,
          .mask = kCausal,
          .softcap = 4,
          .alibi = Slopes::kPerSequence,
          .sinks = {1, -2}};
}

Case decode(int tokens) {
  return {.queries = dense(4, tokens),
          .keys = cached({700, tokens, 0, 257}),
          .heads = 8,
          .kv_heads = 2,
          .cache = {.page_size = 16}};
}

/// These need no kernel beyond a prefill's and a decode's.
std::vector<Named> settings() {
  return {
      {"plain", plain()},
      {"causal_grouped", {.queries = dense(1, 300), .kv_heads = 1, .mask = kCausal}},
      {"window_and_sinks",
       {.queries = dense(2, 330),
        .heads = 1,
        .mask = {.window_left = 150, .window_right = 20},
        .sinks = {0.5F},
        .index_dtype = kInt64}},
      {"more_queries_top_left",
       {.queries = dense(1, 270),
        .keys = dense(1, 141),
        .heads = 2,
        .mask = {.alignment = Alignment::kTopLeft}}},
      {"packed",
       {.queries = {.used = {140, 0, 1, 130, 30}, .packed = true, .padding = 3, .rows_before = 2},
        .keys = packed({300, 7, 260, 100, 0}),
        .heads = 2,
        .kv_heads = 1}},
      {"padded", {.queries = padded({200, 3, 70}), .keys = padded({200, 140, 333}), .heads = 1}},
      {"few_queries", {.queries = dense(2, 3), .keys = dense(2, 900), .heads = 8, .kv_heads = 2}},
      {"paged_decode", decode(1)},
      {"paged_mixed",
       {.queries = packed({140, 1, 20}),
        .keys = cached({333, 600, 20}),
        .kv_heads = 2,
        .mask = kCausal,
        .cache = {.page_size = 64, .batch_indices = true, .left_padding = {5, 0, 70}}}},
      {"many_keys", {.queries = dense(1, 130), .keys = dense(1, 4500), .heads = 1}},
      {"float32", plain(40, kFloat32)},
  };
}

void add_in_every_setting(Cases& cases, const NamedVariant& named) {
  for (const auto& [setting, description] : settings()) {
    add(cases, named.first + "/" + setting, description, named.second);
  }
}

void add_wider_heads(Cases& cases, const NamedVariant& named, int widest = 256) {
  for (int size = 128; size <= widest; size *= 2) {
    Case description = plain(size);
    description.kv_heads = 1;
    add(cases, concat(named.first, "/head_", size), description, named.second);
  }
}

void add_patterns(Cases& cases) {
  const NamedVariant rules[] = {
      {"boolean", {boolean("bhqk")}},
      {"block_lists", {block_lists({128, 128}, true)}},
      {"documents", {documents(200)}},
      {"prefix_lm", {prefix_lm({300, 0, 128})}},
      {"tree", {tree()}},
      {"intervals", {intervals("123")}},
  };
  for (const NamedVariant& rule : rules) {
    add_in_every_setting(cases, rule);
    // At 256, a rule of bits and a rule that computes stand for the others.
    add_wider_heads(cases, rule, rule.first == "boolean" || rule.first == "intervals" ? 256 : 128);
  }
  add_in_every_setting(cases, {"blocks_and_columns", {blocks_and_columns()}});

  const std::pair<const char*, PatternMaker> forms[] = {
      {"blocks/of_128", boolean("bhqk", {128, 128})},
      {"blocks/of_64", boolean("gqk", {64, 64})},
      {"blocks/of_48_by_80", boolean("bqk", {48, 80})},
      {"blocks/of_1_by_3", boolean("qk", {1, 3})},
      {"blocks/of_100_by_1", boolean("hqk", {100, 1})},
      {"block_lists/of_32_by_8", block_lists({32, 8}, false)},
      {"block_lists/of_256", block_lists({256, 256}, true)},
      {"documents/query_ids", documents(140, true)},
      {"documents/of_3_tokens", documents(3)},
      {"prefix_lm/out_of_range", prefix_lm({-5, 2e9})},
      {"intervals/begin_alone", intervals("")},
      {"intervals/one_run", intervals("1")},
      {"intervals/both_ends", intervals("3")},
  };
  for (const auto& [name, pattern] : forms) {
    add(cases, name, {.queries = dense(2, 200), .keys = dense(2, 300), .kv_heads = 2}, {pattern});
  }
  Case wide_indices = plain();
  wide_indices.index_dtype = kInt64;
  add(cases, "documents/ids_beyond_32_bits", wide_indices, {documents(200, false, 0x1p32)});
  add(cases, "boolean/float16", plain(64, kFloat16), {boolean("qk")});
  add(cases, "boolean/head_192_128",
      {.queries = dense(1, 270), .heads = 2, .head_dim = 192, .value_dim = 128}, {boolean("qk")});
  add(cases, "tree/paged_drafts", decode(13), {tree()});

  // More bands than a GPU has multiprocessors.
  add(cases, "long/many_bands", {.queries = dense(1, 4400), .keys = dense(1, 270), .kv_heads = 2},
      {documents(100, true)});
  // More tiles in each direction than the builder takes at once.
  add(cases, "long/many_tiles", {.queries = dense(1, 600), .keys = dense(1, 4400), .heads = 1},
      {block_lists({128, 128}, false)});
}

void add_layouts(Cases& cases) {
  for (const char* axes : {"", "k", "q", "qk", "bk", "hk", "hqk", "bqk", "bhq", "bhk", "bh"}) {
    add(cases, concat("boolean/broadcast/axes_", axes), small(), {boolean(axes)});
    add(cases, concat("bias/broadcast/axes_", axes), small(), {.bias = bias(kBFloat16, axes)});
  }
  const std::pair<const char*, Contents> layouts[] = {
      {"aligned", {}},
      {"misaligned", {.offset = 1}},
      {"odd_gaps", {.row_gap = 3}},
      {"stride_2", {.stride = 2}},
      {"transposed", {.transposed = true}},
  };
  for (const auto& [name, layout] : layouts) {
    add(cases, concat("boolean/layout/", name), small(), {boolean("bqk", {}, layout)});
    for (const DType dtype : {kBFloat16, kFloat32}) {
      add(cases, concat("bias/layout/", name, "_", name_of(dtype)), small(),
          {.bias = bias(dtype, "bhqk", layout)});
    }
  }
}

void add_biases(Cases& cases) {
  const NamedVariant whole{"bias", {.bias = bias(kBFloat16)}};
  add_in_every_setting(cases, whole);
  add_wider_heads(cases, whole);
  for (const int queries : {1, 70}) {
    cases.add(concat("variant/bias/slopes_of_", queries, "_queries"), kFloat32,
              {.queries = dense(2, queries),
               .keys = dense(2, 150),
               .heads = 12,
               .kv_heads = 3,
               .variant = {.bias = bias(kFloat16, "qk"), .max_bias = 8}});
  }
  for (const auto& [setting, description] : settings()) {
    if (description.queries.used.size() == 1) continue;
    add(cases, "bias/shared/" + setting, description, {.bias = bias(kBFloat16, "hqk")});
  }
  for (const int size : {64, 128, 256}) {
    const Case aligned{
        .queries = dense(2, 200), .keys = dense(2, 264), .heads = 1, .head_dim = size};
    add(cases, concat("bias/aligned_without_dbias_head_", size), aligned,
        {.bias = bias(kBFloat16, "hqk"), .dbias = false});
  }
  add(cases, "bias/float32_head_128", plain(128), {.bias = bias(kFloat32)});
  add(cases, "bias/float16", plain(), {.bias = bias(kFloat16)});
  add(cases, "bias/float16", plain(64, kFloat16), {.bias = bias(kFloat16)});
  Case scaled = small();
  for (const float scale : {0.0F, -0.3F}) {
    scaled.scale = scale;
    add(cases, concat("bias/scale_of_", scale), scaled, whole.second);
  }
}

void add_dropout(Cases& cases) {
  const NamedVariant tenth{"dropout", {.dropout = 0.1F}};
  add_in_every_setting(cases, tenth);
  add_wider_heads(cases, tenth);
  for (const float rate : {1e-6F, 0.5F, 0.97F, 1.0F}) {
    add(cases, concat("dropout/of_", rate), small(), {.dropout = rate});
  }
  add(cases, "dropout/float16", plain(128, kFloat16), tenth.second);
  Case peaked = plain(128, kFloat16);
  peaked.scale = 1;  // Many rows then keep only probabilities that float16 cannot hold.
  add(cases, "dropout/float16_tiny_weights", peaked, {.dropout = 0.9F});
  for (const int size : {64, 128, 256}) {
    add(cases, concat("together/head_", size), with_every_option(size),
        {.pattern = boolean("gqk"), .bias = bias(kBFloat16, "bhk"), .dropout = 0.2F});
  }
}

void add_functions(Cases& cases) {
  const FunctionMaker stripes{kStripes.text};
  const FunctionMaker windows = window_of_each_head();
  const FunctionMaker squash{kSquash.text, kSquashDerivative.text};
  const FunctionMaker relative = relative_bias();
  add_in_every_setting(cases, {"function/windows", {.mask_function = windows}});
  add_in_every_setting(cases, {"function/relative_bias", {.score_function = relative}});
  add(cases, "function/stripes", {.queries = padded({300, 140}), .heads = 2},
      {.mask_function = stripes});
  add(cases, "function/stripes_and_documents", plain(128), {documents(200), stripes});
  add(cases, "function/squash", plain(256), {.score_function = squash});
  add(cases, "function/squash", plain(64, kFloat16), {.score_function = squash});
  add(cases, "function/every_option", with_every_option(128),
      {.pattern = boolean("qk"),
       .mask_function = windows,
       .bias = bias(kFloat32, "hqk"),
       .score_function = squash,
       .dropout = 0.1F});
}

void add_caches(Cases& cases) {
  Case latent = decode(2);
  latent.heads = 16;
  latent.kv_heads = 1;
  latent.value_dim = 512;
  latent.cache.page_size = 64;
  latent.latent = true;
  latent.storage = Storage::kKvByDims;
  const Variant both{.pattern = boolean("bhqk"), .bias = bias(kBFloat16)};
  add(cases, "cache/latent_tree", latent, {tree()});
  add(cases, "cache/latent_mask_and_bias", latent, both);
  for (const DType dtype : {kFloat8, kInt8, kInt4Pair}) {
    for (const int tokens : {4, 150}) {
      Case narrow = decode(tokens);
      narrow.heads = 4;
      narrow.cache.dtype = dtype;
      if (dtype == kFloat8) narrow.cache.descales = Descales::kPerHead;
      add(cases, concat("cache/", name_of(dtype), "_of_", tokens, "_queries"), narrow,
          dtype == kInt8 ? Variant{tree()} : both);
    }
  }
  // The shared keys are masked differently for each sequence.
  add(cases, "cache/plan_with_a_prefix",
      {.queries = dense(4, 2),
       .keys = cached({1100, 1030, 1200, 1050}),
       .kv_heads = 1,
       .cache = {.page_size = 16, .prefixes = {{1024, {0, 1, 2, 3}}}},
       .plan = Planning::kFresh,
       .sharers = 4},
      both);
}

constexpr double kInfinite = std::numeric_limits<double>::infinity();

Contents valued(const std::function<double(const Cell&)>& value) { return {.value = value}; }

void add_hidden_rows(Cases& cases) {
  const Case three{.queries = dense(3, 140), .keys = dense(3, 270), .heads = 1};
  add(cases, "hidden/everything", small(),
      {boolean("qk", {}, valued([](const Cell&) { return 0; }))});
  add(cases, "hidden/one_sequence", three,
      {boolean("bk", {}, valued([](const Cell& at) { return at.batch != 1; }))});
  add(cases, "hidden/one_sequence_by_bias", three,
      {.bias = bias(kBFloat16, "bk",
                    valued([](const Cell& at) { return at.batch == 1 ? -kInfinite : 0; }))});
  add(cases, "hidden/no_sequences", {.queries = {.padding = 70}},
      {.pattern = boolean("qk"), .bias = bias(kBFloat16, "hqk")});
  add(cases, "hidden/no_keys", {.queries = dense(2, 70), .keys = dense(2, 0)},
      {.pattern = boolean("bqk"), .bias = bias(kBFloat16), .dropout = 0.1F});
}

void add_hidden_cells(Cases& cases) {
  const auto is_cell = [](int key) { return 100 <= key && key < 140; };
  const Variant by_mask{
      boolean("k", {}, valued([=](const Cell& at) { return !is_cell(at.column); }))};
  const Variant by_bias{.bias = bias(kBFloat16, "k", valued([=](const Cell& at) {
                                       return is_cell(at.column) ? -kInfinite : 0;
                                     }))};
  for (const int queries : {1, 150}) {
    const auto add_filled = [&](const char* name, Variant variant, float k, float v) {
      const auto filled = [=](float value) {
        return [=](const Element& at) { return is_cell(at.token) ? value : at.noise; };
      };
      variant.needs_cpu = std::isinf(v);
      add(cases, concat("hidden/cells_", name, "_", k, "_", v, "_of_", queries, "_queries"),
          {.queries = dense(1, queries), .keys = dense(1, 256), .k = filled(k), .v = filled(v)},
          variant, std::isfinite(k));
    };
    for (const float value : {1000.0F, INFINITY}) {
      add_filled("by_mask", by_mask, value, value);
      add_filled("by_bias", by_bias, value, value);
    }
    add_filled("by_mask", by_mask, INFINITY, 1000);
  }
}

void add_extreme_biases(Cases& cases) {
  const std::pair<DType, double> lowest[] = {{kFloat32, std::numeric_limits<float>::lowest()},
                                             {kBFloat16, -0x1.fep127},
                                             {kFloat16, -65504}};
  for (const auto& [dtype, low] : lowest) {
    for (const double hidden : {-kInfinite, low}) {
      // Each query keeps its last ten keys, and `blank` none.
      const auto last_ten = [hidden, dtype = dtype](int blank) {
        return Variant{.bias = bias(dtype, "qk", valued([=](const Cell& at) {
                                      const bool is_kept = at.row - 10 < at.column &&
                                                           at.column <= at.row && at.row != blank;
                                      return is_kept ? at.random.normal() : hidden;
                                    }))};
      };
      const Case long_rows{.queries = dense(1, 600), .heads = 1};
      const std::string name =
          concat("hidden/", name_of(dtype), hidden == low ? "_lowest" : "_infinite");
      // LSE cannot hold what the gradients of a row of lowest values need.
      add(cases, name + "_whole_row", long_rows, last_ten(300), hidden != low);
      if (hidden == low) add(cases, name, long_rows, last_ten(-1));
    }
  }
}

void add_bad_input(Cases& cases) {
  const NamedVariant garbage[] = {{"boolean", {boolean("bhqk")}}, {"documents", {documents(200)}}};
  const NamedVariant wild[] = {{"block_lists", {block_lists({128, 128}, true, true)}},
                               {"blocks_and_columns", {blocks_and_columns(true)}},
                               {"tree", {tree(true)}}};
  for (auto [setting, description] : settings()) {
    if (setting != "plain" && setting != "packed" && setting != "few_queries") continue;
    for (auto [name, variant] : garbage) {
      variant.garbage_tiles = true;
      add(cases, concat("bad/tiles_of_", name, "/", setting), description, variant);
    }
    for (auto [name, variant] : wild) {
      variant.bad_indices = true;
      add(cases, concat("bad/indices_of_", name, "/", setting), description, variant);
    }
    if (setting != "packed") continue;
    description.bad_lengths = {[](Problem& problem) -> auto& { return problem.cu_seqlens_q; },
                               {300, -7, 0, 2000000000, 5, 310}};
    add(cases, "bad/lengths", description, {.pattern = boolean("bhqk"), .bias = bias(kBFloat16)});
  }
}

}  // namespace

void add_variant_cases(Cases& cases) {
  add_patterns(cases);
  add_layouts(cases);
  add_biases(cases);
  add_dropout(cases);
  add_functions(cases);
  add_caches(cases);
  add_hidden_rows(cases);
  add_hidden_cells(cases);
  add_extreme_biases(cases);
  add_bad_input(cases);
}

}  // namespace onepass::conformance
