// The shapes that `vulkan_bench` times.
#pragma once

#include <ggml.h>

#include <algorithm>
#include <cstdint>

#include "conformance/random.hpp"

namespace onepass::ggml {

struct Row {
  int queries;
  int keys;
  int dims;
  ggml_type type;
  int heads = 32;
  int kv_heads = 8;
};

constexpr Row kStandardRows[] = {{1, 512, 128, GGML_TYPE_F16},     {1, 512, 128, GGML_TYPE_Q8_0},
                                 {1, 512, 128, GGML_TYPE_Q4_0},    {1, 4096, 128, GGML_TYPE_F16},
                                 {1, 32768, 128, GGML_TYPE_F16},   {8, 4096, 128, GGML_TYPE_F16},
                                 {1, 4096, 64, GGML_TYPE_F16},     {1, 4096, 256, GGML_TYPE_F16},
                                 {1, 4096, 128, GGML_TYPE_Q8_0},   {1, 32768, 128, GGML_TYPE_Q8_0},
                                 {1, 4096, 128, GGML_TYPE_Q4_0},   {1, 32768, 128, GGML_TYPE_Q4_0},
                                 {512, 512, 128, GGML_TYPE_F16},   {512, 4096, 128, GGML_TYPE_F16},
                                 {512, 16384, 128, GGML_TYPE_F16}, {512, 4096, 128, GGML_TYPE_Q8_0},
                                 {2048, 2048, 128, GGML_TYPE_F16}, {512, 4096, 64, GGML_TYPE_F16},
                                 {512, 4096, 256, GGML_TYPE_F16}};

/// Decode, a few drafted tokens and a prompt, in turn. None is larger than the standard rows.
inline Row random_row(int seed) {
  constexpr int kKeyPadding = 256;  // As in llama.cpp's cache.
  constexpr std::int64_t kMostCacheValues = 1 << 25;
  constexpr std::int64_t kMostScores = 1 << 28;
  conformance::Random random(seed);
  const auto up_to_bits = [&](int bits) {
    const int most = 1 << random.between(1, bits);
    return random.between(most / 2, most);
  };
  const int queries[] = {1, 1 + up_to_bits(4), 16 * up_to_bits(7) + random.between(0, 15)};
  Row row{.queries = queries[seed % 3],
          .keys = kKeyPadding * up_to_bits(7),
          .dims = random.pick({64, 80, 96, 128, 128, 256}),
          .type = random.pick({GGML_TYPE_F16, GGML_TYPE_F16, GGML_TYPE_Q8_0, GGML_TYPE_Q4_0}),
          .kv_heads = random.pick({1, 2, 4, 8, 8, 16})};
  row.heads = row.kv_heads * random.pick({1, 2, 3, 4, 5, 7, 8});
  if (row.dims % ggml_blck_size(row.type) != 0) row.type = GGML_TYPE_F16;
  const std::int64_t keys =
      std::min({std::int64_t{row.keys}, kMostCacheValues / row.kv_heads / row.dims,
                kMostScores / row.heads / row.queries});
  row.keys = static_cast<int>(keys / kKeyPadding * kKeyPadding);
  row.queries = std::min(row.queries, row.keys);
  return row;
}

}  // namespace onepass::ggml
