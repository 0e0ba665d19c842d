// Random batches and serving steps for a given layer, and the suite's sample of them.
#include <algorithm>
#include <functional>

#include "conformance/case.hpp"
#include "conformance/random.hpp"
#include "core/errors.hpp"

namespace onepass::conformance {
namespace {

Lengths random_lengths(Random& random, int batch, int longest) {
  Lengths lengths = dense(batch, random.one_in(30) ? 0 : random.between(1, longest));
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
    if (queries > 0 && rows <= 8) ++description.sharers;
  }
  const Mask& mask = description.mask;
  const bool may_share =
      mask.window_left < 0 && mask.chunk == 0 && mask.alignment == Alignment::kBottomRight;
  if (description.sharers == 1 || !may_share) description.sharers = 0;
  description.cache.prefixes = {prefix};
  description.plan = Planning::kFresh;
}

void add_common_options(Random& random, Case& description) {
  if (random.one_in(4)) description.sinks = {random.normal(), 4 * random.normal(), 2};
  description.lse = !random.one_in(6);
  description.index_dtype = random.pick({DType::kInt32, DType::kInt64});
  description.per_head_dtype = random.pick({DType::kFloat32, DType::kFloat32, DType::kBFloat16});
  description.vector_stride = random.pick({1, 1, 2});
  for (Layout* layout : {&description.q_layout, &description.k_layout, &description.v_layout,
                         &description.out_layout, &description.lse_layout}) {
    if (!random.one_in(3)) *layout = random_layout(random);
  }
  if (description.cache.value_dtype || !random.one_in(description.latent ? 2 : 6)) return;
  const bool are_alike = description.head_dim == description.value_dim;
  description.storage = are_alike && random.one_in(2) ? Storage::kKvByHeads : Storage::kKvByDims;
}

/// The suite then runs each sequence alone and in chunks, which needs a causal prompt.
void make_retellable(Case& description) {
  description.queries = packed(description.queries.used);
  std::ranges::transform(description.keys.used, description.queries.used,
                         description.keys.used.begin(), std::plus{});
  description.mask.causal = true;
  description.mask.alignment = Alignment::kBottomRight;
}

}  // namespace

Case with_random_step(Case description, Random& random) {
  const int batch = random.one_in(60) ? 0 : random.between(1, 6);
  description.kv_heads = random.between(1, 3);
  description.heads = description.kv_heads * random.pick({1, 2, 4, 5, 8});
  description.queries = dense(batch, random.pick({1, 1, 2, 5, 8, 11}));
  if (random.one_in(2)) {
    for (int& used : description.queries.used) used = random.pick({0, 1, 1, 1, 1, 3, 8, 9, 70});
    description.queries.packed = true;
  }
  // Padding can make a decode as long as a prompt, and so change the accuracy that it is promised.
  if (description.queries.packed && !description.is_lossy()) {
    description.queries.padding = random.pick({0, 0, 0, 2});
    description.queries.rows_after = random.pick({0, 3});
  }
  description.keys = {.used = std::vector<int>(batch), .padding = random.pick({0, 40})};
  for (int& used : description.keys.used) used = random.between(0, random.pick({3, 200, 900}));
  if (batch > 0 && random.one_in(30)) description.keys.used.front() += 3000;
  description.mask = random.one_in(2) ? kCausal : random_mask(random);
  description.max_seqlen_q = random.pick({0, 0, 1, 8, 70});
  add_common_options(random, description);

  if (description.batch_invariant) {
    make_retellable(description);
  } else if (random.one_in(5)) {
    add_random_prefixes(random, description);
    return description;
  }
  description.plan = Planning::kOptional;
  description.cache.page_size = random.pick({0, 0, 1, 3, 16, 16, 64, 100, 256});
  description.cache.batch_indices = random.one_in(4);
  if (random.one_in(4)) description.cache.left_padding = {random.between(0, 150), 0, 7};
  const int world_size = random.pick({1, 1, 1, 2, 3, 8});
  if (world_size == 1 || description.batch_invariant || !description.variant.is_plain()) {
    return description;
  }
  return dealt(description, world_size, random.between(0, world_size - 1));
}

Case with_random_batch(Case description, Random& random) {
  const int batch = random.one_in(60) ? 0 : random.between(1, 4);
  const int group = random.pick({1, 1, 2, 3, 4, 5, 8});
  description.kv_heads = random.between(1, 2);
  description.heads = description.kv_heads * group;
  description.queries = random_lengths(random, batch, random.pick({4, 40, 400 / group}));
  description.keys = random_lengths(random, batch, random.pick({40, 200, 500}));
  description.mask = random_mask(random);
  add_common_options(random, description);
  if (random.one_in(5)) {
    description.keys = description.queries;
    const bool may_fuse = description.head_dim == description.value_dim && !description.cache.dtype;
    if (may_fuse && random.one_in(2)) description.storage = Storage::kQkvByHeads;
  }
  return description;
}

Case random_serving_case(std::uint64_t seed) {
  Random random(~seed);
  const Case layer = random_serving_kind(random);
  return with_random_step(layer, random);
}

Case random_case(std::uint64_t seed) {
  Random random(seed);
  Case layer{.head_dim = random.pick({59, 64, 64, 96, 128, 128, 192, 256}),
             .dtype = random.pick({DType::kBFloat16, DType::kBFloat16, DType::kFloat16,
                                   DType::kFloat16, DType::kFloat32})};
  if (layer.head_dim == 192) layer.value_dim = 128;
  if (random.one_in(3)) layer.scale = random.pick({0.02F, 0.3F, -0.1F});
  // Only with the head sizes whose kernels other cases have compiled.
  if (layer.head_dim == 64 || layer.head_dim == 128 || layer.head_dim == 256) {
    layer.softcap = random.pick({0.0F, 0.0F, 0.0F, 3.0F, 50.0F});
    if (random.one_in(3)) layer.alibi = random.pick({Slopes::kPerHead, Slopes::kPerSequence});
  }
  return with_random_batch(layer, random);
}

void add_random_cases(Cases& cases) {
  for (int seed = 0; seed < 64; ++seed) {
    const Case description = random_case(seed);
    cases.add(concat("sampled/", seed), description.dtype, description);
    const Case serving = random_serving_case(seed);
    cases.add(concat("serving/sampled/", seed), serving.dtype, serving);
  }
}

}  // namespace onepass::conformance
