// Cases that vary what one step of a server holds: its sequences, its heads and its options.
#include <limits>
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

/// Adds a case under "serving/". It gets pages of 16 unless it names a size.
void add(Cases& cases, const std::string& name, Case description, Types types = kBFloat16) {
  if (description.cache.page_size == 0) description.cache.page_size = 16;
  if (description.dtype == DType::kFloat16)
    return cases.add("serving/" + name, description.dtype, description);
  cases.add("serving/" + name, types, description);
}

Case decode(int tokens, const std::vector<int>& keys, int group = 4, int kv_heads = 1) {
  return {.queries = dense(static_cast<int>(keys.size()), tokens),
          .keys = cached(keys),
          .heads = group * kv_heads,
          .kv_heads = kv_heads,
          .mask = kCausal};
}

/// Prefills, the last chunk of one, and decodes both short and long.
Case mixed(int group = 2, int kv_heads = 1) {
  return {.queries = packed({1, 150, 4, 0, 9, 1, 33}),
          .keys = cached({2500, 150, 700, 50, 300, 1, 600}),
          .heads = group * kv_heads,
          .kv_heads = kv_heads,
          .mask = kCausal};
}

/// A few chunks of prompts, too few to fill a GPU, of which only some follow a long context.
Case chunks() { return decode(50, {3100, 50, 900}, 3); }

Case sized(Case description, int head_dim, int value_dim) {
  description.head_dim = head_dim;
  description.value_dim = value_dim;
  return description;
}

void add_decodes(Cases& cases) {
  const std::vector<int> edges{0, 1, 63, 65, 64, 7, 530};
  for (int tokens = 1; tokens <= 8; ++tokens) {
    add(cases, concat("decode/", tokens, "_tokens"), sized(decode(tokens, edges), 128, 128),
        tokens % 3 == 1 ? kAll : kBFloat16);
  }
  for (const int group : {1, 3, 7, 8, 16, 200}) {
    for (const int tokens : {1, 3, 8}) {
      add(cases, concat("decode/group_", group, "_", tokens, "_tokens"),
          group == 200 ? decode(tokens, {0, 77, 300}, group) : decode(tokens, edges, group, 2));
    }
  }
  for (const int kv_heads : {1, 3, 8, 12, 32}) {
    add(cases, concat("decode/", kv_heads, "_kv_heads"), decode(1, {500, 3, 129}, 2, kv_heads));
  }
  Case unmasked = decode(4, edges);
  unmasked.mask = {};
  unmasked.lse = false;
  add(cases, "decode/no_mask_no_lse", unmasked);
  Case ragged_queries = decode(1, edges);
  ragged_queries.queries = cached({1, 0, 4, 2, 4, 3, 1});
  add(cases, "decode/seqused_q", ragged_queries);
}

void add_splits(Cases& cases) {
  add(cases, "split/20000_keys", sized(decode(1, {20000}), 128, 128), kAll);
  add(cases, "split/20000_keys_5_tokens", decode(5, {20000}));
  add(cases, "split/group_40", decode(2, {4000, 100}, 40));
  add(cases, "split/skewed", decode(1, {3, 9000, 0, 0, 70, 1, 2500, 64, 0}, 4, 2));
  std::vector<int> crowd = ragged(300, 100);
  add(cases, "split/300_short", decode(1, crowd, 4, 2));
  crowd[170] = 12000;
  add(cases, "split/300_short_and_one_long", decode(2, crowd));
  // More rows than a grid's second axis can count.
  Case many = decode(1, ragged(3000, 20), 24);
  many.cache.page_size = 3;
  add(cases, "split/3000_short", many);
  add(cases, "split/all_empty", decode(1, std::vector(200, 0)));

  Case few_queries = decode(40, {6000}, 2);
  add(cases, "split/40_queries", few_queries);
  few_queries.queries = packed({40});
  add(cases, "split/40_packed_queries", few_queries);
  cases.add("serving/split/contiguous", kBFloat16, decode(1, {9000, 9000}));

  add(cases, "split/64_rows", sized(decode(8, {9000, 70}, 8), 128, 128), kAll);
  add(cases, "split/chunks_head_128", sized(chunks(), 128, 128), kAll);
  add(cases, "split/chunks_head_256", sized(chunks(), 256, 256));
  Case varied = chunks();
  varied.queries = padded({50, 0, 7});
  varied.lse = false;
  varied.cache.page_size = 1;
  add(cases, "split/padded_chunks_in_pages_of_1", varied);
  varied.queries = {.used = {130, 1, 40}, .packed = true, .padding = 2, .rows_before = 3};
  varied.max_seqlen_q = 132;
  add(cases, "split/packed_chunks_in_pages_of_1", varied);
  cases.add("serving/split/one_long_prompt", kBFloat16,
            {.queries = dense(1, 3000), .heads = 1, .mask = kCausal});
}

void add_mixed_batches(Cases& cases) {
  add(cases, "mixed/plain", sized(mixed(), 128, 128), kAll);
  add(cases, "mixed/group_7", mixed(7));
  add(cases, "mixed/3_kv_heads", mixed(1, 3));
  Case padded_rows = mixed();
  padded_rows.queries.rows_before = 3;
  padded_rows.queries.rows_after = 70;
  add(cases, "mixed/rows_outside_sequences", padded_rows);
  for (const int padding : {2, 20}) {
    padded_rows.queries.padding = padding;
    add(cases, concat("mixed/", padding, "_padding_rows"), padded_rows);
  }
  Case dense_queries = mixed();
  dense_queries.queries.packed = false;
  add(cases, "mixed/dense_queries", dense_queries);
  Case crowd = decode(1, ragged(400, 150), 2);
  crowd.queries = packed(ragged(400, 12));
  add(cases, "mixed/400_sequences", crowd);

  for (const int hint : {1, 8, 9, 150, 100000}) {
    Case hinted = padded_rows;
    hinted.queries.padding = 0;
    hinted.max_seqlen_q = hint;
    add(cases, concat("mixed/hint_", hint), hinted);
    hinted.queries.used = {1, 8, 2, 0, 1, 1, 5};
    add(cases, concat("decode/packed_hint_", hint), hinted);
  }
}

void add_options(Cases& cases) {
  const auto add_with = [&](const std::string& name, const auto& change) {
    std::pair<const char*, Case> steps[] = {
        {"_decode", decode(3, {3000, 0, 2, 200})}, {"_mixed", mixed()}, {"_chunks", chunks()}};
    for (auto& [kind, description] : steps) {
      change(description);
      add(cases, concat("options/", name, kind), description);
    }
  };
  const std::pair<const char*, Mask> masks[] = {
      {"window_1", {.causal = true, .window_left = 0}},
      {"window_128", {.causal = true, .window_left = 127}},
      {"window_2000", {.causal = true, .window_left = 1999}},
      {"window_both_sides", {.window_left = 300, .window_right = 1}},
      {"chunk_2", {.causal = true, .chunk = 2}},
      {"chunk_1499", {.causal = true, .chunk = 1499}},
      {"top_left", {.causal = true, .alignment = Alignment::kTopLeft}},
  };
  for (const auto& mask : masks) add_with(mask.first, [&](Case& each) { each.mask = mask.second; });
  add_with("softcap", [](Case& each) { each.softcap = 2; });
  add_with("alibi", [](Case& each) { each.alibi = Slopes::kPerSequence; });
  add_with("negative_scale", [](Case& each) { each.scale = -0.2F; });
  add_with("zero_scale", [](Case& each) { each.scale = 0; });
  // A sink of 8 weighs about as much as all the keys, so counting it twice shows.
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  add_with("sinks", [](Case& each) { each.sinks = {8, 0.5F}; });
  add_with("extreme_sinks", [](Case& each) { each.sinks = {100, -kInfinity, 1e30F, -1e30F}; });

  Case many_slopes = decode(1, {77, 900}, 3, 16);
  many_slopes.alibi = Slopes::kPerHead;
  add(cases, "options/alibi_48_heads", many_slopes);
}

void add_head_sizes(Cases& cases) {
  const std::pair<int, int> sizes[] = {{40, 40},   {59, 59},   {100, 100}, {256, 256},
                                       {192, 128}, {320, 256}, {512, 512}};
  for (const auto& [head_dim, value_dim] : sizes) {
    const std::string name = concat("head_size/", head_dim, "_", value_dim);
    add(cases, name + "_decode", sized(decode(2, {77, 1300, 0}, 7), head_dim, value_dim));
    Case prefill = sized(mixed(3), head_dim, value_dim);
    prefill.queries = packed({1, 90, 12});
    prefill.keys = cached({400, 200, 77});
    add(cases, name + "_mixed", prefill, head_dim > 256 ? kBFloat16AndFloat32 : kBFloat16);
  }
  cases.add("serving/head_size/512_dense", kBFloat16,
            {.queries = dense(1, 100), .heads = 2, .head_dim = 512});
}

Case latent(Case description, int head_dim = 64, int value_dim = 512) {
  description.cache.page_size = 64;
  description.latent = true;
  description.storage = Storage::kKvByDims;
  return sized(description, head_dim, value_dim);
}

void add_latent(Cases& cases) {
  for (const int tokens : {1, 2}) {
    add(cases, concat("latent/16_heads_", tokens, "_tokens"),
        latent(decode(tokens, {1500, 0, 1, 65}, 16)));
    add(cases, concat("latent/128_heads_", tokens, "_tokens"),
        latent(decode(tokens, {333, 63}, 128)));
  }
  Case small_pages = latent(decode(1, {700, 30}, 16));
  small_pages.cache.page_size = 1;
  small_pages.mask.window_left = 400;
  small_pages.sinks = {3};
  add(cases, "latent/pages_of_1_window_sinks", small_pages, kBFloat16AndFloat32);
  Case apart = latent(decode(1, {300, 30}, 5, 2));
  apart.storage = Storage::kSeparate;
  apart.cache.page_size = 0;
  cases.add("serving/latent/contiguous_and_apart", kBFloat16, apart);
  Case prefill = latent(mixed(4));
  prefill.queries = packed({1, 40, 2});
  prefill.keys = cached({500, 100, 64});
  add(cases, "latent/mixed", prefill);
  for (Case half : {decode(2, {900, 5}, 16), prefill}) {
    half.dtype = DType::kFloat16;
    add(cases, half.queries.packed ? "latent/32_256_mixed" : "latent/32_256",
        latent(half, 32, 256));
  }
}

void add_ranks(Cases& cases) {
  Case plain = mixed();
  plain.keys.used[0] = 5001;
  Case windowed = plain;
  windowed.mask.window_left = 100;
  windowed.mask.chunk = 290;
  Case biased = plain;
  biased.alibi = Slopes::kPerHead;
  biased.mask = {};
  const std::pair<const char*, Case> kinds[] = {{"causal", plain},
                                                {"window_and_chunks", windowed},
                                                {"alibi", biased},
                                                {"decode", decode(3, {4000, 1, 2, 65})}};
  for (const auto& [name, description] : kinds) {
    for (int rank = 0; rank < 3; ++rank) {
      add(cases, concat("interleaved/", name, "_rank_", rank, "_of_3"),
          dealt(description, 3, rank));
    }
    add(cases, concat("interleaved/", name, "_rank_7_of_8"), dealt(description, 8, 7));
  }
  cases.add("serving/interleaved/contiguous", kBFloat16AndFloat32, dealt(biased, 2, 1));
}

void add_invariance(Cases& cases) {
  const auto add_invariant = [&](const std::string& name, Case description,
                                 Types types = kBFloat16) {
    description.batch_invariant = true;
    add(cases, "invariant/" + name, description, types);
  };
  for (const int mate : {9, 10}) {
    Case pair = decode(1, {19802, mate}, 7, 2);
    pair.queries = packed({1, mate});
    add_invariant(concat("long_decode_beside_", mate), pair);
  }
  Case prompts = decode(1, {1300, 230, 3, 1100}, 3);
  prompts.queries = packed({1, 230, 3, 110});
  add_invariant("chunked_prompts", prompts, kBFloat16AndFloat32);
  Case windowed = prompts;
  windowed.mask.window_left = 150;
  windowed.sinks = {2};
  add_invariant("window", windowed, kBFloat16AndFloat32);
  Case contiguous = prompts;
  contiguous.cache.left_padding = {5, 0, 70};
  contiguous.batch_invariant = true;
  cases.add("serving/invariant/contiguous", kBFloat16, contiguous);
  contiguous.v_layout.offset = 1;
  cases.add("serving/invariant/contiguous_misaligned", kBFloat16, contiguous);
  // A row whose scores overflow a stale maximum must not change how its neighbours are computed.
  Case spiky = prompts;
  spiky.q = [](const Element& at) { return at.token % 37 == 5 ? 64 * at.noise : at.noise; };
  add_invariant("beside_extreme_rows", spiky);
  Case float8 = prompts;
  float8.cache = {.dtype = DType::kFloat8, .descales = Descales::kPerHead};
  float8.dtype = DType::kFloat16;
  add_invariant("float8", float8);
  Case int4 = sized(windowed, 128, 128);
  int4.cache.dtype = DType::kInt4Pair;
  add_invariant("int4_window", int4);
}

}  // namespace

void add_serving_cases(Cases& cases) {
  add_decodes(cases);
  add_splits(cases);
  add_mixed_batches(cases);
  add_options(cases);
  add_head_sizes(cases);
  add_latent(cases);
  add_ranks(cases);
  add_invariance(cases);
}

}  // namespace onepass::conformance
