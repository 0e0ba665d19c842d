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

}  // namespace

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
  }
}

}  // namespace onepass::conformance
