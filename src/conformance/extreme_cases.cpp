// Cases whose values break a softmax that cuts corners.
//
// Large scores are products of two representable numbers, held in dim 0 of q and k. Every precision
// then agrees on the scores, and the accuracy rule stays as tight as it is for ordinary data.
#include <algorithm>
#include <cmath>
#include <utility>

#include "conformance/case.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

using enum Types;

/// How high a key scores, from 0 to 1.
using Profile = float (*)(int key, int keys);

float rising(int key, int keys) { return static_cast<float>(key) / static_cast<float>(keys); }
float falling(int key, int keys) { return rising(keys - 1 - key, keys); }
/// Climbs, drops, and climbs higher.
float sawtooth(int key, int keys) { return rising(key % 150, 150) * rising(key, keys); }
float spike_at_start(int key, int /*keys*/) { return key == 0 ? 1 : 0; }
float spike_in_middle(int key, int keys) { return key == keys / 2 + 3 ? 1 : 0; }
float spike_at_end(int key, int keys) { return key == keys - 1 ? 1 : 0; }

/// Scores reach 2^exponent. The smallest make weights against a stale maximum large but finite, and
/// the rest make them overflow. Head `2i` is positive at exponent `i`, and head `2i + 1` negative.
constexpr int kExponents[] = {3, 5, 9, 13, 30, 100};
constexpr int kHeads = 2 * std::size(kExponents);

struct Extremes {
  Profile profile;
  /// Only the rows that are this far apart are extreme. The others hold ordinary data.
  int row_period = 1;
  /// Lower for types and options that cannot keep larger scores exact.
  int max_exponent = 100;

  [[nodiscard]] Case applied_to(Case description) const {
    description.heads = description.kv_heads = kHeads;
    description.scale = 1;
    description.q = [*this](const Element& at) {
      const bool is_extreme = (at.token + at.head) % row_period == 0;
      if (is_extreme) return at.dim == 0 ? std::ldexp(1.0F, exponent(at) / 2) : 0;
      return at.dim == 0 ? 0 : at.noise / 8;
    };
    description.k = [*this](const Element& at) {
      if (at.dim > 0) return at.noise;
      const float level = profile(at.token, at.length);
      return std::ldexp(at.head % 2 == 0 ? level : level / 2 - 1, (exponent(at) + 1) / 2);
    };
    return description;
  }

  [[nodiscard]] int exponent(const Element& at) const {
    return std::min(kExponents[at.head / 2], max_exponent);
  }
};

void add_profiles(Cases& cases) {
  constexpr int kMaxFloat16Exponent = 30;
  const std::pair<const char*, Profile> profiles[] = {
      {"rising", rising},
      {"falling", falling},
      {"sawtooth", sawtooth},
      {"spike_at_start", spike_at_start},
      {"spike_in_middle", spike_in_middle},
      {"spike_at_end", spike_at_end},
  };
  for (const auto& [profile_name, profile] : profiles) {
    const std::string name = concat("extreme/", profile_name);
    const Case few_rows{.queries = dense(1, 20), .keys = dense(1, 700)};
    for (const int size : {64, 128, 256}) {
      Case sized = few_rows;
      sized.head_dim = sized.value_dim = size;
      const std::string sized_name = concat(name, "_head_", size);
      cases.add(sized_name, size == 64 ? kBFloat16AndFloat32 : kBFloat16,
                Extremes{profile}.applied_to(sized));
      cases.add(
          sized_name, DType::kFloat16,
          Extremes{.profile = profile, .max_exponent = kMaxFloat16Exponent}.applied_to(sized));
    }
    cases.add(name + "_decode", kBFloat16AndFloat32,
              Extremes{profile}.applied_to({.queries = dense(1, 1), .keys = dense(1, 2200)}));
    cases.add(
        "serving/" + name, kBFloat16,
        Extremes{profile}.applied_to(
            {.queries = dense(2, 1), .keys = cached({2200, 70}), .cache = {.page_size = 16}}));
    cases.add(name + "_split", kBFloat16,
              Extremes{profile}.applied_to(
                  {.queries = dense(1, 70), .keys = dense(1, 2200), .heads = 1}));
    cases.add(name + "_causal", kBFloat16,
              Extremes{profile}.applied_to({.queries = dense(1, 300), .mask = kCausal}));
    Case capped = few_rows;
    capped.softcap = 64;
    cases.add(name + "_softcap", kBFloat16, Extremes{profile}.applied_to(capped));
    Case biased = few_rows;
    biased.alibi = Slopes::kPerHead;
    cases.add(name + "_alibi", kBFloat16AndFloat32,
              Extremes{.profile = profile, .max_exponent = 9}.applied_to(biased));
  }

  // One row's recovery must leave the others of its tile alone.
  for (const int size : {64, 128, 256}) {
    const Case tall{.queries = dense(1, 140), .keys = dense(1, 400), .head_dim = size};
    cases.add(concat("extreme/some_rows_rising_head_", size), kBFloat16,
              Extremes{.profile = rising, .row_period = 3}.applied_to(tall));
    cases.add(concat("extreme/rare_rows_spike_head_", size), kBFloat16,
              Extremes{.profile = spike_in_middle, .row_period = 101}.applied_to(tall));
  }
  cases.add("extreme/window_and_sinks", kBFloat16,
            Extremes{.profile = falling, .row_period = 2}.applied_to(
                {.queries = dense(1, 200),
                 .keys = dense(1, 500),
                 .mask = {.causal = true, .window_left = 270},
                 .sinks = {1}}));
}

Case ruling_key(float lead) {
  return ruled({.queries = dense(1, 16), .keys = dense(1, 4096), .heads = 2, .exact = lead >= 40},
               lead);
}

void add_known_traps(Cases& cases) {
  for (const int lead : {8, 16, 40, 200}) {
    cases.add(concat("ruling_key/", lead, "_nats"), kAll, ruling_key(static_cast<float>(lead)));
  }
  // A finite stand-in for -inf would rule these scores.
  cases.add("extreme/all_very_negative", kAll,
            {.queries = dense(1, 33), .head_dim = 128, .q = constant(32), .k = constant(-256)});
  // A 16-bit sum overflows or stalls on these, and a float32 one drifts on the last.
  for (const int value : {1, 1000}) {
    cases.add(concat("long_sum/of_", value), kAll,
              {.queries = dense(1, 3),
               .keys = dense(1, 8192),
               .heads = 1,
               .q = constant(0),
               .v = constant(static_cast<float>(value)),
               .exact = true});
  }
  cases.add("long_sum/131072_keys", kBFloat16AndFloat32,
            {.queries = dense(1, 2),
             .keys = dense(1, 131072),
             .heads = 1,
             .head_dim = 16,
             .q = constant(0),
             .v = constant(1.1F)});
  // Weights above 1, from a stale maximum, must not overflow with large values.
  Case large_values = Extremes{.profile = rising, .max_exponent = 5}.applied_to(
      {.queries = dense(1, 20), .keys = dense(1, 700)});
  large_values.v = [](const Element& at) { return 16384 * at.noise; };
  cases.add("extreme/large_values", kAll, large_values);
}

/// Each split of a long decode has its own peak, and the merge must survive any gap between them.
void add_split_traps(Cases& cases) {
  const Case split{.queries = dense(2, 3),
                   .keys = cached({1500, 900}),
                   .mask = kCausal,
                   .cache = {.page_size = 64}};
  Case with_sinks = split;
  with_sinks.sinks = {1, 600, -600};
  cases.add("serving/extreme/some_rows_and_sinks", kBFloat16AndFloat32,
            Extremes{.profile = sawtooth, .row_period = 2}.applied_to(with_sinks));
  Case wide = split;
  wide.head_dim = wide.value_dim = 128;
  cases.add("serving/extreme/rising_head_128", DType::kFloat16,
            Extremes{.profile = rising, .max_exponent = 30}.applied_to(wide));
  Case planned = split;
  planned.cache.prefixes = {{.keys = 640, .sequences = {0, 1}}};
  planned.plan = Planning::kFresh;
  planned.sharers = 2;
  cases.add("serving/extreme/falling_with_a_plan", kBFloat16,
            Extremes{falling}.applied_to(planned));
  cases.add("serving/extreme/rising_with_a_plan", kBFloat16, Extremes{rising}.applied_to(planned));

  for (const int lead : {8, 40, 200}) {
    Case description = ruling_key(static_cast<float>(lead));
    description.queries = dense(1, 1);
    description.cache = {.page_size = 16};
    cases.add(concat("serving/extreme/ruling_key_", lead, "_nats"), kBFloat16, description);
  }

  // Sums of float8 products drift unless they move on to float32. An invariant call has one split.
  for (const bool invariant : {false, true}) {
    const std::string suffix = invariant ? "_one_split" : "";
    const Cache float8{.page_size = 64, .dtype = DType::kFloat8};
    cases.add("serving/float8/long_sum" + suffix, DType::kFloat16,
              {.queries = packed({1}),
               .keys = cached({131072}),
               .heads = 1,
               .cache = float8,
               .batch_invariant = invariant,
               .q = constant(0),
               .v = constant(1.5F),
               .exact = true});
    Case description = ruling_key(10);
    description.queries = packed({1});
    description.keys = cached({40000});
    description.kv_heads = 1;
    description.cache = float8;
    description.batch_invariant = invariant;
    description.v = [](const Element& at) { return 1.5F + at.noise / 4; };
    cases.add("serving/float8/strong_key_among_weak" + suffix, DType::kFloat16, description);
  }
}

}  // namespace

void add_extreme_cases(Cases& cases) {
  add_profiles(cases);
  add_known_traps(cases);
  add_split_traps(cases);
}

}  // namespace onepass::conformance
