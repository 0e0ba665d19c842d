// Prompts that a GPU multiplies in eight bits. Most run twice: as "eight_bit/float8/...", with
// float8 q, k and v, and as "eight_bit/fast/...", with 16-bit ones and `quantize`.
#include <cmath>
#include <string>
#include <utility>

#include "conformance/case.hpp"
#include "conformance/patterns.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum DType;

void add_float8(Cases& cases, const std::string& name, Case description,
                Descales descales = Descales::kPerHead) {
  description.cache.dtype = kFloat8;
  description.cache.float8_queries = true;
  description.cache.descales = descales;
  cases.add("eight_bit/float8/" + name, description.dtype, description);
}

void add_fast(Cases& cases, const std::string& name, Case description) {
  description.quantize = true;
  cases.add("eight_bit/fast/" + name, description.dtype, description);
}

void add_both(Cases& cases, const std::string& name, const Case& description,
              Descales descales = Descales::kPerHead) {
  add_float8(cases, name, description, descales);
  add_fast(cases, name, description);
}

/// Neighbouring blocks of keys, rows of queries and heads differ in size, so that a scale which is
/// taken from the wrong one shows. The keys are off centre too.
Case uneven(Case description) {
  const auto size = [](int step, const Element& at) {
    return 0.5F + static_cast<float>((step + at.head + at.sequence) % 3) * 0.3F;
  };
  description.q = [=](const Element& at) { return at.noise * size(at.token, at); };
  description.k = [=](const Element& at) {
    return at.noise * size(at.token / 128, at) + static_cast<float>((at.dim + at.head) % 3 - 1) / 2;
  };
  description.v = [=](const Element& at) { return at.noise * size(at.token / 128 + 1, at); };
  return description;
}

Case prompt(int head_dim = 128) {
  return uneven(
      {.queries = dense(1, 270), .keys = dense(1, 391), .heads = 2, .head_dim = head_dim});
}

void add_shapes(Cases& cases) {
  for (const auto& [head_dim, value_dim] :
       {std::pair{64, 64}, {72, 72}, {80, 80}, {96, 96}, {128, 128}, {192, 128}, {256, 256}}) {
    Case sized = prompt(head_dim);
    sized.value_dim = value_dim;
    add_both(cases, concat("head_", head_dim), sized);
    sized.mask = kCausal;
    sized.kv_heads = 1;
    add_both(cases, concat("head_", head_dim, "_causal_grouped"), sized);
  }
  const std::pair<const char*, Case> batches[] = {
      {"many_blocks",
       {.queries = dense(1, 210), .keys = dense(1, 2100), .heads = 1, .head_dim = 128}},
      {"many_tiles", {.queries = dense(3, 257), .keys = dense(3, 130), .heads = 20, .kv_heads = 4}},
      {"more_queries", {.queries = dense(1, 400), .keys = dense(1, 129), .mask = kCausal}},
      {"packed",
       {.queries =
            {.used = {260, 0, 3, 210, 70}, .packed = true, .rows_before = 3, .rows_after = 9},
        .keys = packed({300, 40, 129, 255, 0}),
        .heads = 3,
        .kv_heads = 1,
        .head_dim = 128,
        .mask = kCausal}},
      {"padded",
       {.queries = padded({300, 201, 0}), .keys = padded({257, 1, 90}), .heads = 2, .lse = false}},
      {"heads_first", {.queries = dense(2, 210), .heads = 2, .q_layout = {.heads_first = true}}},
      {"fused", {.queries = dense(1, 210), .kv_heads = 2, .storage = Storage::kQkvByHeads}},
      {"misaligned", {.queries = dense(1, 210), .heads = 2, .q_layout = {.offset = 1}}},
      {"float16", {.queries = dense(1, 300), .heads = 2, .head_dim = 128, .dtype = kFloat16}},
  };
  for (const auto& [name, description] : batches) add_both(cases, name, uneven(description));
}

/// Two prompts, the second of them a later chunk, among sequences that decode.
Case mixed(int page_size, int head_dim = 128) {
  return uneven({.queries = packed({1, 210, 2, 0, 230}),
                 .keys = cached({700, 210, 45, 20, 517}),
                 .heads = 2,
                 .kv_heads = 1,
                 .head_dim = head_dim,
                 .mask = kCausal,
                 .cache = {.page_size = page_size}});
}

void add_caches(Cases& cases) {
  for (const int size : {1, 16, 64, 256}) add_both(cases, concat("pages_of_", size), mixed(size));
  add_both(cases, "pages_head_256", mixed(16, 256));
  Case freed = mixed(16);
  freed.mask.window_left = 100;
  add_both(cases, "pages_freed_before_window", freed);
  Case planned = mixed(64);
  planned.plan = Planning::kFresh;
  add_both(cases, "pages_with_a_plan", planned);
  Case invariant = mixed(16);
  invariant.batch_invariant = true;
  add_float8(cases, "invariant", invariant);

  const Case chunk =
      uneven({.queries = dense(2, 210), .keys = cached({390, 257}), .heads = 2, .head_dim = 128});
  for (const int page_size : {0, 16}) {
    Case moved = chunk;
    moved.cache = {.page_size = page_size, .batch_indices = true, .left_padding = {37, 130}};
    add_both(cases, concat("left_padding_pages_of_", page_size), moved);
  }
  Case interleaved = chunk;
  interleaved.mask = kCausal;
  add_both(cases, "interleaved", dealt(interleaved, 3, 1));
}

void add_features(Cases& cases) {
  const auto add = [&](const char* name, const auto& change) {
    Case description = prompt();
    change(description);
    add_both(cases, name, description);
  };
  add("window", [](Case& each) { each.mask = {.window_left = 70, .window_right = 9}; });
  add("chunks", [](Case& each) { each.mask = {.causal = true, .chunk = 100}; });
  add("sinks", [](Case& each) { each.sinks = {6, -2}; });
  add("softcap", [](Case& each) { each.softcap = 2; });
  add("alibi", [](Case& each) { each.alibi = Slopes::kPerSequence; });
  add("negative_scale", [](Case& each) { each.scale = -0.1F; });
  add("block_mask", [](Case& each) { each.variant.pattern = block_lists({64, 64}, true); });
  add("mask_and_bias",
      [](Case& each) { each.variant = {.pattern = boolean("bhqk"), .bias = bias(kBFloat16)}; });
  add("dropout", [](Case& each) { each.variant.dropout = 0.2F; });

  const Case batch{.queries = dense(6, 201), .keys = dense(6, 140), .mask = kCausal};
  add_float8(cases, "signed_descales", batch, Descales::kSigned);
  add_float8(cases, "scalar_descales", prompt(), Descales::kScalar);
  add_float8(cases, "no_descales", prompt(), Descales::kNone);
}

void add_extremes(Cases& cases) {
  const auto add = [&](const std::string& name, const Case& description) {
    add_both(cases, name, description, Descales::kNone);
  };
  const auto zero_in_block = [](int block) {
    return [block](const Element& at) { return at.token / 128 == block ? 0 : at.noise; };
  };
  Case values = prompt();
  values.q = zero_in_block(0);
  values.k = zero_in_block(1);
  values.v = zero_in_block(2);
  add("zero_blocks", values);
  values.q = values.k = values.v = constant(0);
  add("all_zero", values);
  values.q = values.k = values.v = [](const Element& at) {
    return std::abs(at.noise) > 3.3F ? 5 * at.noise : at.noise;
  };
  add("outliers", values);
  values.q = constant(32);
  values.k = constant(-256);
  values.v = {};
  add("all_very_negative", values);

  // Uncentred, these keys would leave int8 no digits for what tells them apart.
  Case far = prompt();
  far.dtype = kFloat16;
  far.k = [](const Element& at) { return at.noise + (at.dim % 2 == 0 ? 60.0F : -60.0F); };
  add_fast(cases, "keys_far_off_centre", far);
  for (const int exponent : {-30, 30}) {
    Case sized = prompt();
    sized.q = [=](const Element& at) { return std::ldexp(at.noise, -exponent); };
    sized.k = sized.v = [=](const Element& at) { return std::ldexp(at.noise, exponent); };
    add_fast(cases, concat("keys_of_2_to_the_", exponent), sized);
  }

  for (const int lead : {8, 16, 192}) {
    add(concat("ruling_key_", lead, "_nats"), ruled(prompt(), static_cast<float>(lead)));
  }
  for (const int exponent : {10, 30, 100}) {
    Case huge = ruled(prompt(), 192);
    huge.scale = std::ldexp(1.0F, exponent - 10);
    add(concat("scores_of_2_to_the_", exponent), huge);
  }
  Case rising = ruled(prompt(), 0);
  rising.k = [](const Element& at) {
    return at.dim == 0 ? static_cast<float>(at.token) / 4 : at.noise;
  };
  add("rising_scores", rising);
}

/// Float8 sums drift unless they move on to float32. The bound here is under 1%. An invariant call
/// takes the prompts' kernel even for one query, which keeps the reference cheap.
void add_long_sums(Cases& cases) {
  Case longest{.queries = packed({1}),
               .keys = cached({131072}),
               .heads = 1,
               .head_dim = 128,
               .cache = {.page_size = 64},
               .batch_invariant = true,
               .dtype = kFloat16};
  Case strong = ruled(longest, 12);
  strong.v = [](const Element& at) { return 1.5F + at.noise / 16; };
  add_float8(cases, "long/strong_key_among_weak", strong, Descales::kNone);
  longest.q = constant(0);
  longest.v = constant(1.5F);
  longest.exact = true;
  add_float8(cases, "long/constant_values", longest, Descales::kNone);
}

}  // namespace

void add_eight_bit_cases(Cases& cases) {
  add_shapes(cases);
  add_caches(cases);
  add_features(cases);
  add_extremes(cases);
  add_long_sums(cases);
}

}  // namespace onepass::conformance
