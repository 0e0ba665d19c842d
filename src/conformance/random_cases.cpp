// Seeded mixes of every feature, for the combinations that nobody thought to list.
#include "conformance/case.hpp"
#include "conformance/random.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

Lengths random_lengths(Random& random, int batch, int longest) {
  Lengths lengths = dense(batch, random.between(1, longest));
  if (random.one_in(4)) return lengths;
  for (int& used : lengths.used) used = random.one_in(10) ? 0 : random.between(1, longest);
  lengths.packed = random.one_in(2);
  lengths.padding = random.pick({0, 0, 1, 70});
  lengths.rows_before = random.pick({0, 0, 5});
  lengths.rows_after = random.pick({0, 0, 66});
  return lengths;
}

Mask random_mask(Random& random) {
  return {.causal = random.one_in(2),
          .window_left = random.one_in(3) ? random.between(0, 250) : -1,
          .window_right = random.one_in(4) ? random.between(0, 150) : -1,
          .chunk = random.one_in(5) ? random.between(1, 250) : 0,
          .alignment = random.one_in(4) ? Alignment::kTopLeft : Alignment::kBottomRight};
}

Layout random_layout(Random& random) {
  Layout layout{.heads_first = random.one_in(3), .row_gap = random.pick({0, 0, 8})};
  if (!random.one_in(5)) return layout;
  layout.offset = random.between(0, 3);
  layout.dim_stride = random.pick({1, 1, 2});
  layout.row_gap = random.between(0, 3);
  if (random.one_in(2)) layout.reversed = random.pick({kBatch, kToken, kHead, kDim});
  return layout;
}

/// What decides a GPU's kernel. These are kinds that other serving cases compile too.
Case random_serving_kind(Random& random) {
  constexpr DType kHalf = DType::kFloat16;
  return random.pick<Case>({
      {},
      {.head_dim = 128},
      {.head_dim = 128, .dtype = kHalf},
      {.head_dim = 59},
      {.head_dim = 192, .value_dim = 128},
      {.softcap = 3},
      {.alibi = Slopes::kPerSequence},
      {.head_dim = 32, .value_dim = 256, .latent = true, .dtype = kHalf},
      {.head_dim = 128, .cache = {.dtype = DType::kFloat8, .descales = Descales::kPerHead}},
      {.cache = {.dtype = DType::kInt8}, .dtype = kHalf},
      {.head_dim = 128, .cache = {.dtype = DType::kInt4Pair}},
      {.head_dim = 80, .softcap = 5, .alibi = Slopes::kPerHead, .dtype = DType::kFloat32},
  });
}

void add_random_prefixes(Random& random, Case& description) {
  // Only the sequences that decode are grouped, and only from 512 keys on.
  description.cache.page_size = random.pick({1, 16, 64, 128});
  const int keys = random.pick({512, 640, 1024});
  Prefix prefix{.keys = keys};
  for (int i = 0; i < std::ssize(description.keys.used); ++i) {
    if (random.one_in(4)) continue;
    const int queries = description.queries.used[i];
    const int rows = description.queries.packed ? queries + description.queries.padding : queries;
    description.keys.used[i] += keys + rows;
    prefix.sequences.push_back(i);
    if (1 <= rows && rows <= 8) ++description.sharers;
  }
  const Mask& mask = description.mask;
  const bool may_share =
      mask.window_left < 0 && mask.chunk == 0 && mask.alignment == Alignment::kBottomRight;
  if (description.sharers == 1 || !may_share) description.sharers = 0;
  description.cache.prefixes = {prefix};
  description.plan = Planning::kFresh;
}

}  // namespace

Case random_serving_case(std::uint64_t seed) {
  Random random(~seed);
  Case description = random_serving_kind(random);
  const int batch = random.between(1, 6);
  description.kv_heads = random.between(1, 3);
  description.heads = description.kv_heads * random.pick({1, 2, 4, 5, 8});
  description.queries = dense(batch, random.pick({1, 1, 2, 5, 8, 11}));
  if (random.one_in(2)) {
    for (int& used : description.queries.used) used = random.pick({0, 1, 1, 1, 1, 3, 8, 9, 70});
    description.queries.packed = true;
    description.queries.padding = random.pick({0, 0, 0, 2});
    description.queries.rows_after = random.pick({0, 3});
  }
  description.keys = {.used = std::vector<int>(batch), .padding = random.pick({0, 40})};
  for (int& used : description.keys.used) used = random.between(0, random.pick({3, 200, 900}));
  description.mask = random.one_in(2) ? kCausal : random_mask(random);
  description.max_seqlen_q = random.pick({0, 0, 1, 8, 70});
  if (random.one_in(4)) description.sinks = {random.normal(), 4 * random.normal(), 2};
  description.lse = !random.one_in(6);
  description.index_dtype = random.pick({DType::kInt32, DType::kInt64});
  description.vector_stride = random.pick({1, 1, 2});
  for (Layout* layout : {&description.q_layout, &description.k_layout, &description.v_layout,
                         &description.out_layout, &description.lse_layout}) {
    if (random.one_in(2)) *layout = random_layout(random);
  }

  if (random.one_in(4)) {
    add_random_prefixes(random, description);
    return description;
  }
  description.cache.page_size = random.pick({0, 1, 3, 16, 16, 64, 100, 256});
  description.cache.batch_indices = random.one_in(4);
  if (random.one_in(4)) description.cache.left_padding = {random.between(0, 150), 0, 7};
  const int world_size = random.pick({1, 1, 1, 2, 3, 8});
  if (world_size == 1) return description;
  return dealt(description, world_size, random.between(0, world_size - 1));
}

Case random_case(std::uint64_t seed) {
  Random random(seed);
  const int batch = random.between(1, 4);
  const int kv_heads = random.between(1, 2);
  const int group = random.pick({1, 1, 2, 3, 4, 5, 8});
  Case description{.queries = random_lengths(random, batch, random.pick({4, 40, 400 / group})),
                   .keys = random_lengths(random, batch, random.pick({40, 200, 500})),
                   .heads = kv_heads * group,
                   .kv_heads = kv_heads,
                   .head_dim = random.pick({59, 64, 64, 96, 128, 128, 192, 256}),
                   .mask = random_mask(random),
                   .lse = !random.one_in(6),
                   .index_dtype = random.pick({DType::kInt32, DType::kInt64}),
                   .q_layout = random_layout(random),
                   .k_layout = random_layout(random),
                   .v_layout = random_layout(random),
                   .out_layout = random_layout(random),
                   .lse_layout = random_layout(random),
                   .dtype = random.pick({DType::kBFloat16, DType::kBFloat16, DType::kFloat16,
                                         DType::kFloat16, DType::kFloat32})};
  if (description.head_dim == 192) description.value_dim = 128;
  if (random.one_in(3)) description.scale = random.pick({0.02F, 0.3F, -0.1F});
  if (random.one_in(4)) description.sinks = {random.normal(), 4 * random.normal(), 2};
  // Only with the head sizes whose kernels other cases have compiled.
  if (description.head_dim == 64 || description.head_dim == 128 || description.head_dim == 256) {
    description.softcap = random.pick({0.0F, 0.0F, 0.0F, 3.0F, 50.0F});
    if (random.one_in(3)) description.alibi = random.pick({Slopes::kPerHead, Slopes::kPerSequence});
  }
  return description;
}

void add_random_cases(Cases& cases) {
  for (int seed = 0; seed < 64; ++seed) {
    const Case description = random_case(seed);
    cases.add(concat("random/", seed), description.dtype, description);
    const Case serving = random_serving_case(seed);
    cases.add(concat("serving/random/", seed), serving.dtype, serving);
  }
}

}  // namespace onepass::conformance
