// Cases that vary the mask and the score options.
#include <cstdint>
#include <limits>
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

void add_masks(Cases& cases) {
  constexpr std::int64_t kHuge = std::numeric_limits<std::int64_t>::max();
  constexpr Alignment kTopLeft = Alignment::kTopLeft;
  const std::pair<const char*, Mask> masks[] = {
      {"causal", kCausal},
      {"causal_top_left", {.causal = true, .alignment = kTopLeft}},
      {"causal_overrides_right_window", {.causal = true, .window_right = 30}},
      {"diagonal", {.window_left = 0, .window_right = 0}},
      {"window_17", {.causal = true, .window_left = 17}},
      {"window_128", {.causal = true, .window_left = 127}},
      {"window_300", {.causal = true, .window_left = 300}},
      {"window_left_only", {.window_left = 70}},
      {"window_right_only", {.window_right = 70}},
      {"window_both_sides", {.window_left = 100, .window_right = 45}},
      {"window_top_left", {.window_left = 64, .window_right = 3, .alignment = kTopLeft}},
      {"chunk_1", {.chunk = 1}},
      {"chunk_50", {.chunk = 50}},
      {"chunk_128_causal", {.causal = true, .chunk = 128}},
      {"chunk_and_window", {.window_left = 90, .window_right = 20, .chunk = 200}},
      {"chunk_top_left", {.causal = true, .chunk = 100, .alignment = kTopLeft}},
      {"huge_sizes", {.window_left = kHuge, .window_right = (1LL << 32) + 1, .chunk = kHuge}},
  };
  for (const auto& [name, mask] : masks) {
    cases.add(concat("mask/", name), kBFloat16,
              {.queries = dense(1, 530), .heads = 1, .head_dim = 128, .mask = mask});
    cases.add(concat("mask/", name, "_unequal_lengths"), kBFloat16AndFloat32,
              {.queries = packed({70, 270, 1}),
               .keys = packed({400, 100, 333}),
               .heads = 2,
               .kv_heads = 1,
               .mask = mask});
  }
  cases.add(
      "mask/rows_that_see_no_key", kAll,
      {.queries = dense(1, 76), .keys = dense(1, 1), .mask = kCausal, .v = [](const Element& at) {
         return 3 * at.noise;
       }});
  cases.add("mask/window_head_256", kAll,
            {.queries = dense(1, 500),
             .heads = 2,
             .kv_heads = 1,
             .head_dim = 256,
             .mask = {.causal = true, .window_left = 200}});
}

void add_score_options(Cases& cases) {
  const std::pair<const char*, float> scales[] = {
      {"large", 0.7F}, {"tiny", 1e-6F}, {"zero", 0.0F}, {"negative", -0.2F}};
  for (const auto& [name, scale] : scales) {
    cases.add(concat("scale/", name), kAll, {.queries = dense(1, 300), .heads = 2, .scale = scale});
    cases.add(concat("scale/", name, "_causal"), kBFloat16,
              {.queries = dense(1, 300), .heads = 2, .mask = kCausal, .scale = scale});
    cases.add(
        concat("scale/", name, "_softcap_alibi"), kBFloat16,
        {.heads = 2, .mask = kCausal, .scale = scale, .softcap = 5, .alibi = Slopes::kPerHead});
  }

  for (const int size : {64, 128, 256}) {
    const Lengths queries = padded({140, 40});
    const Lengths keys = padded({300, 9});
    cases.add(concat("softcap/head_", size), kAll,
              {.queries = queries,
               .keys = keys,
               .heads = 2,
               .head_dim = size,
               .scale = 0.5F,
               .softcap = 15});
    cases.add(concat("alibi/head_", size), kAll,
              {.queries = queries,
               .keys = keys,
               .heads = 2,
               .head_dim = size,
               .alibi = Slopes::kPerSequence});
    cases.add(concat("score_options/all_at_once_head_", size), kAll,
              {.queries = queries,
               .keys = keys,
               .heads = 2,
               .kv_heads = 1,
               .head_dim = size,
               .mask = {.causal = true, .window_left = 200},
               .softcap = 30,
               .alibi = Slopes::kPerHead,
               .sinks = {2, -1}});
  }
  cases.add("softcap/small", kAll, {.mask = kCausal, .softcap = 0.25F});
  cases.add("softcap/far_above_the_scores", kAll, {.softcap = 1e4F});
  cases.add("alibi/48_heads", kBFloat16,
            {.queries = dense(1, 77),
             .heads = 48,
             .kv_heads = 16,
             .mask = kCausal,
             .alibi = Slopes::kPerHead});
  cases.add("alibi/top_left", kBFloat16,
            {.keys = dense(2, 290),
             .mask = {.alignment = Alignment::kTopLeft},
             .alibi = Slopes::kPerHead});
  cases.add("alibi/long_row", kAll,
            {.queries = dense(1, 9),
             .keys = dense(1, 5000),
             .heads = 8,
             .kv_heads = 1,
             .mask = kCausal,
             .alibi = Slopes::kPerHead});
  for (const DType dtype : {DType::kFloat16, DType::kBFloat16}) {
    cases.add(concat("score_options/slopes_and_sinks_in_", name_of(dtype)), kBFloat16,
              {.alibi = Slopes::kPerSequence, .sinks = {4, -1, 0.3F}, .per_head_dtype = dtype});
  }
}

void add_sinks(Cases& cases) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  cases.add("sinks/causal", kAll, {.kv_heads = 2, .mask = kCausal, .sinks = {0, 3, -2, 6}});
  cases.add("sinks/extreme", kAll,
            {.heads = 6, .sinks = {100, -kInfinity, 0.5F, -100, 1e30F, -1e30F}});
  cases.add("sinks/no_keys", kAll, {.keys = padded({0, 40}), .sinks = {0.5F, -kInfinity, 100}});
  cases.add("sinks/empty_key_tensor", kBFloat16, {.keys = dense(2, 0), .sinks = {0.5F}});
  cases.add(
      "sinks/padding_rows", kBFloat16,
      {.queries =
           {.used = {70, 3}, .packed = true, .padding = 70, .rows_before = 2, .rows_after = 3},
       .mask = kCausal,
       .sinks = {0.5F, 2, -3}});
}

}  // namespace

void add_feature_cases(Cases& cases) {
  add_masks(cases);
  add_score_options(cases);
  add_sinks(cases);
  cases.add("no_lse/dense", kAll, {.mask = kCausal, .lse = false});
  cases.add("no_lse/packed_with_sinks", kBFloat16,
            {.queries = {.used = {70, 150}, .packed = true, .rows_after = 4},
             .head_dim = 128,
             .sinks = {1, 4},
             .lse = false});
}

}  // namespace onepass::conformance
