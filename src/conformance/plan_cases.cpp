// Cases whose sequences share pages, and which make a plan first.
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

Prefix prefix(int keys, int first, int count, int step = 1) {
  Prefix shared{.keys = keys};
  for (int i = 0; i < count; ++i) shared.sequences.push_back(first + i * step);
  return shared;
}

/// Each sequence has its queries and a few other keys after its longest prefix.
Case sharing(const Lengths& queries, const std::vector<Prefix>& prefixes, int sharers) {
  std::vector<int> keys(queries.used.size());
  for (const Prefix& each : prefixes) {
    for (const int sequence : each.sequences) keys[sequence] = each.keys;
  }
  for (int i = 0; i < std::ssize(keys); ++i)
    keys[i] += queries.used[i] + queries.padding + i * 37 % 150;
  return {.queries = queries,
          .keys = cached(keys),
          .kv_heads = 1,
          .mask = kCausal,
          .cache = {.page_size = 16, .prefixes = prefixes},
          .plan = Planning::kFresh,
          .sharers = sharers};
}

/// Two groups whose members alternate, and two sequences that share nothing.
Case two_groups(int tokens = 1) {
  return sharing(dense(10, tokens), {prefix(1024, 0, 4, 2), prefix(640, 1, 4, 2)}, 8);
}

Case beside_prefill() { return sharing(packed({1, 70, 3, 8, 9, 0, 1, 2}), {prefix(768, 0, 7)}, 4); }

void add_groups(Cases& cases) {
  const std::pair<const char*, Case> kinds[] = {
      {"no_prefix", sharing(dense(3, 1), {prefix(1500, 0, 1), prefix(1500, 1, 1)}, 0)},
      {"prefix_too_short", sharing(dense(4, 1), {prefix(496, 0, 4)}, 0)},
      {"one_sequence", sharing(dense(1, 1), {prefix(600, 0, 1)}, 0)},
      {"group_of_2", sharing(dense(2, 1), {prefix(512, 0, 2)}, 2)},
      {"group_of_100", sharing(dense(100, 1), {prefix(528, 0, 100)}, 100)},
      {"long_prefix", sharing(dense(3, 1), {prefix(9008, 0, 3)}, 3)},
      {"two_groups", two_groups()},
      {"nested",
       sharing(dense(9, 1), {prefix(512, 0, 9), prefix(2064, 2, 3), prefix(1040, 6, 2)}, 9)},
      {"3_tokens", two_groups(3)},
      {"8_tokens", two_groups(8)},
      {"9_tokens", sharing(dense(3, 9), {prefix(512, 0, 3)}, 0)},
      {"beside_prefill", beside_prefill()},
      {"padding_rows",
       sharing(
           {.used = {1, 3, 2, 1}, .packed = true, .padding = 2, .rows_before = 1, .rows_after = 9},
           {prefix(512, 0, 4)}, 4)},
      {"seqused_q", sharing(cached({1, 4, 0, 2}), {prefix(528, 0, 4)}, 3)},
  };
  for (const auto& [name, description] : kinds) {
    cases.add(concat("serving/plan/", name), kBFloat16, description);
  }
  std::vector<Prefix> pairs(20);
  for (int i = 0; i < 20; ++i) pairs[i] = prefix(512, i, 2, 20);
  cases.add("serving/plan/20_pairs", kBFloat16, sharing(dense(40, 1), pairs, 40));
  // Too many to search.
  Case crowd = sharing(dense(1100, 1), {prefix(512, 0, 2)}, 0);
  for (int i = 2; i < 1100; ++i) crowd.keys.used[i] = i % 7;
  cases.add("serving/plan/1100_sequences", kBFloat16, crowd);
}

void add_variations(Cases& cases) {
  const auto add = [&](const std::string& name, Case description, const auto& change) {
    change(description);
    cases.add("serving/plan/" + name, description.dtype, description);
  };
  const Case base = two_groups(2);
  for (const int size : {1, 3, 64, 256}) {
    add(concat("pages_of_", size), base, [&](Case& each) { each.cache.page_size = size; });
  }
  for (const int group : {1, 7, 40}) {
    add(concat("group_", group, "_3_kv_heads"), sharing(dense(4, 2), {prefix(560, 1, 3)}, 3),
        [&](Case& each) {
          each.kv_heads = 3;
          each.heads = 3 * group;
        });
  }
  add("head_128", base, [](Case& each) { each.head_dim = each.value_dim = 128; });
  add("head_256", base, [](Case& each) { each.head_dim = each.value_dim = 256; });
  add("in_float32", beside_prefill(), [](Case& each) { each.dtype = DType::kFloat32; });
  add("no_mask_no_lse", base, [](Case& each) {
    each.mask = {};
    each.lse = false;
  });
  add("right_window", two_groups(4), [](Case& each) { each.mask = {.window_right = 1}; });
  add("sinks", base, [](Case& each) { each.sinks = {7, 0.5F, 100}; });
  add("softcap", base, [](Case& each) { each.softcap = 2; });
  add("alibi", base, [](Case& each) { each.alibi = Slopes::kPerSequence; });
  add("strided_int64_table", base, [](Case& each) {
    each.index_dtype = DType::kInt64;
    each.vector_stride = 2;
  });
  add("wrong_hint", beside_prefill(), [](Case& each) { each.max_seqlen_q = 1; });
  const std::pair<const char*, DType> narrow[] = {
      {"float8", DType::kFloat8}, {"int8", DType::kInt8}, {"int4", DType::kInt4Pair}};
  for (const auto& type : narrow) {
    add(type.first, base, [&](Case& each) {
      each.head_dim = each.value_dim = 128;
      each.cache.dtype = type.second;
      // The members then scale the same pages differently.
      if (type.second == DType::kFloat8) each.cache.descales = Descales::kPerHead;
    });
  }
  add("latent", sharing(dense(3, 1), {prefix(512, 0, 3)}, 3), [](Case& each) {
    each.heads = 16;
    each.value_dim = 512;
    each.cache.page_size = 64;
    each.latent = true;
    each.storage = Storage::kKvByDims;
  });

  const auto borrowing = [](Case description) {
    description.plan = Planning::kOfAnotherLayer;
    return description;
  };
  add("of_other_heads", borrowing(base), [](Case& each) { each.heads = 6; });
  add("of_other_heads_mixed", borrowing(beside_prefill()), [](Case& each) { each.heads = 6; });
  // With these the plan's groups must not be followed.
  add("unused_with_window", borrowing(base), [](Case& each) { each.mask.window_left = 300; });
  add("unused_with_chunks", borrowing(base), [](Case& each) { each.mask.chunk = 600; });
  add("unused_with_top_left", borrowing(base),
      [](Case& each) { each.mask.alignment = Alignment::kTopLeft; });
  add("unused_with_left_padding", borrowing(base),
      [](Case& each) { each.cache.left_padding = {0, 3, 40}; });
  add("unused_with_invariance", borrowing(beside_prefill()),
      [](Case& each) { each.batch_invariant = true; });
  add("made_with_window", base, [](Case& each) {
    each.mask.window_left = 300;
    each.sharers = 0;
  });

  for (const Case& description : {base, beside_prefill()}) {
    const std::string kind = description.queries.packed ? "_mixed" : "_decode";
    add("stale" + kind, description, [](Case& each) { each.plan = Planning::kStale; });
    for (int seed = 0; seed < 4; ++seed) {
      add(concat("garbage_", seed, kind), description,
          [](Case& each) { each.plan = Planning::kGarbage; });
    }
  }
}

}  // namespace

void add_plan_cases(Cases& cases) {
  add_groups(cases);
  add_variations(cases);
}

}  // namespace onepass::conformance
