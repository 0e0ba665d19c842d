#include "cuda/quantize.hpp"

#include <array>
#include <bit>
#include <limits>

#include "core/errors.hpp"
#include "cuda/kernel_text.hpp"
#include "cuda/kernels/forward_config.cuh"

namespace onepass::cuda {
namespace {

QuantizeConfig config_of(const LayerKind& layer) {
  return {.dtype = layer.dtype,
          .head_dim = rotated_head_dim(layer.head_dim),
          .value_dim = round_up(layer.value_dim, 32)};
}

auto fields_of(const QuantizeConfig& config) {
  return std::to_array<Field>(
      {{"dtype", config.dtype}, {"head_dim", config.head_dim}, {"value_dim", config.value_dim}});
}

KernelSource source_of(const QuantizeConfig& config) {
  return {.name = concat("quantize ", name_of(config.dtype), " ", config.head_dim, "/",
                         config.value_dim),
          .entry = "onepass_quantize",
          .text = kernel_text("Quantize", "byte_scales.cuh", fields_of(config), {},
                              "sm90/quantize.cuh")};
}

BlockNumbers numbers_of(const Sequences& rows, int sequences, int jobs_per_block) {
  const int blocks = ceil_div(rows.tokens, kByteBlockKeys);
  const Offset count = rows.starts ? Offset{blocks} + sequences : Offset{blocks} * sequences;
  require(count * jobs_per_block <= std::numeric_limits<int>::max() / 2,
          "the batch is too large to quantize: tokens x heads must be under 2^36");
  return {.is_packed = static_cast<bool>(rows.starts),
          .sequence_blocks = blocks,
          .count = sequences == 0 ? 0 : static_cast<int>(count)};
}

}  // namespace

int rotated_head_dim(int head_dim) {
  return greater(static_cast<int>(std::bit_ceil(static_cast<unsigned>(head_dim))), 64);
}

KernelSource Quantized::source(const LayerKind& layer) { return source_of(config_of(layer)); }

Quantized::Quantized(const Call& call, const LayerKind& layer, Arena& arena)
    : batch(call.batch), call_(call), config_(config_of(layer)) {
  const int kv_heads = batch.kv_heads();
  batch.pages = {};
  batch.keys.batch_indices = {};
  if (!batch.keys.starts) batch.keys.entries = batch.size;

  const auto tensor = [&](const Sequences& rows, int heads, int dim) {
    const HeadsTensor shape{{}, rows.entries, rows.tokens, heads, dim, /*element_bytes=*/1};
    return Staging::dense_like(shape, arena);
  };
  q = tensor(batch.queries, batch.heads, config_.head_dim);
  k = tensor(batch.keys, kv_heads, config_.head_dim);
  scales.query_blocks = numbers_of(batch.queries, batch.size, batch.heads);
  scales.key_blocks = numbers_of(batch.keys, batch.size, 2 * kv_heads);
  const auto take_array = [&]<typename T>(T*& array, Offset count) {
    array = arena.take<T>(count);
  };
  take_array(scales.rows, Offset{batch.heads} * scales.query_blocks.count * kByteBlockKeys);
  take_array(scales.blocks, Offset{kv_heads} * scales.key_blocks.count);
  scales.value_block_bytes = config_.value_dim * kByteBlockKeys;
  take_array(scales.values, Offset{kv_heads} * scales.key_blocks.count * scales.value_block_bytes);
  take_array(centres_, Offset{batch.size} * kv_heads * config_.head_dim);
}

void Quantized::fill(Gpu& gpu, const Staging& from, int min_tokens, CUstream stream) const {
  QuantizeParams params{.batch = call_.batch,
                        .visibility = call_.visibility,
                        .min_tokens = min_tokens,
                        .head_dim = from.k.aligned.dim,
                        .value_dim = from.v.aligned.dim,
                        .from = {from.q.aligned.view, from.k.aligned.view, from.v.aligned.view},
                        .q = q.view,
                        .k = k.view,
                        .centres = centres_,
                        .scales = scales};
  CUfunction kernel =
      gpu.kernel(key_from("quantize", fields_of(config_)), [&] { return source_of(config_); });
  const int shared_bytes =
      tile_bytes(kByteBlockKeys, config_.value_dim / 2) + scales.value_block_bytes;
  const auto run_step = [&](QuantizeStep step, int blocks) {
    params.step = step;
    if (blocks > 0) {
      gpu.launch(kernel,
                 {.blocks = blocks,
                  .threads = kQuantizeThreads,
                  .shared_bytes = shared_bytes,
                  .stream = stream},
                 &params);
    }
  };
  run_step(QuantizeStep::kCentre, batch.size * batch.kv_heads());
  run_step(QuantizeStep::kRound, scales.key_blocks.count * 2 * batch.kv_heads() +
                                     scales.query_blocks.count * batch.heads);
}

}  // namespace onepass::cuda
