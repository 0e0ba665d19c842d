// Cases of the backward pass. Most are cases of the forward pass, with gradients added.
#include <algorithm>
#include <cmath>
#include <set>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "conformance/case.hpp"
#include "core/backward_call.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

void add(Cases& cases, const std::string& name, Types types, Case description,
         const Backward& backward = {}) {
  description.backward = backward;
  cases.add("backward/" + name, types, description);
}

/// A GPU compiles backward kernels for each mix of type, head sizes, softcap and ALiBi.
bool is_among_few_kinds(const Case& each) {
  using enum DType;
  using Kind = std::tuple<DType, int, int, bool, bool>;
  static const std::set<Kind> kinds{
      {kBFloat16, 8, 8, false, false},     {kBFloat16, 40, 40, false, false},
      {kBFloat16, 59, 59, false, false},   {kBFloat16, 64, 64, false, false},
      {kBFloat16, 72, 72, false, false},   {kBFloat16, 96, 96, false, false},
      {kBFloat16, 128, 128, false, false}, {kBFloat16, 160, 160, false, false},
      {kBFloat16, 192, 128, false, false}, {kBFloat16, 255, 255, false, false},
      {kBFloat16, 256, 256, false, false}, {kBFloat16, 64, 256, false, false},
      {kBFloat16, 256, 64, false, false},  {kBFloat16, 64, 64, true, false},
      {kBFloat16, 64, 64, false, true},    {kBFloat16, 64, 64, true, true},
      {kBFloat16, 128, 128, true, true},   {kBFloat16, 256, 256, true, false},
      {kFloat16, 64, 64, false, false},    {kFloat16, 128, 128, false, false},
      {kFloat16, 256, 256, false, false}};
  return each.dtype == kFloat32 || kinds.contains({each.dtype, each.head_dim, each.value_dim,
                                                   each.softcap > 0, each.alibi != Slopes::kNone});
}

/// Gradients lie in memory as the case's out does, and dout as its q does.
void add_gradients_to(Cases& cases, Case description, const Backward& extras = {}) {
  description.lse = true;
  description.backward = {.dlse = extras.dlse,
                          .merged = extras.merged,
                          .dout_layout = description.q_layout,
                          .gradient_layout = description.out_layout};
  const std::string name = description.name.substr(0, description.name.rfind('/'));
  cases.add("backward/" + name, description.dtype, description);
}

void add_forward_cases(Cases& cases) {
  Cases forward;
  add_shape_cases(forward);
  add_feature_cases(forward);
  for (const Case& each : forward.all()) {
    // These share their keys to stay small in memory, which their gradients could not.
    if (each.name.starts_with("many_items/many_blocks")) continue;
    if (std::max(each.head_dim, each.value_dim) > kMaxBackwardHeadDim) continue;
    if (is_among_few_kinds(each)) add_gradients_to(cases, each);
  }
}

void add_random_mixes(Cases& cases) {
  for (int seed = 100; seed < 200; ++seed) {
    Case description = random_case(seed);
    description.name = concat("sampled/", seed, "/");
    if (!is_among_few_kinds(description)) continue;
    add_gradients_to(cases, description, {.dlse = seed % 3 == 0, .merged = seed % 4 == 0});
  }
}

/// The first to look at when a kernel is wrong.
void add_simple_cases(Cases& cases) {
  for (const int size : {64, 128, 256}) {
    for (const auto& [queries, keys] : {std::pair{64, 64}, {128, 128}, {512, 128}, {64, 512}}) {
      add(cases, concat("simple/", queries, "_by_", keys, "_head_", size), kBFloat16,
          {.queries = dense(1, queries), .keys = dense(1, keys), .heads = 1, .head_dim = size});
    }
  }
}

void add_given_results(Cases& cases) {
  const Case ragged{.queries = {.used = {70, 200, 9, 30}, .packed = true, .padding = 2},
                    .keys = packed({300, 130, 0, 30}),
                    .kv_heads = 2,
                    .mask = kCausal};
  Case with_sinks = ragged;
  with_sinks.sinks = {1, -2, 4, -INFINITY};
  for (const auto& [name, backward] : {std::pair{"dlse", Backward{.dlse = true}},
                                       {"merged", {.merged = true}},
                                       {"merged_dlse", {.dlse = true, .merged = true}}}) {
    add(cases, concat(name, "/dense"), kAll, {.queries = dense(2, 270), .head_dim = 128}, backward);
    add(cases, concat(name, "/ragged"), kAll, ragged, backward);
    add(cases, concat(name, "/sinks"), kBFloat16AndFloat32, with_sinks, backward);
    add(cases, concat(name, "/sinks_and_no_keys"), kBFloat16,
        {.queries = dense(2, 70), .keys = dense(2, 0), .sinks = {0.5F}}, backward);
  }
  const Values zero = [](const Element&) { return 0.0F; };
  add(cases, "dlse/alone", kAll, {.kv_heads = 2}, {.dlse = true, .dout = zero});
  add(cases, "empty/batch_with_sinks", kBFloat16, {.queries = {.padding = 10}, .sinks = {1}});
  add(cases, "empty/packed_queries", kBFloat16,
      {.queries = packed({0, 0}), .keys = packed({3, 70}), .sinks = {1}});
  add(cases, "layout/dout_of_a_sum", kAll, {.kv_heads = 2, .mask = kCausal},
      {.dout_layout = {.dim_stride = 0}, .dout = [](const Element&) { return 1.0F; }});
  add(cases, "layout/only_dout_misaligned", kBFloat16, {}, {.dout_layout = {.offset = 1}});
  add(cases, "layout/only_out_misaligned", kBFloat16, {.out_layout = {.offset = 1}});
  add(cases, "layout/strided_dlse", kBFloat16, {.lse_layout = {.dim_stride = 2, .row_gap = 1}},
      {.dlse = true});
}

/// Sums that many thread blocks, or threads, must add to in order.
void add_long_sums(Cases& cases) {
  for (const int size : {64, 128, 256}) {
    const auto add_sized = [&](const char* name, Case description) {
      description.head_dim = description.value_dim = size;
      add(cases, concat("long/", name, "_head_", size), kBFloat16, description);
    };
    add_sized("causal", {.queries = dense(1, 1500), .heads = 2, .kv_heads = 1, .mask = kCausal});
    add_sized("full", {.queries = dense(1, 800), .keys = dense(1, 1100), .heads = 2});
    add_sized("window", {.queries = dense(1, 1400),
                         .heads = 2,
                         .kv_heads = 1,
                         .mask = {.causal = true, .window_left = 128}});
    add_sized("packed",
              {.queries = packed({900, 3, 0, 400}), .heads = 2, .kv_heads = 1, .mask = kCausal});
    // One head has more blocks of keys than a GPU has multiprocessors.
    add_sized("many_keys", {.queries = dense(1, 70), .keys = dense(1, 18000), .heads = 1});
  }
  add(cases, "long/many_heads", kBFloat16,
      {.queries = dense(3, 400), .heads = 24, .kv_heads = 12, .mask = kCausal});
  add(cases, "long/many_queries", kBFloat16AndFloat32,
      {.queries = dense(1, 9000), .keys = dense(1, 77), .heads = 4, .kv_heads = 1, .sinks = {2}});
}

/// Scores are products of two representable numbers in dim 0, and ordinary ones in the others.
void add_large_scores(Cases& cases) {
  const auto peaked = [](float q, float k, const Mask& mask) {
    return Case{.queries = dense(1, 150),
                .keys = dense(1, 333),
                .heads = 2,
                .mask = mask,
                .scale = 0.125F,
                .q = [q](const Element& at) { return at.dim == 0 ? q : at.noise; },
                .k =
                    [k](const Element& at) {
                      const bool is_high = at.head == 0 || at.token % 100 == 99;
                      return at.dim == 0 && is_high ? k : at.noise;
                    }};
  };
  // A key that is hidden or missing scores far above LSE here, and its weight must not overflow.
  for (const int score : {-4096, -128, 128, 4096}) {
    const auto k = static_cast<float>(score) / 4;
    add(cases, concat("extreme/scores_of_", score), kAll, peaked(32, k, {}));
    add(cases, concat("extreme/scores_of_", score, "_window"), kBFloat16,
        peaked(32, k, {.causal = true, .window_left = 60}));
  }
  Case capped = peaked(32, 64, kCausal);
  capped.softcap = 20;
  add(cases, "extreme/saturated_softcap", kBFloat16AndFloat32, capped);
  // Loss scaling makes dout large, and a mean over many tokens makes it small.
  for (const int exponent : {-10, 10}) {
    add(cases, concat("extreme/dout_of_2_to_", exponent), kAll, {},
        {.dout = [exponent](const Element& at) { return std::ldexp(at.noise, exponent); }});
  }
  // A large dout multiplies probabilities that float16 cannot hold.
  add(cases, "extreme/sharp_scores_large_dout", kAll, {.scale = 2},
      {.dout = [](const Element& at) { return 32 * at.noise; }});
}

}  // namespace

void add_backward_cases(Cases& cases) {
  add_simple_cases(cases);
  add_forward_cases(cases);
  add_given_results(cases);
  add_long_sums(cases);
  add_large_scores(cases);
  add_random_mixes(cases);
}

}  // namespace onepass::conformance
