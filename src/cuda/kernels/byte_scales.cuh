// What takes products of 8-bit tensors to their real values. The host includes this file too.
#pragma once

#include "core/portable/batch.hpp"
#include "core/portable/visibility.hpp"

namespace onepass::cuda {

/// A row's score is its product with a key times `unit`, plus `shift`.
struct alignas(8) RowScale {
  float unit = 1;
  float shift = 0;
};

struct alignas(8) BlockScale {
  float key = 1;
  int value_exponent = 0;  ///< V's scale is a power of two, which costs a float8 nothing.
};

constexpr int kByteBlockKeys = 128;
constexpr int kLeastValueExponent = -110;

/// For exponents from -126 on. Below, it is 0.
constexpr float two_to_the(int exponent) {
  return float_from_bits(greater(exponent + 127, 0) << 23);
}

/// Numbers the blocks of `kByteBlockKeys` rows that each sequence is cut into.
struct BlockNumbers {
  bool is_packed = false;
  int sequence_blocks = 0;  ///< Of a sequence that is not packed.
  int count = 0;

  [[nodiscard]] constexpr int first_of(int sequence, const Span& span) const {
    return is_packed ? span.first_row / kByteBlockKeys + sequence : sequence * sequence_blocks;
  }
};

/// The scales, and the blocks of V, that the fast mode's first pass writes, by head and then by
/// block.
struct QuantizedBlocks {
  BlockNumbers query_blocks;
  BlockNumbers key_blocks;
  RowScale* rows = nullptr;
  BlockScale* blocks = nullptr;
  char* values = nullptr;
  int value_block_bytes = 0;

  [[nodiscard]] constexpr RowScale& of_row(const Sequence& sequence, int head, int query) const {
    const Offset block =
        Offset{head} * query_blocks.count + query_blocks.first_of(sequence.index, sequence.queries);
    return rows[block * kByteBlockKeys + query];
  }

  [[nodiscard]] constexpr int first_block(const Sequence& sequence, int kv_head) const {
    return kv_head * key_blocks.count + key_blocks.first_of(sequence.index, sequence.keys);
  }

  [[nodiscard]] constexpr char* values_of(const Sequence& sequence, int kv_head,
                                          unsigned key) const {
    return values +
           (Offset{first_block(sequence, kv_head)} + key / kByteBlockKeys) * value_block_bytes;
  }
};

constexpr int kQuantizeLanes = 4;  ///< That share a row.
constexpr int kQuantizeThreads = kByteBlockKeys * kQuantizeLanes;

struct QuantizeConfig {
  DType dtype = DType::kBFloat16;
  int head_dim = 0;   ///< A power of two, from 64 on.
  int value_dim = 0;  ///< A multiple of 32.
};

enum class QuantizeStep : int { kCentre, kRound };

/// The argument of that pass.
struct QuantizeParams {
  struct Tensors {
    HeadsView q;
    HeadsView k;
    HeadsView v;
  };

  QuantizeStep step = QuantizeStep::kCentre;
  Batch batch;
  Visibility visibility;
  int min_tokens = 0;  ///< As `Planner`'s.
  int head_dim = 0;    ///< Of `from`: multiples of 8.
  int value_dim = 0;
  Tensors from;
  HeadsView q;
  HeadsView k;               ///< Sequence `i`'s keys are in entry `i`, unless they are packed.
  float* centres = nullptr;  ///< (batch, KV heads, the configuration's head size).
  QuantizedBlocks scales;
};

}  // namespace onepass::cuda
